"""Convolution in which each filter reads one channel."""

from math import prod

import numpy as np

from npusim.ir import F32, I16, I32, Array, Builder, DType, Op, TensorType, Value
from npusim.ir.rewrite import Match, op
from npusim.kernels.codegen.vector import KINDS
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix.panels import round_up
from npusim.kernels.windows.depthwise import ANY_SHAPE, SHAPES, TILE, depthwise, rows_in_a_lane
from npusim.ops.rules import split_start
from npusim.runtime.lowering.integers import with_other_sign
from npusim.runtime.lowering.planes import slides
from npusim.runtime.lowering.registry import host_rule
from npusim.runtime.planning.arguments import Argument
from npusim.runtime.planning.epilogue import epilogue_of
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import Chunking
from npusim.runtime.planning.views import View, dense_strides, host_bytes

_SUMS = 12 << 10  # accumulators in a chunk
_MOST_CHANNELS = 160
_SLACK = 64  # bytes: a vector is read whole even where channels are fewer


def is_depthwise(conv: Op) -> bool:
    return conv.operands[1].shape[1] == 1 and conv.attrs["groups"] > 1


def _has_slow_signs(m: Match) -> bool:
    x, w = (operand.dtype for operand in m.root.operands[:2])
    return is_depthwise(m.root) and x.bits == w.bits == 8 and current_isa().partner(KINDS[w]).name != x


@host_rule(op("conv"), _has_slow_signs)
def partner_signs(b: Builder, m: Match) -> Value:
    """The input moves by 128, to the signedness that the dot product wants. The filters' sums make up for it."""
    conv, (x, w, *rest) = m.root, m.root.operands
    fill, start = split_start(rest, conv.attrs["resume"])
    moved = [with_other_sign(b, value) for value in (x, fill or b.scalar(0, x.dtype))]
    sums = b.reduce(b.cast(b.reshape(w, shape=(w.shape[0], prod(w.shape[1:]))), to=I32), kind="sum", axis=1)
    excess = b.mul(
        b.reshape(sums, shape=w.shape[:1] + (1,) * (x.rank - 2)), 128 if x.dtype.range[0] else -128
    )
    return b.sub(b.conv(moved[0], w, moved[1], *([start] if start else []), **conv.attrs), excess)


def lower_depthwise(plan: Plan, op: Op) -> None:
    (source, w, *rest), lanes = op.operands, current_isa().lanes
    fill, start = split_start(rest, op.attrs["resume"])
    order, channels, is_float = (0, *range(2, w.rank), 1), w.shape[0], source.type.is_float
    x = _pixels(plan, plan.view(source), F32 if is_float else source.dtype, channels // source.shape[1])
    depth, height, width = slides(op, x, w.shape[2:])
    dtype, shape = (op.attrs["acc"] if is_float else w.dtype).value, (width.window, width.step)
    shape = shape if shape in SHAPES and width.dilation == 1 and dtype in ("f32", "i8") else ANY_SHAPE
    together = rows_in_a_lane(current_isa(), dtype, shape)

    row = TensorType(((width.size - 1) * x.strides[-1] + max(channels, lanes),), x.dtype)
    padding = plan.at(plan.buffer(row.nbytes), row)
    plan.copy((plan.view(fill) if fill else plan.scalar(0, x.dtype)).broadcast(row.shape, row.shape), padding)

    slab = round_up(-(-channels // -(-channels // _MOST_CHANNELS)), lanes)
    lines = x.sizes[0] * depth.positions * height.positions
    each = max(1, _SUMS // TILE // slab)
    tiles = Chunking(lines * -(-width.positions // TILE), each)
    across = Chunking(channels, slab)
    epilogue = epilogue_of(plan, op.result, order=order, stage=F32 if is_float else I32)
    plan.call(
        depthwise(dtype, shape),
        tiles.chunks * across.chunks,
        scratch=4 * (each + 1) * TILE * slab + 8 * depth.window * (height.window + together),
        x=(x.address, x.strides[0] * x.itemsize, padding.address, depth, height, width),
        filters=_filters(plan, w, (depth.window, height.window, width.window), together),
        tiles=tiles,
        channels=across,
        start=plan.arranged(plan.view(start).transpose(order)).address if start else 0,
        epilogue=epilogue.address,
        stage=epilogue.stage,
        float_stage=epilogue.float_stage,
    )


def _pixels(plan: Plan, x: View, dtype: DType, repeats: int) -> View:
    """The input with its channels last, and each of them there `repeats` times in a row."""
    if (
        (x.dtype, x.strides[1], repeats) == (dtype, 1, 1)
        and x.shape[1] >= current_isa().lanes
        and x.strides[-1] > 0
    ):
        return x
    shape = (x.shape[0], x.shape[1] * repeats, *x.shape[2:])
    strides = dense_strides(shape, (0, *range(2, len(shape)), 1))
    pixels = View(
        plan.buffer(host_bytes(shape, dtype) + _SLACK), dtype, shape, strides, (x.sizes[0], *shape[1:])
    )
    for copy in range(repeats):
        plan.copy(x, pixels.part(1, copy, x)._replace(strides=(strides[0], repeats, *strides[2:])))
    return pixels


def _filters(plan: Plan, w: Value, window: tuple[int, int, int], together: int) -> Argument:
    """As `[depth, sets of rows, columns, channels, rows]`, with zeros that fill up each lane."""
    (depth, height, width), channels = window, w.shape[0]
    dtype = {1: F32, 2: I16}.get(together, w.dtype)
    type = TensorType((depth, -(-height // together), width, channels, 32 // dtype.bits), dtype)
    if recipe := w.recipe:

        def make() -> Array:
            held, rows = np.zeros(type.size + _SLACK, dtype.numpy), recipe.array().reshape(channels, *window)
            lanes = held[: type.size].reshape(type.shape)
            for y in range(height):
                lanes[:, y // together, :, :, y % together] = rows[:, :, y].transpose(1, 2, 0)
            return held

        return plan.weight(w, ("depthwise", together), make)
    lanes = plan.at(plan.buffer(type.nbytes + _SLACK), type)
    rows = plan.at(plan.dense(w).address, w.type.with_shape((channels, *window)))
    plan.copy(plan.scalar(0, dtype).broadcast(type.shape, type.shape), lanes)
    for y in range(height):
        target = lanes.cropped(1, y // together, 1).cropped(4, y % together, 1).transpose((0, 2, 3))
        plan.copy(rows.cropped(2, y, 1).transpose((1, 3, 0)), target)
    return lanes.address
