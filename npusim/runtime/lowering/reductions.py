"""Reductions, running sums, sorting and pooling. Kernels take f32, i32 or i64; most other dtypes are cast."""

import operator
from contextlib import AbstractContextManager, nullcontext
from math import prod

import numpy as np

from npusim.ir import F16, F32, I8, I32, I64, U8, Builder, DType, Extent, Op, Shape, TensorType, Value
from npusim.ir.rewrite import Match, op
from npusim.kernels.rows import extremes, reductions, sorting
from npusim.kernels.windows import pooling
from npusim.ops.folding import is_filled
from npusim.ops.reductions import identity
from npusim.runtime.lowering.planes import Patch, slide_over_planes, slides
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.planning.arguments import Argument, ceil_div, maximum, minimum
from npusim.runtime.planning.plan import Plan, memory_order
from npusim.runtime.planning.region import Region, computed_in
from npusim.runtime.planning.steps import (
    CHUNK_ELEMENTS,
    Chunking,
    share,
    walk_of,
    walk_rows,
)
from npusim.runtime.planning.views import Axis, View, axes_of, has_extent, merged

_MANY_ROWS = 64
_MOST_PARTS = 16
_LEAST_CAPACITY = 16  # Fewer entries are sorted no more quickly.
_COLUMNS = 128  # A whole number of the widest step of `reduce_columns`.
_WIDEST = 2048  # Its running values stay in the first-level cache.


def _identities(plan: Plan, kind: str, dtype: DType, count: int) -> Argument:
    return plan.literal(np.full(count, identity(kind, dtype), computed_in(dtype).numpy))


def _is_whole(reduction: Op) -> bool:
    return not (reduction.attrs.get("raw") or reduction.attrs.get("resume"))


@host_op
def sum_of_bytes(b: Builder, x: Value, *, axis: int) -> Value:
    """The zero points of integer products need these. The bytes are widened as they are read."""
    return b.reduce(b.cast(x, to=I32), kind="sum", axis=axis)


_WIDE_SUM = op("reduce", op("cast", "x", to=I32, shared=True), kind="sum").where(_is_whole)


@host_rule(_WIDE_SUM, lambda m: m["x"].dtype in (I8, U8))
def widen_while_summing(b: Builder, m: Match) -> Value:
    return b.op(sum_of_bytes, m["x"], axis=m.root.attrs["axis"])


@lowers("reduce", sum_of_bytes)
def reduce(plan: Plan, op: Op) -> None:
    source, kind, axis = op.operands[0], op.attrs.get("kind", "sum"), op.attrs["axis"]
    wide = computed_in(source.dtype)
    variant = source.dtype.value if source.dtype.value in reductions.BYTES else wide.value
    variant = "f16" if wide is F32 and op.attrs["acc"] is F16 else variant
    if axis == source.rank - 1 and _is_whole(op) and variant != "f16":
        given = plan.view(source)
        if has_short_rows(source.shape):
            _across_rows(plan, op, kind, variant, by_columns(plan, given))
            return
        if _lies_across(given) and given.dtype.value == variant:
            _across_rows(plan, op, kind, variant, given)
            return
    x = plan.rows(source, source.dtype if variant in reductions.BYTES else wide)
    start = plan.dense(op.operands[1], wide) if op.attrs.get("resume") else None
    with plan.wide_output(op.result) as out:
        if axis < source.rank - 1:
            _down_columns(plan, kind, variant, source.dtype, x, start, out, axis, running=False)
            return
        if kind in reductions.EXTREMES and (parts := _parts(x)):
            x = _extremes_of_parts(plan, op, variant, x, parts)
            variant = wide.value if variant in reductions.BYTES else variant
        _along_rows(plan, kind, variant, source.dtype, x, start, out, op.attrs.get("raw", False))


def _along_rows(
    plan: Plan, kind: str, variant: str, dtype: DType, x: View, start: View | None, out: View, raw: bool
) -> None:
    axis = len(x.shape) - 1
    if start is None:
        start = out._replace(
            address=_identities(plan, kind, dtype, reductions.LANES), strides=(0,) * (axis + 1)
        )
    rows = walk_rows([x, start, out], x.shape[axis] // 2 + 16)
    plan.call(
        reductions.reduce_rows(kind, variant), rows.chunks, rows=rows, length=x.sizes[axis], raw=int(raw)
    )


def _parts(x: View) -> int:
    """How many parts a lone long row is cut into, for threads to share. Otherwise 0."""
    lone = prod(x.shape[:-1]) == 1 and isinstance(x.sizes[-1], int) and x.shape[-1] >= 2 * CHUNK_ELEMENTS
    return min(_MOST_PARTS, x.shape[-1] // CHUNK_ELEMENTS) if lone else 0


def _extremes_of_parts(plan: Plan, op: Op, variant: str, x: View, count: int) -> View:
    """A short row with the same extreme in each lane. Where both extremes are wanted, one pass finds them."""
    (source, *_), kind, lanes = op.operands, op.attrs["kind"], count * reductions.LANES
    length, left = x.shape[-1] // lanes * reductions.LANES, x.shape[-1] % lanes
    parts = View(x.address, x.dtype, (count, length), (length, 1), (count, length))
    type = TensorType((*x.shape[:-1], lanes + left), computed_in(source.dtype))
    wanted = {user.attrs["kind"] for user in plan.graph.users[source] if user.kind == op.kind}
    both = variant == "f32" and wanted.issuperset(reductions.EXTREMES)
    if (key := ("extremes", source, both or op)) not in plan.memo:
        rows = plan.memo[key] = {
            each: plan.at(plan.buffer(type.nbytes), type) for each in reductions.EXTREMES
        }
        heads = {
            each: plan.at(row.address, type.with_shape((count, reductions.LANES)))
            for each, row in rows.items()
        }
        if both:
            each = walk_rows([parts, *heads.values()], length)
            plan.call(reductions.both_extremes, each.chunks, rows=each, length=length)
        else:
            _along_rows(plan, kind, variant, source.dtype, parts, None, heads[kind], raw=True)
    row: View = plan.memo[key][kind]
    last = len(x.shape) - 1
    plan.copy(x.cropped(last, count * length, left), row.cropped(last, lanes, left))
    return row


def has_short_rows(shape: Shape) -> bool:
    """Whether work on the last axis is better done across many rows at once than along each."""
    *rows, length = shape
    return not isinstance(length, Extent) and 0 < length < reductions.LANES and prod(rows) >= _MANY_ROWS


def by_columns(plan: Plan, x: View) -> View:
    """The same tensor, with its last axis outermost in memory."""
    last = len(x.shape) - 1
    return plan.arranged(x.transpose((last, *range(last)))).transpose((*range(1, last + 1), 0))


def _lies_across(x: View) -> bool:
    """Whether rows are interleaved in memory, as the planes of an image are when its channels lie last."""
    wide = any(stride == 1 and size >= reductions.LANES for size, stride in zip(x.shape, x.strides))
    return wide and not x.has_dense_rows and isinstance(x.sizes[-1], int) and 0 not in x.shape


def _across_rows(plan: Plan, op: Op, kind: str, variant: str, x: View) -> None:
    """Sums and folds as `reduce_rows` does its lanes, but with a tensor for each, so that rows fill the vectors."""
    out, count, rows = plan.output(op.result), reductions.LANES, range(len(x.shape) - 1)
    region, wide, combine = Region(), computed_in(x.dtype), {"sum": "add", "prod": "mul"}.get(kind, kind)
    rounds, left = divmod(x.shape[-1], count)
    lanes = [region.cast(region.load(x.part(-1, rounds * count + i, out)), wide) for i in range(left)]
    if rounds:
        order = [axis for axis in memory_order(x) if axis in rows]
        inner, step = x.transpose(order), x.strides[-1]
        shape, sizes = (rounds, count, *inner.shape), (rounds, count, *inner.sizes)
        dealt = View(x.address, x.dtype, shape, (count * step, step, *inner.strides), sizes)
        partial = plan.temporary(dealt.cropped(0, 0, 1), wide)
        _down_columns(plan, kind, variant, x.dtype, dealt, None, partial, 0, running=False)
        each = (
            partial.cropped(1, i, 1).transpose([*(2 + order.index(axis) for axis in rows), 1])
            for i in range(count)
        )
        sums = list(map(region.load, each))
        lanes = [region.apply(combine, pair, wide) for pair in zip(sums, lanes)] + sums[left:]
    while len(lanes) > 1:
        half = 1 << (len(lanes) - 1).bit_length() - 1
        folded = [region.apply(combine, pair, wide) for pair in zip(lanes, lanes[half:])]
        lanes = folded + lanes[len(folded) : half]
    # Of what the lanes would start from, only a sum's 0 shows: it turns -0 into 0.
    start = plan.scalar(identity(kind, x.dtype), wide).broadcast(out.shape, out.sizes)
    region.store(region.apply(combine, [region.load(start), *lanes], wide), out)
    region.run(plan, range(len(out.shape)))


def _finds_first(op: Op) -> bool:
    x = op.operands[0]
    return not (op.attrs["last"] or has_extent(x)) and x.shape[op.attrs["axis"]] <= I32.range[1]


@lowers("arg_reduce", accepts=_finds_first)
def first_extreme(plan: Plan, op: Op) -> None:
    given, axis = plan.view(op.operands[0]), op.attrs["axis"]
    others = [other for other in range(len(given.shape)) if other != axis]
    length, inner = given.shape[axis], prod(given.shape[axis + 1 :])
    # The lanes go along the axis or across it, whichever has the entries to fill them.
    order = [*others, axis] if length > 2 * reductions.LANES else [axis, *others]
    order = sorted(order) if inner > 4 else order
    x = plan.arranged(given.transpose(order), computed_in(given.dtype))
    result, axis = plan.output(op.result).transpose(order), order.index(axis)
    out = result if result.dtype is I32 else plan.temporary(result, I32)
    axes = merged(axes_of([x.without(axis), out.without(axis)]))
    columns = (
        axes.pop() if axes and axis < len(order) - 1 and axes[-1].strides[0] == x.itemsize else Axis(1, 1, ())
    )
    across = Chunking(columns.size, _COLUMNS * max(1, CHUNK_ELEMENTS // _COLUMNS // length))
    down = walk_of(axes, [x.address, out.address], length * columns.capacity + 16)
    plan.call(
        extremes.first_extreme(x.dtype.value),
        down.chunks * across.chunks,
        rows=down,
        columns=across,
        length=length,
        stride=x.strides[axis],
        flip=-1 if op.attrs["kind"] == "min" else 0,
    )
    if out is not result:
        plan.copy(out, result)


@host_op
def exclusive_cumsum(b: Builder, x: Value, *, axis: int, zeros: int) -> Value:
    """The running sums of so many zeros and then `x`."""
    head = b.broadcast(b.scalar(0, x.dtype), shape=(*x.shape[:axis], zeros, *x.shape[axis + 1 :]))
    return b.cumsum(b.concat(head, x, axis=axis), axis=axis)


_AFTER_ZEROS = (
    op("concat", "zeros", "x", shared=True).named("joined").given(lambda m: is_filled(m["zeros"], 0))
)


@host_rule(op("cumsum", _AFTER_ZEROS), lambda m: m.op("joined").attrs["axis"] == m.root.attrs["axis"])
def skip_leading_zeros(b: Builder, m: Match) -> Value:
    axis = m.root.attrs["axis"]
    return b.op(exclusive_cumsum, m["x"], axis=axis, zeros=m["zeros"].shape[axis])


@lowers("cumsum", exclusive_cumsum)
def cumsum(plan: Plan, op: Op) -> None:
    wide, axis = computed_in(op.result.dtype), op.attrs["axis"]
    x = plan.rows(op.operands[0], wide)
    with _running_output(plan, op) as out:
        if zeros := out.shape[axis] - x.shape[axis]:
            head = out.cropped(axis, 0, zeros)
            plan.copy(plan.scalar(0, wide).broadcast(head.shape, head.sizes), head)
        _down_columns(plan, "sum", wide.value, wide, x, None, out.part(axis, zeros, x), axis, running=True)


def _running_output(plan: Plan, op: Op) -> AbstractContextManager[View]:
    """Sums that are only read backwards are written backwards."""
    value, axis, users = op.result, op.attrs["axis"], plan.graph.users[op.result]
    backwards = tuple(-1 if other == axis else 1 for other in range(value.rank))
    flips = len(users) == 1 and users[0].kind == "slice" and users[0].attrs["steps"] == backwards
    if (
        not flips
        or users[0].result.type != value.type
        or plan.is_output(value)
        or computed_in(value.dtype) is not value.dtype
    ):
        return plan.wide_output(value)
    target = plan.output(users[0].result)
    last = target.part(axis, target.shape[axis] - 1, target)
    plan.bind(value, last._replace(strides=tuple(map(operator.mul, target.strides, backwards))))
    return nullcontext(plan.view(value))


def _down_columns(
    plan: Plan,
    kind: str,
    variant: str,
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
    columns = (
        axes.pop()
        if axes and axes[-1].strides == (x.itemsize, out.itemsize, out.itemsize)
        else Axis(1, 1, ())
    )
    least = _COLUMNS * max(1, CHUNK_ELEMENTS // _COLUMNS // max(1, x.shape[axis]))
    if running:  # Threads that write short runs side by side prefetch each other's lines.
        least = max(least, _WIDEST)
    fair = ceil_div(columns.size, plan.threads * _COLUMNS) * _COLUMNS
    across = Chunking(columns.size, maximum(least, minimum(fair, _WIDEST)))
    down = walk_of(axes, [view.address for view in views], x.shape[axis] * max(4, columns.capacity))
    plan.call(
        reductions.reduce_columns(kind, variant),
        down.chunks * across.chunks,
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
    capacity = min(length, max(2 * keep, _LEAST_CAPACITY))
    with plan.wide_output(values, order) as out:
        views = [x, out, plan.output(indices, order).transpose(order)]
        rows = walk_rows(views, 8 * length)
        plan.call(
            sorting.sort(x.dtype.value),
            rows.chunks if length else 0,
            scratch=2 * (capacity + 1) * sorting.ENTRY_BYTES,
            rows=rows,
            length=x.sizes[-1],
            keep=keep,
            capacity=capacity,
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
    dtype = source.dtype if source.dtype.value in reductions.BYTES else computed_in(source.dtype)
    x = plan.view(source).transpose(order)
    if not (x.dtype is dtype and x.has_dense_rows and min(x.strides) > 0 and source.rank < 5):
        x = plan.arranged(x, dtype)
    initial = plan.scalar(identity(attrs["kind"], source.dtype), dtype).address
    with plan.wide_output(op.result, order, dtype) as out:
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
