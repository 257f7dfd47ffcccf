"""Interpolation, which arrives as gathers of one table that are weighed and added."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod

from npusim.ir import BOOL, F32, Builder, Op, Value
from npusim.ir.rewrite import Match, Pattern, either, op, scalar
from npusim.kernels.rows import indexing
from npusim.runtime.lowering.movement import checked_indices, layout_like, over_columns
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import walk_of
from npusim.runtime.planning.views import Axis, has_extent


def _taps(operands: Sequence[Value]) -> Iterator[tuple[Value, Value, Value]]:
    return zip(operands[::3], operands[1::3], operands[2::3])


@host_op
def blend(b: Builder, x: Value, *taps: Value, axis: int) -> Value:
    """The sum of some taps. Each has indices along `axis`, their weights, and where it counts."""
    terms = (b.select(counts, b.mul(b.gather(x, at, axis=axis), w), 0) for at, w, counts in _taps(taps))
    return reduce(b.add, terms)


def _tap(n: str) -> Pattern:
    """Only points that are sampled in several dimensions may fall outside."""
    weighed = op("mul", op("gather", "x", f"at{n}").named(f"taken{n}"), f"weights{n}")
    masked = op("select", f"counts{n}", weighed, scalar(f"zero{n}")).given(
        lambda m: m[f"at{n}"].rank > 1 and repr(m.number(f"zero{n}")) == "0.0"
    )
    return either(weighed, masked).given(lambda m: _is_tap(m, n))


def _is_tap(m: Match, n: str) -> bool:
    x, at, result, axis = m["x"], m[f"at{n}"], m.root.result, m.op(f"taken{n}").attrs["axis"]
    if x.type.element is not F32 or not x.type.size or any(map(has_extent, (x, result))):
        return False
    row = (1,) * (x.rank - 1 - axis)
    return (
        m[f"taken{n}"].type == result.type
        and at.rank >= 1
        and (at.rank == 1 or bool(row))
        and all(m[name].shape == (*at.shape, *row) for name in (f"weights{n}", f"counts{n}") if name in m)
    )


def _operands(b: Builder, m: Match, n: str) -> list[Value]:
    return [m[f"at{n}"], m[f"weights{n}"], m.get(f"counts{n}") or b.scalar(True, BOOL)]


def _along(taken: Op) -> tuple[Value, int, tuple[int, ...]]:
    """What all taps of a blend share."""
    return taken.operands[0], taken.attrs["axis"], taken.operands[1].shape


@host_rule(op("add", _tap("1"), _tap("2")), lambda m: _along(m.op("taken1")) == _along(m.op("taken2")))
def blend_at_once(b: Builder, m: Match) -> Value:
    return b.op(blend, m["x"], *_operands(b, m, "1"), *_operands(b, m, "2"), **m.op("taken1").attrs)


@host_rule(
    op("add", op(blend).named("sum"), _tap("")),
    lambda m: m["at"].rank > 1 and _along(m.op("sum")) == _along(m.op("taken")),
)
def one_more_tap(b: Builder, m: Match) -> Value:
    return b.op(blend, *m.op("sum").operands, *_operands(b, m, ""), **m.op("sum").attrs)


@lowers(blend)
def lower_blend(plan: Plan, op: Op) -> None:
    (table, *operands), axis = op.operands, op.attrs["axis"]
    if op.result.rank == table.rank:
        order = layout_like(plan.view(table))
        x, out = plan.view(table).transpose(order), plan.output(op.result, order).transpose(order)
        x, place = plan.arranged(x), order.index(axis)
    else:
        x, out, place = plan.dense(table), plan.output(op.result), axis
    taps = [
        (
            plan.view(checked_indices(plan, op, axis, 1 + 3 * number)).address,
            plan.dense(weights).address,
            plan.dense(counts).address if counts.rank else 0,
        )
        for number, (_, weights, counts) in enumerate(_taps(operands))
    ]
    if place == table.rank - 1:
        over_columns(plan, indexing.blend_columns, x, out, first=taps[0], second=taps[1])
        return
    tables, count, length = prod(x.shape[:place]), operands[0].type.size, prod(x.shape[place + 1 :])
    axes = [
        Axis(tables, tables, (4 * length * x.shape[place], 0, 4 * length * count)),
        Axis(count, count, (0, 1, 4 * length)),
    ]
    rows = walk_of(axes, [x.address, 0, out.address], (length + 8) * len(taps) // 2)
    words = plan.table(word for tap in taps for word in tap)
    plan.call(indexing.blend_rows, rows.chunks, rows=rows, length=length, taps=words, count=len(taps))
