"""Reductions, running sums, sorting and pooling. Their kernels take f32, i32 or i64; other dtypes are cast."""

from math import prod

import numpy as np

from npusim.ir import F16, F32, I64, DType, Op, Value
from npusim.kernels import pooling, reductions, sorting
from npusim.ops.reductions import identity
from npusim.runtime.plan import Plan, computed_in, lowers
from npusim.runtime.planes import Patch, slide_over_planes, slides
from npusim.runtime.steps import CHUNK_ELEMENTS, Share, nest, nest_of, share
from npusim.runtime.views import Axis, View, axes_of, merged
from npusim.runtime.words import Word, ceil_div, maximum, minimum

_COLUMNS = 128  # A whole number of the widest step of `reduce_columns`.
_WIDEST = 2048  # Its running values stay in the first-level cache.


def _identities(plan: Plan, kind: str, dtype: DType, count: int) -> Word:
    return plan.literal(np.full(count, identity(kind, dtype), computed_in(dtype).numpy))


@lowers("reduce")
def reduce(plan: Plan, op: Op) -> None:
    source, kind, axis = op.operands[0], op.attrs["kind"], op.attrs["axis"]
    wide = computed_in(source.dtype)
    acc = "f16" if wide is F32 and op.attrs["acc"] is F16 else wide.value
    x, start = plan.rows(source, wide), plan.dense(op.operands[1], wide) if op.attrs["resume"] else None
    with plan.wide_output(op.result) as out:
        if axis < source.rank - 1:
            _down_columns(plan, kind, acc, source.dtype, x, start, out, axis, running=False)
            return
        if start is None:
            lanes = _identities(plan, kind, source.dtype, reductions.LANES)
            start = out._replace(address=lanes, strides=(0,) * source.rank)
        loops, total = nest([view.without(axis) for view in (x, start, out)])
        rows = share(total, x.shape[axis] // 2 + 16)
        kernel = reductions.reduce_rows(kind, acc)
        plan.call(kernel, rows.chunks, nest=loops, rows=rows, length=x.sizes[axis], raw=int(op.attrs["raw"]))


@lowers("cumsum")
def cumsum(plan: Plan, op: Op) -> None:
    wide = computed_in(op.result.dtype)
    x = plan.rows(op.operands[0], wide)
    with plan.wide_output(op.result) as out:
        _down_columns(plan, "sum", wide.value, wide, x, None, out, op.attrs["axis"], running=True)


def _down_columns(
    plan: Plan,
    kind: str,
    acc: str,
    dtype: DType,
    x: View,
    start: View | None,
    out: View,
    axis: int,
    running: bool,
) -> None:
    if 0 in out.shape:
        return
    views = [view.without(axis) for view in (x, start or out, out)]
    axes = merged(axes_of(views))
    columns = axes.pop() if axes and axes[-1].strides == (x.itemsize,) * 3 else Axis(1, 1, ())
    least = _COLUMNS * max(1, CHUNK_ELEMENTS // _COLUMNS // max(1, x.shape[axis]))
    fair = ceil_div(columns.size, plan.threads * _COLUMNS) * _COLUMNS
    across = Share(columns.size, maximum(least, minimum(fair, _WIDEST)))
    loops, total = nest_of(axes, [view.address for view in views])
    down = share(total, x.shape[axis] * max(4, columns.capacity))
    plan.call(
        reductions.reduce_columns(kind, acc),
        down.chunks * across.chunks,
        nest=loops,
        rows=down,
        columns=across,
        length=x.sizes[axis],
        stride=x.strides[axis] * x.itemsize,
        out_stride=out.strides[axis] * out.itemsize if running else 0,
        initial=0 if start else _identities(plan, kind, dtype, 1),
    )


@lowers("sort")
def sort(plan: Plan, op: Op) -> None:
    (values, indices), axis = op.results, op.attrs["axis"]
    order = [*(other for other in range(values.rank) if other != axis), axis]
    x = plan.arranged(plan.view(op.operands[0]).transpose(order), computed_in(values.dtype))
    length, keep = x.shape[-1], max(1, *(_entries_read(plan, result, axis) for result in op.results))
    room = min(length, 2 * keep)
    with plan.wide_output(values, order) as out:
        views = [x, out, plan.output(indices, order).transpose(order)]
        loops, total = nest([view.without(values.rank - 1) for view in views])
        rows = share(total, 8 * length)
        plan.call(
            sorting.sort(x.dtype.value),
            rows.chunks if length else 0,
            scratch=2 * (room + 1) * sorting.ENTRY_BYTES,
            nest=loops,
            rows=rows,
            length=x.sizes[-1],
            keep=keep,
            room=room,
            flip=-1 if op.attrs["descending"] else 0,
        )


def _entries_read(plan: Plan, value: Value, axis: int) -> int:
    """How many leading entries of an axis anything reads."""
    users = plan.graph.users[value]
    if plan.is_output(value) or any(user.kind != "slice" or user.attrs["steps"][axis] != 1 for user in users):
        return int(value.shape[axis])
    return max((user.attrs["starts"][axis] + user.attrs["sizes"][axis] for user in users), default=0)


@lowers("pool")
def pool(plan: Plan, op: Op) -> None:
    source, attrs = op.operands[0], op.attrs
    initial, window = _identities(plan, attrs["kind"], source.dtype, 1), attrs["window"]
    if source.dtype is not I64 and (patch := Patch.of(op, plan.view(source), window, 1, source.shape[1])):
        with plan.wide_output(op.result) as out:
            slide_over_planes(plan, op, patch, window, out, initial, initial, None)
        return
    order = [0, *range(2, source.rank), 1]
    x = plan.arranged(plan.view(source).transpose(order), computed_in(source.dtype))
    with plan.wide_output(op.result, order) as out:
        depth, height, width = slides(op, x.transpose(np.argsort(order)), window)
        lines = share(x.sizes[0] * prod(out.shape[1:-2]), prod(out.shape[-2:]) * prod(window) // 2)
        plan.call(
            pooling.pool(attrs["kind"], x.dtype.value),
            lines.chunks,
            x=x.address,
            out=out.address,
            initial=initial,
            lines=lines,
            channels=x.shape[-1],
            depth=depth,
            height=height,
            width=width,
        )
