"""What depends on no input is worked out before a model is deployed, so the chip spends no cycles on it.

Folding covers only what NumPy computes to the kernels' bits. The rest, such as the sines of a rotary embedding,
stays in the lowered graph, and is set aside here for the schedule.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from npusim.ir import BOOL, Array, Builder, Extent, Graph, Op, Source, Value, inline
from npusim.ir.graph import SMALL
from npusim.ir.recipes import as_slices
from npusim.ir.traits import is_product, is_view, primitives


def _stays(op: Op) -> bool:
    """Whether an op must run although its operands are constants: weights are widened or multiplied where they
    are used, and an extent changes from run to run."""
    result = op.results[0].type
    stored = (x.type for x in op.operands if x.recipe and x.type.size > SMALL and x.type.element is not BOOL)
    sizes = [size for x in (*op.operands, *op.results) for size in x.shape]
    sizes += (attr for step in primitives([op]) for attr in step.attrs.values())
    return (
        any(x.size == result.size and x.nbytes < result.nbytes for x in stored)
        or any(x.type.quantised for x in (*op.operands, *op.results))
        or any(isinstance(size, Extent) for size in sizes)
        or is_product(op)
    )


def constant_ops(graph: Graph) -> dict[Op, None]:
    """The ops that can run ahead of time, in order."""
    found: dict[Op, None] = {}
    for op in graph.ops:
        if all(x.recipe or x.producer in found for x in op.operands) and not _stays(op):
            found[op] = None
    return found


def precomputed(graph: Graph, evaluate: Callable[[Graph], Array]) -> Graph:
    """The graph with constants in place of those ops. `evaluate` gives the output of a graph without inputs."""
    aside, copies = Builder(), set[Op | None]()
    aside.ops += constant_ops(graph)
    for op in aside.ops:
        # A broadcast is free as it is, and as a constant it would take room. So would a view of one.
        if not is_view(op) or (
            op.operands[0].producer in copies and op.result.type.size <= op.operands[0].type.size
        ):
            copies.add(op)
    if not copies:
        return graph
    b = Builder()

    def constant(x: Value) -> Value:
        values = cache(lambda: evaluate(aside.build({"value": x})))
        return b.constant(Source(x.type, lambda box: values()[as_slices(box)]), x.name)

    def add(op: Op, operands: list[Value]) -> Sequence[Value]:
        return list(map(constant, op.results)) if op in copies else b.copy(op, operands).results

    outputs = dict(zip(graph.outputs, inline(graph, graph.inputs.values(), add)))
    return replace(graph, ops=b.build(outputs).ops, outputs=outputs)
