"""Composites that average over a sliding window."""

from functools import reduce
from math import prod

import numpy as np

from npusim.ir import F32, I32, I64, Array, Axis, Builder, Shape, Value, require
from npusim.ops.declare import stepwise
from npusim.ops.idioms import reshaped, widened
from npusim.ops.layout import check_table, table


def tap_indices(positions: int, taps: int, stride: int, dilation: int, before: int) -> Array:
    """The input index of each tap of each window along one axis."""
    check_table(positions * taps)
    return np.arange(positions)[:, None] * stride + np.arange(taps) * dilation - before


@stepwise
def average_pool(
    b: Builder, x: Value, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, counted: Shape = ()
) -> Value:
    """The mean of each window, placed as for `conv`. `counted` is laid out like `pads`, and says how much of the
    padding counts as zeros; by default none does. Integers round to the nearest, with ties away from zero."""
    wide = b.convert(x, F32 if x.type.is_float else I32 if x.dtype.bits < 32 else I64)
    sums = b.pool(wide, kind="sum", window=window, strides=strides, pads=pads, dilations=dilations)
    counted, counts = counted or (0,) * len(pads), []
    require(len(counted) == len(pads), "counted needs an entry for each of pads")
    for axis, (size, *place) in enumerate(zip(x.shape[2:], sums.shape[2:], window, strides, dilations, pads)):
        seen = tap_indices(*place)
        count = ((-counted[axis] <= seen) & (seen < size + counted[len(window) + axis])).sum(axis=1)
        counts.append(count[:1] if count.min() == count.max() else count)
    check_table(prod(map(len, counts)))
    terms = reduce(np.multiply.outer, counts)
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
