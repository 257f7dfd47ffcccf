"""Finds the i64 ops that i32 cannot stand in for.

A narrowed tensor holds its true values, saturated. That is enough for an index, which is out of range either
way, and for a comparison with something that fits. An op that only chooses among elements hands it on.
"""

from collections.abc import Callable

from npusim.ir import BOOL, I32, I64, Graph, Op, Value, decomposition, definition
from npusim.ir.traits import index_operands, is_composite, only_chooses
from npusim.ops.ranges import Ranges, integer_ranges


def needing_i64(graph: Graph, could_narrow: Callable[[Op], bool]) -> set[str]:
    """The names of those ops that `could_narrow` whose results might then change."""
    ranges, names = integer_ranges(graph), set()
    exact = set(graph.outputs.values())  # these must not saturate
    for op in reversed(graph.ops):
        if could_narrow(op):
            if _narrows(op, ranges, exact):
                continue
            names.add(op.name)
        exact.update(op.operands)
    return names


def _past_i32(values: list[Value], ranges: Ranges, margin: int = 0) -> list[Value]:
    return [x for x in values if x.type.element is I64 and not ((r := ranges[x]) and r.within(I32, margin))]


def _narrows(op: Op, ranges: Ranges, exact: set[Value]) -> bool:
    data = [x for place, x in enumerate(op.operands) if place not in index_operands(op)]
    if only_chooses(op):
        return exact.isdisjoint(_past_i32([op.result], ranges))
    if is_composite(op) and not index_operands(op):
        inner = integer_ranges(decomposition(op), [ranges[x] for x in op.operands])
        return not _past_i32(list(inner), inner)
    if definition(op.kind).family == "elementwise" and op.result.type.element is BOOL:
        return len(_past_i32(data, ranges, margin=1)) <= 1 or not _past_i32(data, ranges)
    return not _past_i32([*data, *op.results], ranges)
