"""Ops that make or rearrange elements in a way that is known at import."""

from enum import IntEnum
from math import ceil, prod
from typing import Annotated

import numpy as np

from npusim.frontends.flatbuffer import INT8, Bool, Int32, Int32s
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.scaling import rounded
from npusim.frontends.tflite.schema import Activation, Fused
from npusim.frontends.tflite.tables import all_codes, looked_up
from npusim.frontends.tflite.tensors import BYTES, Tensor
from npusim.ir import U8, Value, require
from npusim.ops import layout
from npusim.ops.idioms import reshaped
from npusim.ops.layout import as_scalar, axes_of, axis_of, broadcast, cropped, squeezed, table, unsqueezed
from npusim.ops.rules import broadcast_shapes


class Mirror(IntEnum):
    REFLECT = 0
    SYMMETRIC = 1


@converts("RESHAPE", options=17, complexes="moves each part")
def reshape(b: OperatorBuilder, x: Tensor, shape: Tensor | None, *, new_shape: Int32s) -> Value:
    """Its shape must be known at import."""
    if shape and shape.rank == 1:
        new_shape = tuple(map(int, b.known(shape.value, "input 'shape'")))
    elif new_shape == (0,):  # how early converters wrote a scalar
        new_shape = ()
    return layout.flexibly_reshaped(b, x.value, new_shape)


@converts("SQUEEZE", options=30, complexes="moves each part")
def squeeze(b: OperatorBuilder, x: Tensor, *, squeeze_dims: Int32s) -> Value:
    return squeezed(b, x.value, squeeze_dims or None)


@converts("EXPAND_DIMS", complexes="moves each part")
def expand_dims(b: OperatorBuilder, x: Tensor, axis: int) -> Value:
    return unsqueezed(b, x.value, [axis])


@converts("TRANSPOSE", complexes="moves each part")
def transpose(b: OperatorBuilder, x: Tensor, perm: Ints) -> Value:
    return layout.transposed(b, x.value, perm)


@converts("BROADCAST_TO")
def broadcast_to(b: OperatorBuilder, x: Tensor, shape: Ints) -> Value:
    return broadcast(b, x.value, shape)


@converts("TILE")
def tile(b: OperatorBuilder, x: Tensor, multiples: Ints) -> Value:
    return layout.tiled(b, x.value, multiples)


@converts("REVERSE_V2")
def reverse(b: OperatorBuilder, x: Tensor, axes: Ints) -> Value:
    flipped = axes_of(axes, x.rank)
    return cropped(
        b, x.value, [range(size)[:: -1 if axis in flipped else 1] for axis, size in enumerate(x.shape)]
    )


def _in_output_codes(b: OperatorBuilder, x: Tensor) -> Value:
    """The kernel rescales u8, refuses to rescale i8, and copies all other codes."""
    if x.dtype not in BYTES or x.is_coded_like(b.out) or not (x.is_quantised and b.out.is_quantised):
        return x.value
    require(x.dtype is U8, f"{x.name!r} must have the scale and the zero point of the output")
    ratio = x.scale * (1 / b.out.scale)
    codes = rounded(all_codes(U8) * ratio - x.zero * ratio) + b.out.zero
    return looked_up(b, x.value, np.clip(codes, *U8.range), U8)


@converts("CONCATENATION", options=10)
def concatenation(
    b: OperatorBuilder, first: Tensor, *rest: Tensor, axis: Int32, fused_activation_function: Fused
) -> Value:
    require(fused_activation_function is Activation.NONE, "it cannot fuse an activation")
    parts = [_in_output_codes(b, x) for x in (first, *rest)]
    return layout.joined(b, [reshaped(b, part, part.shape or (1,)) for part in parts], axis)


@converts("PACK", options=59, skips=[0])
def pack(b: OperatorBuilder, first: Tensor, *rest: Tensor, axis: Int32) -> Value:
    return layout.joined(b, [unsqueezed(b, x.value, [axis]) for x in (first, *rest)], axis)


@converts("UNPACK", options=64, skips=[0])
def unpack(b: OperatorBuilder, x: Tensor, *, axis: Int32) -> list[Value]:
    return [squeezed(b, part, [axis]) for part in split_v(b, x, (1,) * len(b.outs), axis)]


@converts("SPLIT")
def split(b: OperatorBuilder, axis: int, x: Tensor) -> list[Value]:
    return split_v(b, x, (x.shape[axis] // len(b.outs),) * len(b.outs), axis)


@converts("SPLIT_V")
def split_v(b: OperatorBuilder, x: Tensor, sizes: Ints, axis: int) -> list[Value]:
    rest = x.shape[axis] - sum(sizes) - 1
    return layout.split(b, x.value, axis_of(axis, x.rank), [rest if size == -1 else size for size in sizes])


@converts("SLICE")
def slice_(b: OperatorBuilder, x: Tensor, begin: Ints, size: Ints) -> Value:
    axes = zip(begin, size, x.shape, strict=True)
    return cropped(
        b, x.value, [range(start, whole if count == -1 else start + count) for start, count, whole in axes]
    )


@converts("STRIDED_SLICE", options=32, complexes="moves each part")
def strided_slice(
    b: OperatorBuilder,
    x: Tensor,
    begin: Ints,
    end: Ints,
    strides: Ints,
    *,
    begin_mask: Int32,
    end_mask: Int32,
    ellipsis_mask: Int32,
    new_axis_mask: Int32,
    shrink_axis_mask: Int32,
    offset: Bool,
) -> Value:
    box: list[range] = []
    shape: list[int] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if ellipsis_mask >> at & 1:
            later = sum(not new_axis_mask >> other & 1 for other in range(at + 1, len(begin)))
            shape += (whole := x.shape[len(box) : x.rank - later])
            box += map(range, whole)
        elif new_axis_mask >> at & 1:
            shape.append(1)
        elif shrink_axis_mask >> at & 1:
            index = 0 if begin_mask >> at & 1 else range(x.shape[len(box)])[start]
            box.append(range(index, index + 1))
        else:
            entries = range(x.shape[len(box)])
            taken = entries[None if begin_mask >> at & 1 else start :: step]
            stop = taken.start + stop if offset else stop
            box.append(
                entries[None if begin_mask >> at & 1 else start : None if end_mask >> at & 1 else stop : step]
            )
            shape.append(len(box[-1]))
    rest = x.shape[len(box) :]
    return reshaped(b, cropped(b, x.value, [*box, *map(range, rest)]), (*shape, *rest))


def _pairs(paddings: Ints, rank: int) -> list[tuple[int, int]]:
    require(
        len(paddings) == 2 * rank and min(paddings, default=0) >= 0, f"it needs {rank} pairs of counts from 0"
    )
    return list(zip(paddings[::2], paddings[1::2]))


@converts("PAD", "PADV2")
def pad(b: OperatorBuilder, x: Tensor, paddings: Ints, fill: Tensor | None) -> Value:
    value = as_scalar(b, fill.value) if fill else b.scalar(b.out.zero, x.dtype)
    return b.padded(x.value, _pairs(paddings, x.rank), value)


@converts("MIRROR_PAD", options=77)
def mirror_pad(b: OperatorBuilder, x: Tensor, paddings: Ints, *, mode: Annotated[Mirror, INT8]) -> Value:
    y = x.value
    for axis, counts in enumerate(_pairs(paddings, x.rank)):
        y = layout.extended(b, y, axis, *counts, "reflect" if mode is Mirror.REFLECT else "symmetric")
    return y


@converts("DEPTH_TO_SPACE", options=94)
def depth_to_space(b: OperatorBuilder, x: Tensor, *, block_size: Int32) -> Value:
    return b.channels_last(layout.depth_to_space(b, b.channels_first(x.value), block_size))


@converts("SPACE_TO_DEPTH", options=19)
def space_to_depth(b: OperatorBuilder, x: Tensor, *, block_size: Int32) -> Value:
    return b.channels_last(layout.space_to_depth(b, b.channels_first(x.value), block_size))


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(b: OperatorBuilder, x: Tensor, block: Ints, paddings: Ints) -> Value:
    y = b.channels_first(pad(b, x, (0, 0, *paddings, 0, 0), None))
    batch, channels, *sizes = y.shape
    counts = [size // step for size, step in zip(sizes, block, strict=True)]
    parted = reshaped(b, y, (batch, channels, *(size for pair in zip(counts, block) for size in pair)))
    moved = b.transpose(parted, perm=(*range(3, parted.rank, 2), 0, 1, *range(2, parted.rank, 2)))
    return b.channels_last(reshaped(b, moved, (prod(block) * batch, channels, *counts)))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(b: OperatorBuilder, x: Tensor, block: Ints, crops: Ints) -> Value:
    y, count = b.channels_first(x.value), len(block)
    batch, channels, *sizes = y.shape
    parted = reshaped(b, y, (*block, batch // prod(block), channels, *sizes))
    moved = b.transpose(
        parted, perm=(count, count + 1, *(at for axis in range(count) for at in (count + 2 + axis, axis)))
    )
    whole = reshaped(
        b, moved, (*moved.shape[:2], *(size * step for size, step in zip(sizes, block, strict=True)))
    )
    kept = (range(first, size - last) for size, (first, last) in zip(whole.shape[2:], _pairs(crops, count)))
    return b.channels_last(cropped(b, whole, [*map(range, whole.shape[:2]), *kept]))


@converts("SHAPE", complexes="takes")
def shape(b: OperatorBuilder, x: Tensor) -> Value:
    return table(b, x.shape, b.out.dtype)


@converts("RANK")
def rank(b: OperatorBuilder, x: Tensor) -> Value:
    return table(b, x.rank, b.out.dtype)


@converts("BROADCAST_ARGS")
def broadcast_args(b: OperatorBuilder, first: Ints, second: Ints) -> Value:
    return table(b, broadcast_shapes(first, second), b.out.dtype)


@converts("FILL")
def fill(b: OperatorBuilder, shape: Ints, value: Tensor) -> Value:
    return broadcast(b, as_scalar(b, value.value), shape)


@converts("ZEROS_LIKE")
def zeros_like(b: OperatorBuilder, x: Tensor) -> Value:
    return broadcast(b, b.scalar(0, x.dtype), x.shape)


@converts("RANGE")
def range_(b: OperatorBuilder, start: Tensor, limit: Tensor, delta: Tensor) -> Value:
    """Its inputs must be known at import."""
    first, last, step = (b.known(as_scalar(b, x.value), "range")[()] for x in (start, limit, delta))
    count = max(ceil((last - first) / step), 0)
    b.reserve(count)
    # The kernel adds the step again and again, and so gathers rounding errors.
    return table(b, np.cumsum(np.where(np.arange(count), step, first), dtype=start.dtype.numpy), start.dtype)
