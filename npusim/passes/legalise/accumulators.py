"""Finds the ops that work on accumulators, whose types a chip need not have for tensors.

Sums of i16 products are i64 until they are rescaled. An integer chip that requantises in f32 has that
type between one set of codes and the next, and nowhere else.
"""

from npusim.ir import I64, DType, Graph, Op, Value, decomposition
from npusim.ir.traits import is_elementwise, is_product
from npusim.target import Target


def on_accumulators(graph: Graph, target: Target) -> set[str]:
    """The names of the ops whose missing types begin and end within a chain of such ops."""
    types = target.types
    in_float = types.float_type is None and types.requantise == "float"

    def foreign(x: Value) -> bool:
        return x.recipe is None and isinstance(x.type.element, DType) and not types.has(x.type.element)

    def fits(op: Op) -> bool:
        if op.results[0].type.element is I64 and is_product(op):
            return True
        wide = any(x.producer in chain and foreign(x) for x in op.operands)
        return (wide or (in_float and op.results[0].type.is_float)) and is_elementwise(op)

    def leaks(op: Op) -> bool:
        made, read = filter(foreign, op.results), filter(foreign, op.operands)
        ends = any(x in outputs or not chain.issuperset(graph.users.get(x, ())) for x in made)
        return ends or any(x.producer not in chain for x in read)

    chain: set[Op] = set()
    names, outputs = set[str](), set(graph.outputs.values())
    for op in graph.ops:
        if op.kind == "fused":
            names |= on_accumulators(decomposition(op), target)
        elif not op.host and fits(op):
            chain.add(op)
    while leaking := set(filter(leaks, chain)):
        chain -= leaking
    return names | {op.name for op in chain}
