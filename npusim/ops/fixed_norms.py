"""Softmax and norms in 32-bit fixed point, for chips that compute on codes alone."""

from math import log, prod

import numpy as np

from npusim.ir import I8, I16, I32, Axes, Axis, Builder, Value, require
from npusim.ops.declare import composite
from npusim.ops.fixed_point import KNOTS, Rounding, guard_bits
from npusim.ops.idioms import reduced
from npusim.ops.rules import require_fixed
from npusim.quant.fixed_point import TABLE_FRACTION, multiplier_and_shift

MAX_ROW = 1 << 15  # so that a sum of 16-bit codes fits i32

# Each table spans the i16 codes. That of exp ends at 0, and starts where an entry rounds to 0.
EXP_STEP = log(1 << 16) / 0xFFFF
_EXP = np.minimum(np.rint(0x7FFF * np.exp((KNOTS - 0x7FFF) * EXP_STEP)), 0x7FFF).astype(int)
_RSQRT = np.minimum(np.rint((1 << 22) / np.sqrt(np.maximum(KNOTS + 0x8000, 1))), 0x7FFF).astype(int)

NORM_BITS = 22
"""A norm holds centred codes in this many bits, and its unit vector with as many after the point."""


def _row(x: Value, axes: Axes) -> int:
    require(x.rank and x.dtype.is_integer and 8 <= x.dtype.bits <= 16, "expected 8-bit or 16-bit codes")
    count = int(prod(x.shape[axis] for axis in axes))
    require(count <= MAX_ROW, f"a row may have {MAX_ROW} elements, not {count}")
    return count


@composite
def softmax_integer(
    b: Builder,
    x: Value,
    x_multiplier: Value,
    x_shift: Value,
    multiplier: Value,
    shift: Value,
    zero: Value,
    *,
    axis: Axis = -1,
    rounding: Rounding = "single",
) -> Value:
    """`softmax` from codes to codes, through a 16-bit table of `exp`. The first multiplier and shift are the
    scale of `x` over `log(65536) / 65535`, and the second are 1 over the scale of the result."""
    spare = 30 - 15 - TABLE_FRACTION - _row(x, (axis,)).bit_length()
    below = b.sub(b.cast(x, to=I32), b.cast(reduced(b, x, "max", [axis]), to=I32))
    weights = b.table(b.requantize(below, x_multiplier, x_shift, b.scalar(0x7FFF, I16)), entries=_EXP, to=I32)
    if spare < 0:
        weights = b.shift_right(weights, -spare)
    total = reduced(b, weights, "sum", [axis])
    # The reciprocal of the total's leading 16 bits joins the multiplier, and its exponent joins the shift.
    zeros = b.clz(total)
    leading = b.shift_right(b.shift_left(total, b.sub(zeros, 1)), 15)
    each = b.apply_scale(b.div(2**31 - 1, leading), multiplier, b.scalar(17, I8))
    places = b.add(b.cast(b.sub(30, zeros), to=I8), shift)
    return b.requantize(weights, each, places, zero, rounding=rounding)


@composite
def norm_integer(
    b: Builder,
    x: Value,
    epsilon: Value,
    multiplier: Value,
    shift: Value,
    bias: Value,
    zero: Value,
    centre: Value | None = None,
    *,
    axes: Axes = (-1,),
    rounding: Rounding = "single",
) -> Value:
    """`layer_norm` from codes to codes, or `rms_norm` if `centre` gives the zero point of `x`. Centred codes
    are widened to 22 bits, and `epsilon` is one more of them in each row's sum of squares. A row over its
    length, with 22 bits after the point, is scaled and takes the `bias`. Both are in codes of the result, with
    20 bits in all."""
    count, finer = _row(x, axes), NORM_BITS - x.dtype.bits
    require_fixed([x.shape[axis] for axis in axes], "a row")
    wide = b.cast(x, to=I32)
    if centre is None:
        mean = map(b.constant, multiplier_and_shift(2**finer / max(count, 1)))
        middle = b.apply_scale(reduced(b, wide, "sum", axes), *mean)
    else:
        middle = b.shift_left(b.cast(centre, to=I32), finer)
    centred = b.sub(b.shift_left(wide, finer), middle)

    # Each row drops an even number of bits from its squares: as few as keep their sum below 2**30.
    width = b.sub(32, b.clz(b.max(reduced(b, b.abs(centred), "max", axes), epsilon)))
    half = b.max(b.sub(width, (29 - count.bit_length()) // 2), 0)
    dropped = b.cast(b.add(half, half), to=I8)
    squares = reduced(b, b.apply_scale(centred, centred, dropped), "sum", axes)
    total = b.max(b.add(squares, b.apply_scale(epsilon, epsilon, dropped)), 1)

    # An even shift brings the total into the table's last three quarters.
    raised = b.shift_right(b.sub(b.clz(total), 2), 1)
    leading = b.shift_right(b.shift_left(total, b.add(raised, raised)), 14)
    reciprocal = b.table(b.cast(b.sub(leading, 0x8000), to=I16), entries=_RSQRT, to=I32)
    unit = b.apply_scale(centred, reciprocal, b.cast(b.add(b.sub(half, raised), 14), to=I8))

    fine = b.add(b.apply_scale(unit, multiplier, shift, rounding=rounding), bias)
    coarser = map(b.constant, multiplier_and_shift(0.5 ** guard_bits(zero.dtype)))
    result = b.requantize(fine, *coarser, zero, rounding=rounding)
    require(result.shape == x.shape, "the multiplier and the bias must broadcast to the shape of x")
    return result
