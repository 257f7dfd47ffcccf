"""Convolution as a matrix product whose rows are windows of the input, found through two tables.

No window is ever copied. The input is padded once with its channels last, and the result is left that
way too, so a chain of convolutions transposes only at its ends. Groups with too few filters to fill the
lanes run over planes instead.
"""

from math import prod

import numpy as np

from npusim.ir import F32, Array, Builder, DType, Op, Shape, TensorType, Value
from npusim.ir.rewrite import Match, number, op
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix.panels import round_up
from npusim.ops.rules import split_start
from npusim.runtime.lowering.depthwise import is_depthwise, lower_depthwise
from npusim.runtime.lowering.integers import IntegerProduct
from npusim.runtime.lowering.panels import Constant, Matrices, Variable
from npusim.runtime.lowering.planes import Patch, slide_over_planes
from npusim.runtime.lowering.products import Multiplier, Rows, float_multiplier, lookup, multiply
from npusim.runtime.lowering.registry import host_rule, lowers
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.views import Axis, View, dense_strides, host_bytes, merged, offsets

_SLACK = 256  # Bytes after the padded input, since kernels read channels in whole vectors.


def _neighbours(conv: Op) -> int:
    """How many groups of a convolution of bytes it takes to fill the lanes with their filters."""
    (x, w, *_), groups = conv.operands, conv.attrs["groups"]
    if is_depthwise(conv) or not (w.recipe and w.type.size and x.dtype.bits == w.dtype.bits == 8):
        return 1
    most = current_isa().lanes * groups // w.shape[0]
    return max((count for count in range(1, most + 1) if groups % count == 0), default=1)


@host_rule(op("conv"), lambda m: _neighbours(m.root) > 1)
def join_groups(b: Builder, m: Match) -> Value:
    """Each filter gets weights of 0 for the channels of its neighbours, which adds nothing to an integer."""
    (x, w, *rest), count, groups = m.root.operands, _neighbours(m.root), m.root.attrs["groups"]
    apart = b.reshape(w, shape=(groups // count, count, w.shape[0] // groups, 1, prod(w.shape[1:])))
    own = b.constant(np.eye(count, dtype=w.dtype.numpy).reshape(count, 1, count, 1))
    joined = b.reshape(b.mul(apart, own), shape=(w.shape[0], count * w.shape[1], *w.shape[2:]))
    return b.conv(x, joined, *rest, **{**m.root.attrs, "groups": groups // count})


@lowers("conv", has_epilogue=True)
def conv(plan: Plan, op: Op) -> None:
    x, w = op.operands[:2]
    groups, (filters, channels, *_) = op.attrs["groups"], w.type.capacity
    by_channel = is_depthwise(op)
    plain = not op.attrs["resume"] and op.attrs["acc"] is F32
    breadth = filters if by_channel else filters // groups
    if plain and (patch := Patch.of(op, plan.view(x), w.shape[2:], channels, breadth)):
        _over_planes(plan, op, patch)
        return
    if by_channel:
        lower_depthwise(plan, op)
        return
    pixels, multiplier = (_floats if x.type.is_float else _integers)(plan, op)
    left, right = channels * pixels.strides[1] * pixels.itemsize, multiplier.panels.matrices.strides[0]
    batch = Axis(groups, groups, (left, right, 0, filters // groups))
    order = (0, *range(2, x.rank), 1)
    multiply(
        plan, op, multiplier, [batch], _windows(plan, op, pixels), filters // groups, prod(w.shape[1:]), order
    )


def _over_planes(plan: Plan, op: Op, patch: Patch) -> None:
    _, w, *fill = op.operands
    with plan.wide_output(op.result) as out:
        zero = plan.scalar(0, out.dtype)
        border = plan.dense(fill[0], out.dtype) if fill else zero
        slide_over_planes(
            plan, op, patch, w.shape[2:], out, border.address, zero.address, plan.dense(w, out.dtype)
        )


def _floats(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    w, pixels = op.operands[1], _padded(plan, op, F32)
    places = offsets(w.shape[1:], (pixels.strides[1], *_tap_strides(op, pixels)))
    filters = _filters(plan, w, op.attrs["groups"])
    return pixels, float_multiplier(plan, op, filters, len(places), places)


def _integers(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    x, w = op.operands[:2]
    product = IntegerProduct.of(x.dtype, _filters(plan, w, op.attrs["groups"]))
    pixels = _padded(plan, op, product.dtype, product.bias)
    places = offsets((*w.shape[2:], -(-w.shape[1] // 4)), (*_tap_strides(op, pixels), 4))
    fill, _ = split_start(op.operands[2:], op.attrs["resume"])
    is_blank = (number(fill) if fill else 0) == -product.bias and any(op.attrs["pads"][:: w.rank - 2])
    return pixels, product.multiplier(
        plan, len(places), places, _spans(op, len(places)) if is_blank else None
    )


def _spans(op: Op, lines: int) -> Array:
    """For each window, the first line and the end of those that are not above or below the image."""
    (x, w, *_), (images, _, height, *others) = op.operands, op.result.type.capacity
    step, pad, gap = (op.attrs[name][0] for name in ("strides", "pads", "dilations"))
    taps = offsets((height, w.shape[2]), (step, gap)).reshape(height, -1) - pad
    ends = np.stack([(taps < 0).sum(1), (taps < x.shape[2]).sum(1)], 1) * (lines // w.shape[2])
    return np.tile(ends.repeat(prod(others), 0), (images, 1))


def _tap_strides(op: Op, pixels: View) -> list[int]:
    return [stride * gap for stride, gap in zip(pixels.strides[2:], op.attrs["dilations"])]


def _windows(plan: Plan, op: Op, pixels: View) -> Rows:
    images, _, *positions = op.result.type.capacity
    steps = [pixels.strides[0], *(a * b for a, b in zip(pixels.strides[2:], op.attrs["strides"]))]
    axes = merged(Axis(n, n, (step * pixels.itemsize,)) for n, step in zip((images, *positions), steps))
    rows = Rows(pixels.address, images * prod(positions), pixels.sizes[0] * prod(positions), 0)
    if len(axes) == 1:
        return rows._replace(stride=axes[0].strides[0])
    table = offsets((axis.capacity for axis in axes), (axis.strides[0] for axis in axes))
    return rows._replace(table=lookup(plan, table))


def _padded(plan: Plan, op: Op, dtype: DType, bias: int = 0) -> View:
    """The input with its padding and `bias` added."""
    x, pads, count = plan.view(op.operands[0]), op.attrs["pads"], op.result.rank - 2
    group = op.operands[1].shape[1]
    if not any(pads) and (x.dtype, x.zero) == (dtype, bias) and x.strides[1] == 1 and group % 4 == 0:
        return x
    space = tuple(size + before + after for size, before, after in zip(x.shape[2:], pads, pads[count:]))
    shape, sizes = (x.shape[0], x.shape[1], *space), (x.sizes[0], x.shape[1], *space)
    # Floats may lie in any order, so the few planes of an image stay planes.
    planar = dtype is F32 and x.strides[1] != 1 and x.shape[1] == group < 8
    pitch = shape[1] + (16 if host_bytes(shape[1:2], dtype) % 512 == 0 else 0)  # to spread over the cache
    capacity = (shape[0], pitch, *space)
    strides = dense_strides(capacity, None if planar else (0, *range(2, count + 2), 1))
    inside = padded = View(
        plan.buffer(host_bytes(capacity, dtype) + _SLACK), dtype, shape, strides, sizes, bias
    )

    fill, _ = split_start(op.operands[2:], op.attrs["resume"])
    border = plan.view(fill) if fill else plan.scalar(bias, dtype)._replace(zero=bias)
    for axis, (before, after) in enumerate(zip(pads, pads[count:]), 2):
        for start, size in ((0, before), (before + x.shape[axis], after)):
            strip = inside.cropped(axis, start, size)
            plan.copy(border.broadcast(strip.shape, strip.sizes), strip)
        inside = inside.cropped(axis, before, x.shape[axis])
    plan.copy(x, inside)
    return padded


def _filters(plan: Plan, w: Value, groups: int) -> Matrices:
    """A matrix for each group.

    Floats keep the order of `w`, which is the order of their sum. Bytes go tap by tap, with the channels
    of each filled up with zeros to a multiple of four.
    """
    (filters, channels, *window), dtype = w.type.capacity, w.dtype
    by_taps = dtype.bits == 8
    order = (0, *range(2, w.rank), 1) if by_taps else tuple(range(w.rank))
    row = (*window, round_up(channels, 4)) if by_taps else (channels, *window)
    type = TensorType((groups, filters // groups, prod(row)), dtype)
    if recipe := w.recipe:

        def read(batch: Shape, columns: slice) -> Array:
            wanted = range(batch[0] * type.shape[1], (batch[0] + 1) * type.shape[1])[columns]
            block = recipe.array(slice(wanted.start, wanted.stop)).transpose(order)
            rows = np.zeros((len(block), *row), dtype.numpy)
            rows[..., : block.shape[-1]] = block
            return rows.reshape(len(block), prod(row))

        return Constant(w, ("filters", groups), type, read)
    source = plan.view(w).transpose(order)
    rows = plan.at(plan.buffer(type.nbytes), TensorType((filters, *row), dtype))
    if rows.shape != source.shape:
        plan.copy(plan.scalar(0, dtype).broadcast(rows.shape, rows.sizes), rows)
    plan.copy(source, rows.part(0, 0, source))
    return Variable(type, (plan.at(rows.address, type),))
