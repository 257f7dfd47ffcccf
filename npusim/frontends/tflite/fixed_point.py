"""Fixed-point functions with the roundings of gemmlowp, on which the reference kernels are built.

Every value is held as i32, whether it has 16 or 32 `bits`. A number with n integer bits has `bits - 1 - n`
fraction bits.
"""

from math import exp, log, sqrt

from npusim.ir import I8, I32, Builder, Value
from npusim.ir.builder import Operand


def apply_scale(b: Builder, x: Value, multiplier: Operand, shift: Operand, rounding: str = "single") -> Value:
    multiplier = multiplier if isinstance(multiplier, Value) else b.scalar(multiplier, I32)
    shift = b.convert(shift, I8) if isinstance(shift, Value) else b.scalar(shift, I8)
    return b.apply_scale(x, multiplier, shift, rounding=rounding)


def clipped(b: Builder, x: Value, low: float, high: float) -> Value:
    """Without the bounds that the dtype keeps anyway."""
    x = b.max(x, low) if low > x.dtype.range[0] else x
    return b.min(x, high) if high < x.dtype.range[1] else x


def saturated(b: Builder, x: Value, bits: int) -> Value:
    return clipped(b, x, -(1 << bits - 1), (1 << bits - 1) - 1)


def halved(b: Builder, x: Value, times: int) -> Value:
    """`x / 2**times` as i32, with ties away from zero."""
    if not times:
        return b.convert(x, I32)
    return apply_scale(b, b.add(x, b.shift_right(x, x.dtype.bits - 1)), 1, times)


def doubled(b: Builder, x: Value, times: int, bits: int = 32) -> Value:
    """`x * 2**times`, saturated."""
    return saturated(b, apply_scale(b, x, 2 << times, 1), bits) if times else x


def product(b: Builder, x: Value, y: Operand, bits: int = 32) -> Value:
    """Its integer bits are those of both factors together."""
    return saturated(b, apply_scale(b, x, y, bits - 1), bits)


def number(value: float, integer_bits: int = 0, bits: int = 32) -> int:
    """A constant, rounded to 32 bits first. One that is too large is the greatest number."""
    wide, dropped = abs(round(value * 2 ** (31 - integer_bits))), 32 - bits
    magnitude = (wide + (1 << dropped >> 1)) >> dropped
    return min(magnitude, (1 << bits - 1) - 1) if value > 0 else -magnitude


def _exp_near_zero(b: Builder, a: Value, bits: int) -> Value:
    """For `-1/4 <= a < 0`, by a Taylor series around -1/8."""
    x = b.add(a, number(1 / 8, 0, bits))
    square = product(b, x, x, bits)
    higher = b.add(halved(b, product(b, square, square, bits), 2), product(b, square, x, bits))
    series = b.add(x, halved(b, b.add(product(b, higher, number(1 / 3, 0, bits), bits), square), 1))
    centre = number(exp(-1 / 8), 0, bits)
    return saturated(b, b.add(product(b, series, centre, bits), centre), bits)


def exp_of_negative(b: Builder, x: Value, integer_bits: int, bits: int = 32) -> Value:
    """For `x <= 0`. Each bit of the whole quarters in `x` is a factor of the result."""
    point = bits - 1 - integer_bits
    quarter = 1 << point - 2
    rest = b.sub(b.op("and", x, quarter - 1), quarter)
    y, quarters = _exp_near_zero(b, doubled(b, rest, integer_bits, bits), bits), b.sub(rest, x)
    for power in range(-2, min(integer_bits, 5)):
        unset = b.eq(b.op("and", quarters, 1 << point + power), 0)
        y = b.select(unset, y, product(b, y, number(exp(-(2.0**power)), 0, bits), bits))
    if integer_bits > 5:
        y = b.select(b.lt(x, number(-32, integer_bits, bits)), 0, y)
    return b.select(b.eq(x, 0), number(1, 0, bits), y)


def _two_over_one_plus(b: Builder, x: Value, bits: int) -> Value:
    """For `0 <= x <= 1`, by three steps of Newton's method. The result has two integer bits."""
    half = b.add(b.shift_right(x, 1), 1 << bits - 2)
    y = b.add(product(b, half, number(-32 / 17, 2, bits), bits), number(48 / 17, 2, bits))
    for _ in range(3):
        error = b.sub(number(1, 2, bits), product(b, half, y, bits))
        y = b.add(y, doubled(b, product(b, y, error, bits), 2, bits))
    return y


def _one_over_one_plus(b: Builder, x: Value, bits: int = 32) -> Value:
    return doubled(b, _two_over_one_plus(b, x, bits), 1, bits)


def reciprocal(b: Builder, x: Value) -> tuple[Value, Value]:
    """The leading zeros n of a positive `x`, and `2**(31 - n) / x`."""
    zeros = b.clz(x)
    return zeros, _one_over_one_plus(b, b.op("and", b.shift_left(x, zeros), I32.range[1]))


def inverse_root(b: Builder, x: Value) -> tuple[Value, Value]:
    """A multiplier and a shift that divide by the square root of the integer `x`, or by 1 if it is less."""
    large = b.cast(b.le(1 << 29, x), to=I32)
    reduced = b.shift_right(x, b.add(large, large))
    pairs = b.sub(b.shift_right(b.sub(b.clz(reduced), 1), 1), 1)
    half = halved(b, b.shift_right(b.shift_left(reduced, b.add(pairs, pairs)), 1), 1)
    y = b.scalar(number(1, 3), I32)
    for _ in range(5):
        cube = doubled(b, product(b, product(b, y, y), y), 6)
        y = doubled(b, b.sub(product(b, y, number(1.5, 3)), product(b, half, cube)), 3)
    down = b.sub(b.add(large, 11), pairs)
    y, small = b.shift_left(product(b, y, number(sqrt(0.5))), b.max(b.neg(down), 0)), b.le(x, 1)
    return b.select(small, number(1), y), b.select(small, 31, b.add(b.max(down, 0), 31))


def logistic(b: Builder, x: Value, integer_bits: int) -> Value:
    """In 16 bits."""
    upper = _one_over_one_plus(b, exp_of_negative(b, b.neg(b.abs(x)), integer_bits, 16), 16)
    y = b.select(b.lt(0, x), upper, b.sub(number(1, 0, 16), upper))
    return b.select(b.eq(x, 0), number(0.5, 0, 16), y)


def tanh(b: Builder, x: Value, integer_bits: int) -> Value:
    """In 16 bits."""
    twice = _two_over_one_plus(b, exp_of_negative(b, b.neg(b.abs(x)), integer_bits + 1, 16), 16)
    upper = doubled(b, b.sub(twice, number(1, 2, 16)), 2, 16)
    return b.select(b.eq(x, 0), 0, b.select(b.lt(x, 0), b.neg(upper), upper))


def logarithm(b: Builder, x: Value, integer_bits: int) -> Value:
    """For `x >= 1`, by a rational function around the nearest odd power of the fourth root of 2. The result has
    five integer bits."""
    root, unit, quarter = 2**0.25, 25, number(1 / 4, 6)
    zeros, lower_zeros = b.clz(x), b.sub(b.clz(product(b, x, number(sqrt(0.5)))), 1)
    first = doubled(b, product(b, b.shift_left(x, b.sub(zeros, 1)), number(sqrt(0.5))), 1)
    r = b.min(first, apply_scale(b, x, b.shift_left(b.scalar(2, I32), lower_zeros), 1))
    power = b.max(
        b.add(b.shift_left(b.sub(integer_bits, zeros), unit), quarter),
        b.sub(b.shift_left(b.sub(integer_bits, lower_zeros), unit), quarter),
    )
    centre = number(1 / root)
    p, q = b.add(b.shift_right(b.add(b.sub(r, centre), 1), 1), centre), b.mul(b.sub(r, centre), 2)
    square = product(b, q, q)
    above = b.add(product(b, q, r), product(b, product(b, q, square), number(11 / 240 * root)))
    inner = b.add(b.add(q, number(2 / root - root)), product(b, square, number(root / 20)))
    below = b.add(product(b, p, inner), product(b, q, number(root / 4)))
    fraction = product(b, halved(b, above, 6), _one_over_one_plus(b, below))
    return doubled(b, b.add(product(b, power, number(log(2))), fraction), 1)
