"""The discrete Fourier transform, as products with tables. A complex number is a last axis of two entries."""

from math import isqrt, pi, prod

import numpy as np

from npusim.ir import F32, Array, Axis, Builder, Value, require
from npusim.ops.declare import composite
from npusim.ops.idioms import reshaped, sliced, widened
from npusim.ops.layout import check_table, padded, table, transposed

_DIRECT = 512  # a longer transform is split into two rounds of shorter ones, if its length has a factor


def _turns(rows: int, columns: int, length: int, sign: int) -> Array:
    """For each pair of indices, the matrix that multiplies by their root of unity: `[rows, 2, columns, 2]`."""
    check_table(4 * rows * columns)
    steps = np.arange(rows)[:, None] * np.arange(columns) % length
    cos, sin = np.cos(2 * pi * steps / length), sign * np.sin(2 * pi * steps / length)
    turns = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)
    return np.where(np.abs(turns) < 1e-15, 0, turns)


def _transformed(b: Builder, x: Value, length: int, wanted: int, sign: int) -> Value:
    """The first `wanted` bins of `[signals, samples, parts]`, whose missing samples and parts are zeros."""
    signals, samples, parts = x.shape
    short = max(n for n in range(1, isqrt(length) + 1) if length % n == 0)
    if length <= _DIRECT or short == 1:
        matrix = _turns(samples, wanted, length, sign)[:, :parts].reshape(samples * parts, 2 * wanted)
        bins = b.matmul(reshaped(b, x, (signals, samples * parts)), table(b, matrix, F32))
        return reshaped(b, bins, (signals, wanted, 2))
    long = length // short

    def along_rows(x: Value, rows: int, columns: int) -> Value:
        """Transforms each column of a signal that is laid out in rows, and gives `[signals, columns, rows, 2]`."""
        swapped = b.transpose(b.reshape(x, shape=(signals, rows, columns, x.shape[-1])), perm=(0, 2, 1, 3))
        bins = _transformed(
            b, b.reshape(swapped, shape=(signals * columns, rows, x.shape[-1])), rows, rows, sign
        )
        return b.reshape(bins, shape=(signals, columns, rows, 2))

    first, turns = (
        along_rows(padded(b, x, 1, 0, length - samples), long, short),
        _turns(short, long, length, sign),
    )
    real, imaginary = (b.mul(sliced(b, first, -1, part, 1), table(b, turns[:, part], F32)) for part in (0, 1))
    bins = b.transpose(along_rows(b.add(real, imaginary), short, long), perm=(0, 2, 1, 3))
    return sliced(b, b.reshape(bins, shape=(signals, length, 2)), 1, 0, wanted)


@composite
def dft(
    b: Builder, x: Value, *, axis: Axis, length: int, inverse: bool = False, onesided: bool = False
) -> Value:
    """The Fourier transform along `axis`, which is cropped or padded to `length`. The last axis holds a real part
    and perhaps an imaginary one. If `onesided`, the spectrum is the first half of that of a real signal."""
    require(
        axis < x.rank - 1 and x.shape[-1] in (1, 2), "expected a last axis of 1 or 2 that is not transformed"
    )
    require(length > 0, "the length must be positive")
    check_table(length)
    half, order = length // 2 + 1, [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    samples = min(x.shape[axis], half if onesided and inverse else length)
    moved = sliced(b, transposed(b, widened(b, x), order), -2, 0, samples)
    y = reshaped(b, moved, (prod(moved.shape[:-2]), *moved.shape[-2:]))
    if onesided and inverse:  # a bin stands for its mirror image too, unless it is its own
        y = b.mul(y, table(b, np.where(2 * np.arange(samples) % length, 2, 1)[:, None], F32))
    y = _transformed(b, y, length, half if onesided and not inverse else length, 1 if inverse else -1)
    if inverse:
        y = b.div(sliced(b, y, -1, 0, 1) if onesided else y, length)
    y = reshaped(b, y, (*moved.shape[:-2], *y.shape[1:]))
    return b.convert(transposed(b, y, np.argsort(order).tolist()), x.dtype)
