"""Composites over a sliding window."""

from functools import reduce
from math import prod

import numpy as np

from npusim.ir import F32, I32, I64, Array, Axis, Builder, Shape, Value, require
from npusim.ops.declare import composite, stepwise
from npusim.ops.idioms import reshaped, sliced, widened
from npusim.ops.layout import check_table, table


def tap_indices(positions: int, taps: int, stride: int, dilation: int, before: int) -> Array:
    """The input index of each tap of each window along one axis."""
    check_table(positions * taps)
    return np.arange(positions)[:, None] * stride + np.arange(taps) * dilation - before


def window_counts(
    sizes: Shape,
    positions: Shape,
    window: Shape,
    strides: Shape,
    dilations: Shape,
    pads: Shape,
    counted: Shape = (),
) -> Array:
    """The entries that each window holds, with size 1 along an axis where all hold as many."""
    counted, counts = counted or (0,) * len(pads), []
    require(len(counted) == len(pads), "counted needs an entry for each of pads")
    for axis, (size, *place) in enumerate(zip(sizes, positions, window, strides, dilations, pads)):
        seen = tap_indices(*place)
        count = ((-counted[axis] <= seen) & (seen < size + counted[len(window) + axis])).sum(axis=1)
        counts.append(count[:1] if count.min() == count.max() else count)
    check_table(prod(map(len, counts)))
    return np.asarray(reduce(np.multiply.outer, counts))


@stepwise
def average_pool(
    b: Builder, x: Value, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, counted: Shape = ()
) -> Value:
    """The mean of each window, placed as for `conv`. `counted` is laid out like `pads`, and says how much of the
    padding counts as zeros; by default none does. Integers round to the nearest, with ties away from zero."""
    wide = b.convert(x, F32 if x.type.is_float else I32 if x.dtype.bits < 32 else I64)
    sums = b.pool(wide, kind="sum", window=window, strides=strides, pads=pads, dilations=dilations)
    terms = window_counts(x.shape[2:], sums.shape[2:], window, strides, dilations, pads, counted)
    if not x.type.is_float:
        half = table(b, terms // 2, sums.dtype)
        sums = b.select(b.lt(sums, 0), b.sub(sums, half), b.add(sums, half))
    return b.convert(b.div(sums, table(b, terms, sums.dtype)), x.dtype)


@stepwise
def local_response_norm(
    b: Builder, x: Value, *, size: int, scale: float, bias: float, power: float, axis: Axis = 1
) -> Value:
    """`x / (bias + scale * s) ** power`, where `s` sums the squares of `size` neighbours along `axis`."""
    wide = widened(b, x)
    if not x.type.size:
        return x
    # With the channels as a spatial axis, the sum over neighbours is a pool.
    planes = (prod(x.shape[:axis]), 1, x.shape[axis], prod(x.shape[axis + 1 :]))
    squares, pads = reshaped(b, b.mul(wide, wide), planes), ((size - 1) // 2, 0, size // 2, 0)
    sums = b.pool(squares, kind="sum", window=(size, 1), strides=(1, 1), dilations=(1, 1), pads=pads)
    spread = b.add(b.mul(reshaped(b, sums, x.shape), scale), bias)
    return b.convert(b.div(wide, b.pow(spread, power)), x.dtype)


@composite
def lp_pool(
    b: Builder, x: Value, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, p: int = 2
) -> Value:
    """The `p`-norm of each window, placed as for `conv`."""
    require(p > 0, "p must be positive")
    size = b.abs(widened(b, x))
    powers = b.mul(size, size) if p == 2 else b.pow(size, p)
    sums = b.pool(powers, kind="sum", window=window, strides=strides, pads=pads, dilations=dilations)
    return b.convert(b.sqrt(sums) if p == 2 else b.pow(sums, 1 / p), x.dtype)


@composite
def col2im(
    b: Builder, x: Value, *, image: Shape, window: Shape, strides: Shape, pads: Shape, dilations: Shape
) -> Value:
    """Adds windows, `[batch, channels * taps, positions]`, into the `image` in which `conv` would place them."""
    area, taps, targets, inside = prod(image), prod(window), np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    axes = zip(image, window, strides, dilations, pads, pads[len(image) :])
    require(len(window) == len(strides) == len(dilations) == len(pads) / 2 == len(image), "the ranks differ")
    for size, width, stride, dilation, before, after in axes:
        count = (size + before + after - (width - 1) * dilation - 1) // stride + 1
        check_table(targets.size * count * width)
        seen = tap_indices(count, width, stride, dilation, before).T[:, None, :]
        targets = (targets[:, None, :, None] * size + seen).reshape(len(targets) * width, -1)
        inside = (inside[:, None, :, None] & (seen >= 0) & (seen < size)).reshape(targets.shape)
    fits = x.rank == 3 and x.shape[1] % taps == 0 and x.shape[2] == targets.shape[1]
    require(fits, f"expected {targets.shape[1]} windows of {taps} taps for each channel")
    planes = x.shape[0] * x.shape[1] // taps
    rows = b.transpose(reshaped(b, x, (planes, targets.size)), perm=(1, 0))
    zeros = b.broadcast(b.scalar(0, x.dtype), shape=(area + 1, planes))  # the last row takes the padding
    sums = b.scatter(zeros, table(b, np.where(inside, targets, area).ravel(), I64), rows, mode="add")
    images = b.transpose(sliced(b, sums, 0, 0, area), perm=(1, 0))
    return reshaped(b, images, (x.shape[0], x.shape[1] // taps, *image))
