"""Loops with a known trip count."""

from npusim.ir import Builder, Graph, Value, require
from npusim.ops.declare import stepwise
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import broadcast, joined

# A loop is at most so many shorter loops. Equal ones share a decomposition, so a long loop is typed in no time.
_PARTS = 32


@stepwise
def loop(
    b: Builder, *operands: Value, body: Graph, trips: int, states: int, scanned: int
) -> tuple[Value, ...]:
    """Runs `body` `trips` times. It takes the `states` first operands as the last trip left them, one row of each of
    the `scanned` next, and the rest as they are. It gives the new states, then tensors to be stacked as rows."""
    counts = min(trips, states, scanned) >= 0 and states + scanned <= len(operands)
    require(counts, "trips, states and scanned must be counts, and the last two fit the operands")
    carried, rows, fixed = (
        operands[:states],
        operands[states : states + scanned],
        operands[states + scanned :],
    )
    require(all(x.shape[:1] == (trips,) for x in rows), "a scanned operand must have a row for each trip")
    types = [
        *(x.type for x in carried),
        *(x.type.with_shape(x.shape[1:]) for x in rows),
        *(x.type for x in fixed),
    ]
    outputs = list(body.outputs.values())
    require(
        [x.type for x in body.inputs.values()] == types, f"its body must take ({', '.join(map(str, types))})"
    )
    require(
        [x.type for x in outputs[:states]] == types[:states], "its body must keep the types of the states"
    )
    if not trips:
        return *carried, *(broadcast(b, b.scalar(0, x.dtype), (0, *x.shape)) for x in outputs[states:])
    if trips == 1:
        results = b.inline(body, [*carried, *(reshaped(b, x, x.shape[1:]) for x in rows), *fixed])
        return *results[:states], *(reshaped(b, x, (1, *x.shape)) for x in results[states:])
    length, stacks = 1, []
    while length * _PARTS < trips:
        length *= _PARTS
    for first in range(0, trips, length):
        count = min(length, trips - first)
        part = [*carried, *(sliced(b, x, 0, first, count) for x in rows), *fixed]
        results = b.emit(
            "loop", part, {"body": body, "trips": count, "states": states, "scanned": scanned}
        ).results
        carried = results[:states]
        stacks.append(results[states:])
    return *carried, *(joined(b, parts, 0) for parts in zip(*stacks))
