"""Casts, rescales and lookup tables."""

from enum import IntEnum
from typing import Annotated

from npusim.frontends.flatbuffer import UINT32, Bool
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import centred, number, zero_point
from npusim.frontends.tosa.registry import CODES, DATA, INTEGERS, converts
from npusim.ir import BOOL, I8, I16, I32, I64, U8, U16, DType, Value, require
from npusim.ops.fixed_point import KNOTS
from npusim.ops.folding import vector_values
from npusim.ops.idioms import reshaped
from npusim.quant.fixed_point import MAX_SHIFT, TABLE_FRACTION

_UNSIGNED = {I8: U8, I16: U16}


class RoundingMode(IntEnum):
    UNKNOWN = 0
    SINGLE_ROUND = 1
    INEXACT_ROUND = 2
    DOUBLE_ROUND = 3


def _read_as(dtype: DType, unsigned: bool) -> DType:
    """A type that MLIR marks as unsigned is so without the attribute."""
    if not unsigned or dtype in _UNSIGNED.values():
        return dtype
    require(dtype in _UNSIGNED, f"{dtype} cannot be unsigned")
    return _UNSIGNED[dtype]


@converts("CAST", takes=(*DATA, U8, U16))
def cast(b: OperatorBuilder, x: Value, *, input_unsigned: Bool) -> Value:
    to = b.gives(*DATA, U8, U16)
    if input_unsigned and x.dtype is I32:
        x = b.op("and", b.convert(x, I64), 2**32 - 1)
    else:
        x = b.convert(x, _read_as(x.dtype, input_unsigned))
    if to is BOOL and x.dtype is not BOOL:
        return b.op("not", b.eq(x, 0))
    return b.convert(b.round(x) if x.type.is_float and to.is_integer else x, to)


def _offset(b: OperatorBuilder, zero: Value, codes: DType) -> Value | None:
    require(zero.dtype.is_integer and zero.dtype.bits == codes.bits, f"its zero point must be like {codes}")
    zero = b.convert(zero, codes)
    if codes is U16:
        require(number(b, zero, "zero point") in (None, 0, 2**15), "the zero point of u16 must be 0 or 32768")
    return zero_point(b, zero, codes, codes in (I8, U8, U16))


@converts("RESCALE", takes=(*INTEGERS, U8, U16))
def rescale(
    b: OperatorBuilder,
    x: Value,
    multiplier: Value,
    shift: Value,
    input_zp: Value,
    output_zp: Value,
    *,
    scale32: Bool,
    rounding_mode: Annotated[RoundingMode, UINT32],
    per_channel: Bool,
    input_unsigned: Bool,
    output_unsigned: Bool,
) -> Value:
    """`INEXACT_ROUND` rounds as `SINGLE_ROUND`, which TOSA allows."""
    doubles, to = rounding_mode is RoundingMode.DOUBLE_ROUND, b.gives(*CODES, I32, U8, U16)
    require(rounding_mode, "it has no rounding_mode")
    require(
        multiplier.dtype is (I32 if scale32 else I16), "its multiplier must be i32 with scale32, or else i16"
    )
    require(scale32 or not doubles, "DOUBLE_ROUND needs scale32")
    require(not scale32 or x.dtype is not I64, "48-bit inputs cannot have scale32")
    require(x.rank or not per_channel, "a scalar has no channels")
    count = x.shape[-1] if per_channel else 1
    require(multiplier.shape == shift.shape == (count,), f"it needs {count} multipliers and shifts")
    if (known := vector_values(multiplier)) is not None:
        require(known.min() >= 0, "its multipliers cannot be negative")
    if (places := vector_values(shift)) is not None:
        require(0 <= places.min() <= places.max() <= MAX_SHIFT, f"its shifts must be within 0 to {MAX_SHIFT}")
    source, codes = _read_as(x.dtype, input_unsigned), _read_as(to, output_unsigned)
    steps, zero = centred(b, b.convert(x, source), _offset(b, input_zp, source)), _offset(b, output_zp, codes)
    factors = [reshaped(b, y, (count,) if count > 1 else ()) for y in (b.convert(multiplier, I32), shift)]
    rounding = "double" if doubles else "single"
    if to is I32:
        return b.apply_scale(steps, *factors, rounding=rounding)
    return b.convert(b.requantize(steps, *factors, zero or b.scalar(0, codes), rounding=rounding), to)


@converts("TABLE", takes=CODES)
def table(b: OperatorBuilder, x: Value, entries: Value) -> Value:
    """A table that is not known at import is a gather."""
    count, to = (256, I8) if x.dtype is I8 else (len(KNOTS), I32)
    require(entries.type == x.type.with_shape((count,)), f"its table must hold {count} of {x.dtype}")
    if (known := vector_values(entries)) is not None:
        return b.op("table", x, entries=known.tolist(), to=to)
    place = b.sub(b.convert(x, I32), x.dtype.range[0])
    if x.dtype is I8:
        return b.gather(entries, place)
    wide, knot = b.convert(entries, I32), b.shift_right(place, TABLE_FRACTION)
    low, high = b.gather(wide, knot), b.gather(wide, b.add(knot, 1))
    fraction = b.op("and", place, (1 << TABLE_FRACTION) - 1)
    return b.add(b.shift_left(low, TABLE_FRACTION), b.mul(b.sub(high, low), fraction))
