"""Each layer of a static network beside its float source, to see what it loses by itself."""

from collections.abc import Iterator

from npusim.ir import Graph, Op, Value
from npusim.passes.integer.fixed_point import moves_elements
from npusim.passes.integer.static import Quantiser
from npusim.passes.integer.weights import is_float_product


def side_by_side(quantiser: Quantiser) -> Iterator[tuple[Op, Value, Value]]:
    """Each layer's main op, its float result, and its quantised one on the float network's inputs to it.

    They are all values of the quantiser's builder.
    """
    b, floats, reads = quantiser.b, quantiser.values, quantiser.placement.reads
    rounded, ends = dict(floats), {x for _, x in reads}
    main: dict[Value, Op] = {}
    for op in quantiser.graph.ops:
        floats.update(zip(op.results, b.copy(op, [floats.get(x, x) for x in op.operands]).results))
        operands = [quantiser.quantised(x) if (op, x) in reads else rounded.get(x, x) for x in op.operands]
        rounded.update(zip(op.results, quantiser.copy(op, operands)))
        earlier = [main[x] for x in op.operands if x in main and (op, x) not in reads]
        main[op.results[0]] = next(filter(is_float_product, earlier), op)
        for x in ends.intersection(op.results) if not moves_elements(op) else ():
            yield main[op.results[0]], floats[x], quantiser.through_codes(x, rounded[x])


def loss_graph(quantiser: Quantiser) -> tuple[Graph, list[Op]]:
    """A graph that gives each layer's squared error and then its squared size, and the layers' main ops."""
    b, layers = quantiser.b, list(side_by_side(quantiser))

    def squared(x: Value) -> Value:
        flat = b.reshape(x, shape=(x.type.size,))
        return b.reduce(b.mul(flat, flat), kind="sum", axis=0)

    sums = [squared(y) for _, exact, rounded in layers for y in (b.sub(rounded, exact), exact)]
    return b.build({str(index): each for index, each in enumerate(sums)}), [op for op, _, _ in layers]
