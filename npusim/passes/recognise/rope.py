"""Rotary position embedding."""

import numpy as np

from npusim.ir import Box, Builder, Op, Value
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import is_elementwise, is_view
from npusim.ops.idioms import sliced
from npusim.ops.views import slice_box

_MAX_TABLE_OPS = 16


def _part(value: Value) -> tuple[Value, Box]:
    """A value as a box of another. Slices of slices are merged, so halves may not be slices of their whole."""
    if value.producer and value.producer.kind == "slice":
        return value.producer.operands[0], slice_box(value.producer)
    return value, tuple(map(range, value.shape))


def _spanned(m: Match) -> tuple[Value, Box] | None:
    """The box whose halves along the last axis are `low` and `high`."""
    (base, low), (other, high) = _part(m["low"]), _part(m["high"])
    if base is not other or not low or low[:-1] != high[:-1] or not low[-1]:
        return None
    whole = range(low[-1].start, low[-1].start + 2 * len(low[-1]))
    return (base, (*low[:-1], whole)) if [*low[-1], *high[-1]] == list(whole) else None


def _rotates(m: Match, joined: Op, width: int) -> str | None:
    result = m.root.result
    if _spanned(m) is None or joined.attrs["axis"] != result.rank - 1 or not result.type.is_float:
        return "it does not pair the two halves of a float tensor's last axis"
    if (
        m["cos"].shape != m["sin"].shape
        or m["cos"].shape[-1:] != (width,)
        or result.shape[:-1] != m["low"].shape[:-1]
    ):
        return "its cos and sin do not have one entry for each pair"
    return None


_LOW, _HIGH = (op("slice", shared=True).named(name) for name in ("low", "high"))
_FIRST = op("sub", op("mul", _LOW, "cos"), op("mul", _HIGH, "sin"))
_SECOND = op("add", op("mul", "high", "cos"), op("mul", "low", "sin"))


@rule(op("concat", _FIRST, _SECOND), lambda m: _rotates(m, m.root, m["low"].shape[-1]))
def rope(b: Builder, m: Match) -> Value:
    """`concat(low * cos - high * sin, high * cos + low * sin)`."""
    low = m.op("low")
    steps = (*low.attrs["steps"][:-1], 1)
    x = b.slice(low.operands[0], starts=low.attrs["starts"], sizes=m.root.result.shape, steps=steps)
    return b.rope(x, m["cos"], m["sin"])


def _keeps_columns(op: Op) -> bool:
    """Whether each column of the result depends only on that column of the first operand."""
    if not op.operands or len(op.results) > 1 or op.operands[0].shape[-1:] != op.result.shape[-1:]:
        return False
    last = op.operands[0].rank - 1
    if op.kind == "transpose":
        return bool(op.attrs["perm"][-1] == last)
    if op.kind == "slice":
        return bool(op.attrs["steps"][-1] == 1)
    if op.kind == "gather":
        return op.attrs["axis"] != last and not op.operands[0].type.quantised
    uniform = all(other.shape[-1:] in ((), (1,)) for other in op.operands[1:])
    return is_view(op) or (uniform and is_elementwise(op))


def _doubling(table: Value) -> tuple[Value, list[Op]] | None:
    """Proves that a table's two halves are equal: the value where they start so, and the ops from there."""
    steps: list[Op] = []
    while (made := table.producer) and len(steps) < _MAX_TABLE_OPS:
        if made.kind == "concat" and made.attrs["axis"] == table.rank - 1:
            return (table, steps) if made.operands == made.operands[:1] * 2 else None
        if not _keeps_columns(made):
            return None
        table, steps = made.operands[0], [made, *steps]
    data = table.small()
    if data is None:
        return None
    low, high = np.split(data, 2, -1)
    return (table, steps) if np.array_equal(low, high) else None


def _half(b: Builder, table: Value) -> Value:
    """The first half of a doubled table, computed without the second."""
    proof = _doubling(table)
    assert proof is not None
    start, steps = proof
    width = table.shape[-1] // 2
    half = start.producer.operands[0] if start.producer else sliced(b, start, -1, 0, width)
    for step in steps:
        attrs = {
            name: (*attr[:-1], width) if name in ("shape", "sizes") else attr
            for name, attr in step.attrs.items()
        }
        half = b.emit(
            step.kind, (half, *step.operands[1:]), attrs, name=step.name, sources=step.sources
        ).result
    return half


_TURNED = op("concat", op("neg", op("slice").named("high")), op("slice").named("low")).named("turned")
ROTATE_HALF = op("add", op("mul", _TURNED, "sin"), op("mul", "x", "cos"))


def _has_doubled_tables(m: Match) -> str | None:
    width = m["turned"].shape[-1]
    if _spanned(m) != _part(m["x"]):
        return "it does not swap the two halves of the same tensor"
    if reason := _rotates(m, m.op("turned"), width):
        return reason
    doubled = _doubling(m["cos"]) and _doubling(m["sin"])
    return None if doubled else "its tables are not known to repeat their halves"


@rule(ROTATE_HALF, _has_doubled_tables)
def rotate_half(b: Builder, m: Match) -> Value:
    """`x * cos + concat(-high, low) * sin`, with tables that hold each angle twice."""
    return b.rope(m["x"], _half(b, m["cos"]), _half(b, m["sin"]))
