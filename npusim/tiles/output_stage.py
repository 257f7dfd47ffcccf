"""What the fixed-function stage behind the matrix engine can take over from the vector engine."""

from collections.abc import Collection, Iterator, Sequence

from npusim.ir import Graph, Op, Value, definition
from npusim.ir.traits import is_elementwise, is_view
from npusim.ops.tiling import Tiling


def epilogue(
    tiling: Tiling,
    product: Op,
    following: Sequence[Op],
    constants: Collection[Value],
    abilities: Collection[str],
) -> list[Op]:
    """The most of the ops after a product that the stage can do, and that leave one value in its place."""
    best: list[Op] = []
    for count, needed in enumerate(needs(following, product.result, constants), 1):
        if needed not in abilities:
            break
        results = escaping(tiling.graph, [product, *following[:count]])
        if [(x.shape, tiling.axes[x]) for x in results] == [
            (product.result.shape, tiling.axes[product.result])
        ]:
            best = list(following[:count])
    return best


def takes_whole(graph: Graph, constants: Collection[Value], abilities: Collection[str]) -> bool:
    """Whether the stage can do all of an op that has no product, with the array idle."""
    if len(graph.outputs) > 1 or not graph.inputs:
        return False
    largest = max(graph.inputs.values(), key=lambda value: value.type.size)
    (result,) = graph.outputs.values()
    # A reduction is pooling only if its result ends the op, and is not spread out again as in a norm.
    pooled = all(op.results[0].type.size == result.type.size for op in graph.ops if _pools(op))
    return pooled and all(needed in abilities for needed in needs(graph.ops, largest, constants))


def needs(ops: Sequence[Op], streamed: Value, constants: Collection[Value] = ()) -> Iterator[str | None]:
    """The ability that each op asks for while `streamed` flows through the stage. None if there is no such.

    Constants and operands smaller than `streamed` are parameters, such as a bias. One other tensor may join it.
    """
    sources: dict[Value, frozenset[Value]] = {streamed: frozenset([streamed])}
    tensors = {streamed}
    for op in ops:
        for x in op.operands:
            if x not in sources:
                parameter = x.recipe or x in constants or x.type.size < max(2, streamed.type.size)
                sources[x] = frozenset([] if parameter else [x])
        flowing = [sources[x] for x in op.operands if sources[x]]
        sources |= dict.fromkeys(op.results, frozenset[Value]().union(*flowing))
        tensors.update(*flowing)
        cost = definition(op.kind).cost
        if len(tensors) > 2 or not cost or not (is_elementwise(op) or is_view(op) or _pools(op)):
            yield None
        elif _pools(op):
            yield "pooling"
        elif len(set(flowing)) > 1:
            yield "residual" if cost.like == "simple" else None
        else:
            # A value times a function of itself, as in SiLU, is as curved as exp is.
            looks_up = "entries" in op.attrs and not op.attrs["straight"]
            curved = cost.like != "simple" or looks_up or (op.kind == "mul" and len(flowing) > 1)
            yield "table" if curved and flowing else "arithmetic"


def escaping(graph: Graph, ops: Sequence[Op]) -> list[Value]:
    """The results of some ops that other ops or the graph's outputs need."""
    inside, outputs = set(ops), graph.outputs.values()
    made = (result for op in ops for result in op.results)
    return [x for x in made if x in outputs or not inside.issuperset(graph.users.get(x, ()))]


def _pools(op: Op) -> bool:
    """Whether an op reduces windows of an image, or its whole planes."""
    if definition(op.kind).family != "reduction" or len(op.results) > 1:
        return False
    return "window" in op.attrs or (
        op.operands[0].rank > 2 and op.result.type.size < op.operands[0].type.size
    )
