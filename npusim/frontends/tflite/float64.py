"""The bits of `round(sums * real)` in float64, which is how the reference kernel of FULLY_CONNECTED rescales.

No NPU has float64. For nearly every 8-bit layer some multiplier of 31 bits gives the same code for every sum, and
that is checked here. Any other layer takes the exact product in pieces.
"""

import numpy as np

from npusim.frontends.tflite.scaling import coded, constants, factors, requantised_by, rounded
from npusim.frontends.tflite.tensors import Declared
from npusim.ir import I32, I64, Array, Builder, Value, require
from npusim.ops.layout import table

_PIECE = 18  # bits of the mantissa in each of three products
_MANTISSA = 53


def requantised_in_float64(b: Builder, sums: Value, real: Array, out: Declared) -> Value:
    if out.dtype.bits == 8 and sums.dtype is I32 and (found := _equivalent(real, out)):
        return requantised_by(b, sums, *constants(b, *found), out, "single")
    return coded(b, _exact(b, b.convert(sums, I64), real), out)


def _equivalent(real: Array, out: Declared) -> tuple[Array, Array] | None:
    """Multipliers and shifts that agree with float64 on both sides of every step between two codes."""
    nearest, shift = factors(real)
    low, high = (bound - out.zero for bound in out.dtype.range)
    chosen = nearest.copy()
    for block in np.array_split(np.arange(len(real)), -(-len(real) // 256)):
        scale, down = real[block, None], shift[block, None]
        steps = np.nan_to_num(np.round((np.arange(low, high) + 0.5) / scale))
        sums = np.clip(np.hstack([steps - 1, steps, steps + 1]), *I32.range).astype(np.int64)
        wanted, open_ = np.clip(rounded(sums * scale), low, high), np.arange(len(block))
        for nudge in (0, 1, -1):
            trial = chosen[block[open_]] = np.minimum(nearest[block[open_]] + nudge, I32.range[1])
            codes = np.clip(((sums[open_] * trial[:, None] >> down[open_] - 1) + 1) >> 1, low, high)
            open_ = open_[(codes != wanted[open_]).any(axis=1)]
        if len(open_):
            return None
    return chosen, shift


def _exact(b: Builder, sums: Value, real: Array) -> Value:
    fraction, exponent = np.frexp(real)
    mantissa = (fraction * 2**_MANTISSA).astype(np.int64)
    point = _MANTISSA - exponent - 2 * _PIECE  # of the product without its two lower pieces
    require(np.all(point >= 1), "its scales are too far apart")
    size = b.min(b.abs(sums), 1 << 44)
    low, middle, high = (
        b.mul(size, table(b, np.squeeze(mantissa >> at & (1 << _PIECE) - 1), I64))
        for at in range(0, _MANTISSA, _PIECE)
    )

    def upper(lowest: Value) -> Value:
        return b.add(b.shift_right(b.add(b.shift_right(lowest, _PIECE), middle), _PIECE), high)

    # Rounding to float64 lifts a product to a tie if it lies within half a last place below one.
    half_place = b.sub(64 + 2 * _PIECE - _MANTISSA - 1, b.clz(upper(low)))
    nudge = b.select(b.lt(half_place, 0), 0, b.shift_left(b.scalar(1, I64), b.max(half_place, 0)))
    halves = b.shift_right(upper(b.add(low, nudge)), table(b, np.squeeze(np.minimum(point - 1, 63)), I64))
    nearest = b.cast(b.min(b.shift_right(b.add(halves, 1), 1), I32.range[1]), to=I32)
    return b.select(b.lt(sums, 0), b.neg(nearest), nearest)
