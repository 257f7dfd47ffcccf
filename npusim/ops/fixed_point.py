"""What integer hardware does in place of float arithmetic: shifts, multipliers and lookup tables."""

from typing import Any, Literal

import numpy as np

from npusim.ir import I8, I16, I32, Array, Builder, DType, Op, Shape, TensorType, Value, require
from npusim.ops.bounds import Bound
from npusim.ops.bounds import pointwise as bounds
from npusim.ops.declare import EXACT, SIMPLE, composite
from npusim.ops.elementwise import elementwise, integer_type
from npusim.ops.rules import broadcast_shapes
from npusim.quant.fixed_point import MAX_SHIFT, TABLE_FRACTION

Rounding = Literal["single", "double", "float"]

KNOTS = np.arange(-0x8000, 0x8001, 1 << TABLE_FRACTION)
"""The 16-bit codes at which a table has its entries."""


def guard_bits(codes: DType) -> int:
    """How many bits finer than its result's codes a sum of rescaled terms is kept."""
    return 20 - codes.bits


def _shift_type(x: TensorType, places: TensorType) -> TensorType:
    require(x.dtype is places.dtype, "expected operands of one dtype; add a cast")
    return integer_type(x).with_shape(broadcast_shapes(x.shape, places.shape))


def _places(op: Op, places: Array) -> Array:
    bits = op.result.dtype.bits
    return np.where((places < 0) | (places > bits), bits, places)


@elementwise("shift_left", _shift_type, EXACT, bounds.scrambled, SIMPLE)
def _shift_left(op: Op, x: Array, places: Array) -> Any:
    """`x * 2**places`, wrapped. A count that is negative, or past the width, shifts every bit out."""
    return x << _places(op, places)


def _shift_right_bound(op: Op, x: Bound, places: Bound) -> Bound:
    return bounds.monotonic(op, x, places).unless(places.uncertain, op.result.dtype)


@elementwise("shift_right", _shift_type, EXACT, _shift_right_bound, SIMPLE)
def _shift_right(op: Op, x: Array, places: Array) -> Any:
    """`x / 2**places`, rounded down. A count that is negative, or past the width, shifts every bit out."""
    return x >> _places(op, places)


@elementwise("clz", integer_type, EXACT, bounds.scrambled, SIMPLE)
def _clz(op: Op, x: Array) -> Any:
    """The number of zero bits above the highest one bit. A negative number has none."""
    smeared = np.abs(x)
    for places in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> places
    return np.where(x < 0, 0, op.result.dtype.bits - np.bitwise_count(smeared).astype(np.int64))


def _scale_type(
    x: TensorType, multiplier: TensorType, shift: TensorType, *, rounding: Rounding = "single"
) -> TensorType:
    require(multiplier.dtype is I32 and shift.dtype is I8, "expected an i32 multiplier and an i8 shift")
    return TensorType(broadcast_shapes(integer_type(x).shape, multiplier.shape, shift.shape), I32)


def _scale_bound(op: Op, x: Bound, multiplier: Bound, shift: Bound) -> Bound:
    sizes = [np.maximum(np.abs(y.low * 1.0), np.abs(y.high * 1.0)) for y in (x, multiplier)]
    wraps = (sizes[0] * sizes[1] > 2.0**62) & (x.uncertain | multiplier.uncertain)
    return bounds.monotonic(op, x, multiplier, shift).unless(wraps | shift.uncertain, I32)


@elementwise("apply_scale", _scale_type, EXACT, _scale_bound, SIMPLE)
def _apply_scale(op: Op, x: Array, multiplier: Array, shift: Array) -> Any:
    """`x * multiplier / 2**shift`, saturated to i32, for any integer `x` and a shift that is kept within 0 to 62.
    The product wraps in 64 bits, so a wide accumulator takes a 16-bit multiplier. `single` rounds half up.
    `double` does so to a shift of 31, and then rounds the rest half away from zero, as gemmlowp and TOSA do.
    `float` multiplies in f32 and rounds ties to even, as XNNPACK and ONNX Runtime do."""
    shift, rounding = np.clip(shift, 0, MAX_SHIFT), op.attrs["rounding"]
    if rounding == "float":
        scaled = np.rint(x.astype(np.float32) * np.ldexp(multiplier.astype(np.float32), -shift))
        return np.clip(scaled.astype(np.float64), *I32.range)
    product = x * multiplier
    nudge = np.where(shift > 31, np.where(product < 0, -(2**30), 2**30), 0) if rounding == "double" else 0
    return np.clip((product + (1 << shift >> 1) + nudge) >> shift, *I32.range)


@composite
def requantize(
    b: Builder, x: Value, multiplier: Value, shift: Value, zero: Value, *, rounding: Rounding = "single"
) -> Value:
    """`apply_scale(x, multiplier, shift) + zero`, saturated to the integer dtype of `zero`."""
    require(zero.dtype.is_integer and zero.dtype.bits <= 16, "expected a zero point of at most 16 bits")
    (low, high), point = zero.dtype.range, b.cast(zero, to=I32)
    steps = b.apply_scale(x, multiplier, shift, rounding=rounding)
    inside = b.min(b.max(steps, b.sub(low, point)), b.sub(high, point))  # before the sum, which could wrap
    return b.cast(b.add(inside, point), to=zero.dtype)


def _table_type(x: TensorType, *, entries: Shape, to: DType, straight: bool = False) -> TensorType:
    require(x.dtype is I16 or (x.dtype.is_integer and x.dtype.bits == 8), "expected i8, u8 or i16 codes")
    count, held = (len(KNOTS), I16) if x.dtype is I16 else (256, to)
    require(len(entries) == count, f"expected {count} entries, not {len(entries)}")
    require(to is I32 or x.dtype is not I16, "an interpolated table gives i32")
    require(to.is_integer and 8 <= to.bits <= 32, "to must be an integer type of 8 to 32 bits")
    require(held.range[0] <= min(entries) and max(entries) <= held.range[1], f"the entries must fit {held}")
    return x.with_element(to)


def _table_bound(op: Op, x: Bound) -> Bound:
    """A table that rises or falls throughout has its extremes at the ends. Any other may peak in between."""
    bound, steps = bounds.monotonic(op, x), np.diff(op.attrs["entries"])
    if (steps >= 0).all() or (steps <= 0).all():
        return bound
    least, greatest = op.operands[0].dtype.range
    values = np.append(_table(op, np.arange(least, greatest + 1)), 0)
    spans = np.stack([x.low - least, x.high - least + 1], axis=-1).ravel()
    return Bound(*(end.reduceat(values, spans)[::2].reshape(x.low.shape) for end in (np.minimum, np.maximum)))


@elementwise("table", _table_type, EXACT, _table_bound, SIMPLE)
def _table(op: Op, x: Array) -> Any:
    """Looks codes up in `entries`, which start at the least code. 8-bit codes have 256 entries. i16 codes have
    513 of i16, one for every 128th code, and are interpolated into an i32 with 7 more bits.
    `straight` marks a function of straight pieces, such as a leaky ReLU, and changes only the cost."""
    entries, dtype = np.array(op.attrs["entries"]), op.operands[0].dtype
    if dtype is not I16:
        return entries[x - dtype.range[0]]
    index, fraction = np.divmod(x - dtype.range[0], 1 << TABLE_FRACTION)
    return (entries[index] << TABLE_FRACTION) + (entries[index + 1] - entries[index]) * fraction
