"""Elementary functions that are no primitives. Each computes in f32, without cancellation, and rounds once."""

from collections.abc import Callable
from functools import wraps
from math import log, pi
from math import tan as tangent

from npusim.ir import Builder, Value
from npusim.ops import idioms
from npusim.ops.declare import composite

# Interpolates `(atan(u) - u) / u**3` at Chebyshev nodes, as a polynomial in `u**2` for `|u| <= tan(pi / 8)`.
_ATAN = (0.0852049204, -0.140241428, 0.199912377, -0.333332866)
_LARGE = 2.0**13  # from here on, 1 is lost beside the square


def _in_f32(formula: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    @wraps(formula)
    def decompose(b: Builder, x: Value) -> Value:
        return b.convert(formula(b, idioms.widened(b, x)), x.dtype)

    return composite(decompose)


@_in_f32
def log1p(b: Builder, x: Value) -> Value:
    """`log(1 + x)`."""
    corrected = idioms.log1p(b, x)
    finite = b.select(b.eq(corrected, corrected), corrected, b.log(b.add(x, 1)))
    return b.select(b.eq(x, 0), x, finite)


@_in_f32
def expm1(b: Builder, x: Value) -> Value:
    """`exp(x) - 1`."""
    near = b.select(b.lt(b.abs(x), 2.0**-25), x, idioms.expm1(b, x))
    return b.select(b.lt(x, 0.5), near, b.sub(b.exp(x), 1))


@_in_f32
def tan(b: Builder, x: Value) -> Value:
    """The tangent."""
    return b.div(b.sin(x), b.cos(x))


def _angle(b: Builder, y: Value, x: Value) -> Value:
    """The angle of a point in the first quadrant."""
    slope = b.div(b.min(x, y), b.max(x, y))
    steep = b.lt(tangent(pi / 8), slope)
    u = b.select(steep, b.div(b.sub(slope, 1), b.add(slope, 1)), slope)
    square, series = b.mul(u, u), b.scalar(_ATAN[0], x.dtype)
    for coefficient in _ATAN[1:]:
        series = b.add(b.mul(series, square), coefficient)
    rest = b.add(b.mul(b.mul(series, square), u), u)
    angle = b.select(steep, b.add(rest, pi / 4), rest)
    return b.select(b.lt(x, y), b.sub(pi / 2, angle), angle)


def _other_leg(b: Builder, x: Value) -> Value:
    return b.sqrt(b.mul(b.sub(1, x), b.add(x, 1)))


@_in_f32
def atan(b: Builder, x: Value) -> Value:
    """The inverse tangent."""
    return b.mul(b.sign(x), _angle(b, b.abs(x), b.scalar(1, x.dtype)))


@_in_f32
def asin(b: Builder, x: Value) -> Value:
    """The inverse sine."""
    return b.mul(b.sign(x), _angle(b, b.abs(x), _other_leg(b, x)))


@_in_f32
def acos(b: Builder, x: Value) -> Value:
    """The inverse cosine."""
    angle = _angle(b, _other_leg(b, x), b.abs(x))
    return b.select(b.lt(x, 0), b.sub(pi, angle), angle)


@_in_f32
def cosh(b: Builder, x: Value) -> Value:
    """The hyperbolic cosine."""
    root = b.exp(b.mul(b.abs(x), 0.5))  # `exp(x)` overflows before its half does
    half = b.mul(b.mul(root, 0.5), root)
    return b.add(half, b.div(0.25, half))


@_in_f32
def sinh(b: Builder, x: Value) -> Value:
    """The hyperbolic sine."""
    return b.mul(b.tanh(x), b.cosh(x))


def _log_of_sum(b: Builder, x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where that sum comes to `2 * x` for a large `x`."""
    return b.select(b.lt(_LARGE, x), b.add(b.log(x), log(2)), idioms.log1p(b, excess))


@_in_f32
def asinh(b: Builder, x: Value) -> Value:
    """The inverse hyperbolic sine."""
    size, square = b.abs(x), b.mul(x, x)
    excess = b.add(size, b.div(square, b.add(b.sqrt(b.add(square, 1)), 1)))
    return b.mul(b.sign(x), _log_of_sum(b, size, excess))


@_in_f32
def acosh(b: Builder, x: Value) -> Value:
    """The inverse hyperbolic cosine."""
    over = b.sub(x, 1)
    return _log_of_sum(b, x, b.add(over, b.mul(b.sqrt(over), b.sqrt(b.add(x, 1)))))


@_in_f32
def atanh(b: Builder, x: Value) -> Value:
    """The inverse hyperbolic tangent."""
    size = b.abs(x)
    return b.mul(b.mul(b.sign(x), 0.5), b.log1p(b.div(b.add(size, size), b.sub(1, size))))


@_in_f32
def softsign(b: Builder, x: Value) -> Value:
    """`x / (1 + |x|)`."""
    return b.div(x, b.add(b.abs(x), 1))
