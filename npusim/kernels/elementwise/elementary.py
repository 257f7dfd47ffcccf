"""Our own elementary functions of f32 vectors, built from IEEE operations so that every host agrees.

`WORST_ULPS` bounds their errors, in units of the last place of the true result. `python -m benchmarks.accuracy`
measures exp 1.02, log 0.95, erf 2.33, tanh 1.95, sin and cos 0.51, and pow 0.50, over every input of a size
from 2**-12 to 128 and every 127th of the others. Infinities, NaN and signed zeros behave as in C.
"""

import math
from collections.abc import Sequence

from npusim.kernels.codegen.emitter import emitter_of
from npusim.kernels.codegen.vector import F32, F64, I32, I64, Kind, Val

WORST_ULPS = {"exp": 1.05, "log": 1.0, "erf": 2.4, "tanh": 2.4, "sin": 0.52, "cos": 0.52, "pow": 0.51}

_LN2_HIGH = 0.693145751953125  # Short enough that its product with any exponent is exact.
_LN2_LOW = 1.4286068203094173e-06
_PI_LOW = 1.2246467991473532e-16  # What `math.pi` falls short by.
_ONE_OVER_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5  # 224 bits after the point.

# (exp(x) - 1 - x) / x**2 near 0, a minimax fit.
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368738, 0.0013814567)
# -log(1 - erf(x)) / x - 1 on [0, 4], a minimax fit weighted by its effect on erf.
_ERF = (
    0.12837921,
    0.63661647,
    0.10281445,
    -0.019321825,
    2.0586493e-4,
    0.0012516425,
    -3.8096486e-4,
    4.070317e-5,
)


def exp(x: Val) -> Val:
    """Also takes f64, and is then good to 1e-12 within the range of f32."""
    shifted, rest = _split_exponent(
        _clamp(x, -104.0, 89.0), 2 * (127 if x.kind == F32 else 1023), (_LN2_HIGH, _LN2_LOW)
    )
    # Two factors, since neither 2**128 nor a subnormal can be made by shifting an exponent into place.
    half = shifted >> 1 << _mantissa_bits(x)
    other = (shifted << _mantissa_bits(x)) - half
    return _small_expm1(rest).fma(half.bitcast(x.kind), half.bitcast(x.kind)) * other.bitcast(x.kind)


def weight(x: Val) -> Val:
    """`exp(x)` for `x` up to 0, in fewer steps. It has the same bits, but is 0 below about -87.7."""
    scale, small = _decay(x.like(-88).max(x), ln2=(_LN2_HIGH, _LN2_LOW))
    return small.fma(scale, scale)


def exp_beside_one(x: Val) -> Val:
    """`exp(x)` for adding 1 to, in fewer steps. It has the same bits down to -80, where the sum is long since 1."""
    half, small = _decay(_clamp(x, -80.0, 89.0), ln2=(_LN2_HIGH, _LN2_LOW), halvings=1)
    return small.fma(half, half) * 2


def log(x: Val) -> Val:
    """Also takes f64 that came from f32, and is then good to 1e-15."""
    whole, shift = _integer(x), _mantissa_bits(x)
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**24, x).bitcast(whole)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(whole)) >> shift
    f = (bits - (exponent << shift)).bitcast(x.kind) - 1
    n = exponent.to(I32).to(x.kind) - tiny.select(x.like(24), 0)
    # log(1 + f) = 2 atanh(s), arranged so that the exact f leads.
    s = f / (f + 2)
    series = [2 / (2 * k + 3) for k in range(4 if x.kind == F32 else 9)]
    correction = s * (s * s).fma(_polynomial(s * s, series), -f)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, correction) + f)
    return (x > 0).select((x < math.inf).select(result, x), x.eq(0).select(x.like(-math.inf), math.nan))


def erf(x: Val) -> Val:
    size = x.like(4).min(abs(x))
    scale, small = _decay(-size.fma(_polynomial(size, _ERF), size))
    return small.fma(scale, scale - 1).intrinsic("copysign", x)


def tanh(x: Val) -> Val:
    """With `d = exp(-2x)`, this is `(1 - d) / (1 + d)`.

    From about 0.7 it is `1 - 2d / (1 + d)` instead, which near 1 is nearly always the closest float.
    """
    low = x.like(-10).max((x.bitcast(I32) | -(1 << 31)).bitcast(F32))
    scale, small = _decay(low + low)
    # Bits are compared and masked, which leaves the float units to the rest.
    near = (scale.bitcast(I32) < x.like(0.25).bitcast(I32)).select(x.like(1), 0)
    size = (small.fma(scale, scale + (near - 1)) / small.fma(scale, scale + 1)).fma(-1 - near, near)
    return (size.bitcast(I32) | x.bitcast(I32) & -(1 << 31)).bitcast(F32)


def sin(x: Val) -> Val:
    return x.eq(0).select(x, _sine(x, 0.0))


def cos(x: Val) -> Val:
    return _sine(x, 0.5)


def _cube(x: Val) -> Val:
    return (x.to(F64) * x.to(F64) * x.to(F64)).to(F32)


def power(x: Val, y: Val) -> Val:
    """Exponents of 2 and 3 give plain products, so that those may stand in for it."""
    size = abs(x).eq(1).select(1, exp(log(abs(x).to(F64)) * y.to(F64)).to(F32))
    whole = y.intrinsic("floor").eq(y)
    odd = whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = odd.select(size.intrinsic("copysign", x), size)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return y.eq(0).select(1, y.eq(2).select(x * x, y.eq(3).select(_cube(x), result)))


def lane_bits(mask: Val) -> Val:
    """An integer with a bit for each lane."""
    return mask.bitcast(Kind("lanes", mask.lanes, signed=False))


def _integer(x: Val) -> Kind:
    return I32 if x.kind == F32 else I64


def _mantissa_bits(x: Val) -> int:
    return 23 if x.kind == F32 else 52


def _clamp(x: Val, low: float, high: float) -> Val:
    """Keeps a NaN."""
    return x.like(high).min(x.like(low).max(x))


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Takes the terms in pairs, which halves the chain of operations that wait for one another."""
    highs, lows = coefficients[1::2], coefficients[::2]
    pairs = [x.fma(high, low) for high, low in zip(highs, lows)] + [x.like(low) for low in lows[len(highs) :]]
    result = pairs.pop()
    while pairs:
        result = result.fma(x * x, pairs.pop())
    return result


def _small_expm1(x: Val) -> Val:
    """`exp(x) - 1` for `x` within log(2) / 2 of 0."""
    series = _EXP if x.kind == F32 else [1 / math.factorial(k) for k in range(2, 11)]
    return (x * x).fma(_polynomial(x, series), x)


def _split_exponent(x: Val, bias: int, ln2: Sequence[float]) -> tuple[Val, Val]:
    """Writes `x` as `n log(2) + rest`. Gives bits that end in `n + bias`, and `rest`."""
    # Adding a number whose last place is 1 rounds to an integer.
    rounder = 1.5 * 2 ** _mantissa_bits(x) + bias
    shifted = x.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    for part in ln2:
        x = n.fma(-part, x)
    return shifted.bitcast(_integer(x)), x


def _decay(x: Val, ln2: Sequence[float] = (math.log(2),), halvings: int = 0) -> tuple[Val, Val]:
    """`exp(x)` as `scale * (1 + small)`, so that 1 can be taken from it exactly. For `x` from -88 to 0.

    With `ln2` in one part, the error grows only as `exp(x)` fades. `halvings` shrink the scale.
    """
    shifted, rest = _split_exponent(x, 127 - halvings, ln2)
    return (shifted << 23).bitcast(F32), _small_expm1(rest)


def _sine(single: Val, phase: float) -> Val:
    """`sin(x + phase * pi)`, worked in f64."""
    e, x = emitter_of(single), single.to(F64)
    turns = e.var(x.fma(1 / math.pi, phase).intrinsic("rint"))
    rest = e.var((turns - phase).fma(-_PI_LOW, (turns - phase).fma(-math.pi, x)))
    large = abs(single) > 2.0**24
    with e.when(lane_bits(large).ne(0)):
        # Each product with 28 bits of 1 / pi is exact, and only its remainder by 2 matters.
        whole, part = x.like(0), x.like(phase)
        for end in range(28, 225, 28):
            term = x * math.ldexp(_ONE_OVER_PI >> 224 - end & (1 << 28) - 1, -end)
            part = part + (term * 0.5).intrinsic("rint").fma(-2, term)
            whole, part = whole + part.intrinsic("rint"), part - part.intrinsic("rint")
        turns.set(large.select(whole, turns))
        rest.set(large.select(part * math.pi, rest))
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sign = (turns + 1.5 * 2**52).bitcast(I64) << 63
    return ((rest * _polynomial(rest * rest, series)).bitcast(I64) ^ sign).bitcast(F64).to(F32)
