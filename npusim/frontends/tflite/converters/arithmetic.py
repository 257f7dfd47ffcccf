"""Elementwise ops of several inputs."""

from functools import partial, reduce

from npusim.frontends.flatbuffer import Bool
from npusim.frontends.tflite import fixed_point
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import apply_scale, halved
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import (
    activated,
    centred,
    coded,
    factors,
    power_of_two,
    ratio,
    requantised,
    scaled,
)
from npusim.frontends.tflite.schema import Fused
from npusim.frontends.tflite.tensors import BYTES, FLOATS, INDICES, INTEGERS, NUMBERS, Tensor
from npusim.ir import BOOL, I8, I16, Value, require
from npusim.ops.idioms import floor_remainder, reshaped
from npusim.quant.fixed_point import MAX_SHIFT


def _are_codes(x: Tensor, y: Tensor) -> bool:
    require(x.dtype is y.dtype, f"its inputs must have one type, not {x.dtype} and {y.dtype}")
    return x.holds_codes


def _finer(b: OperatorBuilder, x: Tensor, bits: int, real: float) -> Value:
    """Centred codes with more bits, times a scale."""
    return scaled(b, b.mul(centred(b, x), 1 << bits), real)


def _aligned(b: OperatorBuilder, x: Tensor, y: Tensor, bits: int) -> tuple[Value, Value, float]:
    """Both inputs in one unit, and that unit."""
    common = 2 * float(max(x.scale, y.scale))
    return (
        _finer(b, x, bits, float(x.scale) / common),
        _finer(b, y, bits, float(y.scale) / common),
        common / 2**bits,
    )


def _sum(
    kind: str,
    b: OperatorBuilder,
    x: Tensor,
    y: Tensor,
    *,
    fused_activation_function: Fused,
    pot_scale_int16: Bool = True,
) -> Value:
    if not _are_codes(x, y):
        return activated(b, b.op(kind, x.value, y.value), fused_activation_function)
    powers = [power for part in (x, y, b.out) if (power := power_of_two(float(part.scale))) is not None]
    if x.dtype is I16 and pot_scale_int16 and len(powers) == 3:
        require(
            max(powers[:2]) == powers[2],
            "with scales that are powers of two, the greater must be the output's",
        )
        terms = (halved(b, centred(b, part), powers[2] - power) for part, power in zip((x, y), powers))
        codes = coded(b, b.op(kind, *terms), b.out)
    else:
        left, right, unit = _aligned(b, x, y, 15 if x.dtype is I16 else 20)
        codes = requantised(b, b.op(kind, left, right), unit / float(b.out.scale), b.out)
    return activated(b, codes, fused_activation_function)


converts("ADD", takes=NUMBERS, options=11)(partial(_sum, "add"))
converts("SUB", takes=NUMBERS, options=28)(partial(_sum, "sub"))


@converts("ADD_N", takes=(*FLOATS, *INDICES))
def add_n(b: OperatorBuilder, first: Tensor, *rest: Tensor) -> Value:
    return reduce(b.add, (x.value for x in rest), first.value)


@converts("MUL", takes=NUMBERS, options=21)
def mul(b: OperatorBuilder, x: Tensor, y: Tensor, *, fused_activation_function: Fused) -> Value:
    if not _are_codes(x, y):
        return activated(b, b.mul(x.value, y.value), fused_activation_function)
    product = b.mul(centred(b, x), centred(b, y))
    if x.dtype is I16 and b.out.dtype in BYTES:  # two fractions of 15 bits, whatever the scales
        codes = coded(b, halved(b, fixed_point.product(b, centred(b, x), centred(b, y), 16), 8), b.out)
    else:
        codes = requantised(b, product, ratio(b.out, x, y), b.out)
    return activated(b, codes, fused_activation_function)


@converts("DIV", takes=NUMBERS, options=29)
def div(b: OperatorBuilder, x: Tensor, y: Tensor, *, fused_activation_function: Fused) -> Value:
    if not _are_codes(x, y):
        return activated(b, b.div(x.value, y.value), fused_activation_function)
    above, below = centred(b, x), centred(b, y)
    above = b.select(b.lt(below, 0), b.neg(above), above)
    zeros, inverse = fixed_point.reciprocal(b, b.abs(below))
    headroom = b.sub(b.clz(b.xor(above, b.shift_right(above, 31))), 1)
    quotient = fixed_point.product(b, b.shift_left(above, headroom), inverse)
    multiplier, shift = map(int, factors(float(x.scale) / (float(y.scale) * float(b.out.scale))))
    down = b.add(b.sub(headroom, zeros), shift + 31)
    steps = b.select(b.le(down, MAX_SHIFT), apply_scale(b, quotient, multiplier, down, "double"), 0)
    return activated(b, coded(b, steps, b.out), fused_activation_function)


@converts("SQUARED_DIFFERENCE", takes=(*FLOATS, I8, I16, *INDICES))
def squared_difference(b: OperatorBuilder, x: Tensor, y: Tensor) -> Value:
    """LiteRT lacks it for i16, which follows the kernel of TFLite Micro."""
    if not _are_codes(x, y):
        difference = b.sub(x.value, y.value)
        return b.mul(difference, difference)
    left, right, unit = _aligned(b, x, y, 0 if x.dtype is I16 else 7)
    difference = b.sub(left, right)
    return requantised(b, b.mul(difference, difference), unit**2 / float(b.out.scale), b.out)


@converts("PRELU", takes=(*FLOATS, *BYTES, I16))
def prelu(b: OperatorBuilder, x: Tensor, alpha: Tensor) -> Value:
    if x.dtype.is_float:
        return b.prelu(x.value, alpha.value)
    require(alpha.dtype in BYTES, f"its slopes must have 8 bits, not be {alpha.dtype}")
    steps = centred(b, x)
    below = scaled(b, b.mul(steps, centred(b, alpha)), ratio(b.out, x, alpha))
    return coded(b, b.select(b.lt(steps, 0), below, scaled(b, steps, ratio(b.out, x))), b.out)


def _plain(kind: str, b: OperatorBuilder, x: Tensor, y: Tensor) -> Value:
    return b.op(kind, x.value, y.value)


for op, kind, dtypes in (
    ("MAXIMUM", "max", NUMBERS),
    ("MINIMUM", "min", NUMBERS),
    ("POW", "pow", (*FLOATS, *INDICES)),
    ("LOGICAL_AND", "and", (BOOL,)),
    ("LOGICAL_OR", "or", (BOOL,)),
    ("BITWISE_XOR", "xor", INTEGERS),
):
    converts(op, takes=dtypes)(partial(_plain, kind))


@converts("RIGHT_SHIFT", takes=INTEGERS)
def right_shift(b: OperatorBuilder, x: Tensor, places: Tensor) -> Value:
    return b.shift_right(x.value, fixed_point.clipped(b, places.value, 0, x.dtype.bits - 1))


@converts("FLOOR_MOD", takes=NUMBERS)
def floor_mod(b: OperatorBuilder, x: Tensor, y: Tensor) -> Value:
    return floor_remainder(b, x.value, y.value)


@converts("FLOOR_DIV", takes=NUMBERS)
def floor_div(b: OperatorBuilder, x: Tensor, y: Tensor) -> Value:
    quotient = b.div(x.value, y.value)
    if x.dtype.is_float:
        return b.floor(quotient)
    truncated = b.op("not", b.eq(b.rem(x.value, y.value), floor_mod(b, x, y)))
    return b.sub(quotient, b.cast(truncated, to=x.dtype))


def _compare(kind: str, swaps: bool, negates: bool, b: OperatorBuilder, x: Tensor, y: Tensor) -> Value:
    operands = [x.value, y.value]
    if _are_codes(x, y) and x.dtype in BYTES:
        operands = [_finer(b, part, 8, float(part.scale)) for part in (x, y)]
    elif _are_codes(x, y):
        operands = list(_aligned(b, x, y, 14)[:2])
    result = b.op(kind, *(operands[::-1] if swaps else operands))
    return b.op("not", result) if negates else result


converts("EQUAL")(partial(_compare, "eq", False, False))
converts("NOT_EQUAL")(partial(_compare, "eq", False, True))
converts("LESS", takes=NUMBERS)(partial(_compare, "lt", False, False))
converts("LESS_EQUAL", takes=NUMBERS)(partial(_compare, "le", False, False))
converts("GREATER", takes=NUMBERS)(partial(_compare, "lt", True, False))
converts("GREATER_EQUAL", takes=NUMBERS)(partial(_compare, "le", True, False))


@converts("SELECT_V2")
def select_v2(b: OperatorBuilder, condition: Tensor, x: Tensor, y: Tensor) -> Value:
    return b.select(condition.value, x.value, y.value)


@converts("SELECT")
def select(b: OperatorBuilder, condition: Tensor, x: Tensor, y: Tensor) -> Value:
    leading = reshaped(b, condition.value, (*condition.shape, *[1] * (x.rank - condition.rank)))
    return b.select(leading, x.value, y.value)
