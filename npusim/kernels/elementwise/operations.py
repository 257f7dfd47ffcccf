"""The kernel expression of each elementwise primitive."""

import math
import operator

from npusim.kernels.codegen.emitter import emitter_of
from npusim.kernels.codegen.vector import F32, F64, I32, Val
from npusim.kernels.elementwise import elementary
from npusim.kernels.elementwise.terms import FLOATS, STORAGE, define

_INTEGERS = ("i32", "i64")
_NUMBERS = (*FLOATS, *_INTEGERS, "i8", "u8")
_BITS = ("bool", *_INTEGERS)


def maximum(x: Val, y: Val) -> Val:
    """NaN if either is."""
    return x.ne(x).select(x, x.max(y)) if x.kind.is_float else x.max(y)


def minimum(x: Val, y: Val) -> Val:
    return x.ne(x).select(x, x.min(y)) if x.kind.is_float else x.min(y)


def _safe_divisor(y: Val) -> Val:
    """The processor traps on a divisor of 0, and on the least integer over -1."""
    return (y.eq(0) | y.eq(-1)).select(1, y)


def _quotient(x: Val, divisor: Val) -> Val:
    """Vectors have no integer division, but f64 gives the right quotient of 32 bits."""
    return (x.to(F64) / divisor.to(F64)).to(I32) if x.kind == I32 else x / divisor


def _divide_integers(x: Val, y: Val) -> Val:
    return y.eq(0).select(0, y.eq(-1).select(-x, _quotient(x, _safe_divisor(y))))


def _remainder_of_integers(x: Val, y: Val) -> Val:
    return x - _quotient(x, _safe_divisor(y)) * _safe_divisor(y)


def _remainder(x: Val, y: Val) -> Val:
    """Exact in f64 while the quotient is small. Otherwise the C library's `fmod` is called for each lane."""
    whole = (x.to(F64) / y.to(F64)).intrinsic("trunc")
    e = emitter_of(x)
    result = e.var((x.to(F64) - whole * y.to(F64)).to(F32).intrinsic("copysign", x))
    with e.when(elementary.lane_bits(~(abs(whole) < 2.0**24) | ~(abs(y) < math.inf)).ne(0)):
        result.set(x % y)
    return result.get()


def _power_of_integers(x: Val, y: Val) -> Val:
    e = emitter_of(x)
    result, base, rest = e.var(x.like(1)), e.var(x), e.var((y < 0).select(y & 1, y))
    for _ in e.repeat(lambda: elementary.lane_bits(rest.ne(0)).ne(0)):
        result.set((rest & 1).ne(0).select(result * base, result))
        base.set(base * base)
        rest.set(rest >> 1)
    return ((y >= 0) | abs(x).eq(1)).select(result, 0)


define("add", operator.add, _NUMBERS)
define("sub", operator.sub, _NUMBERS)
define("mul", operator.mul, _NUMBERS)
define("max", maximum, _NUMBERS)
define("min", minimum, _NUMBERS)
define("neg", operator.neg, _NUMBERS)
define("abs", abs, _NUMBERS)
define("eq", Val.eq, _NUMBERS, "bool")
define("lt", operator.lt, _NUMBERS, "bool")
define("le", operator.le, _NUMBERS, "bool")
define("div", operator.truediv, FLOATS)
define("div", _divide_integers, _INTEGERS)
define("sqrt", lambda x: x.intrinsic("sqrt"), FLOATS)
define("exp", elementary.exp, FLOATS)
define("erf", elementary.erf, FLOATS)
define("tanh", elementary.tanh, FLOATS)
define("log", elementary.log, ["f32"])
define("floor", lambda x: x.intrinsic("floor"), ["f32"])
define("ceil", lambda x: x.intrinsic("ceil"), ["f32"])
define("round", lambda x: x.intrinsic("rint"), ["f32"])
# These are too long, or too wide, to gain from unrolling.
define("rem", _remainder, ["f32"], unroll=1)
define("rem", _remainder_of_integers, _INTEGERS, unroll=1)
define("pow", elementary.power, ["f32"], unroll=1)
define("pow", _power_of_integers, _INTEGERS, unroll=1)
define("sin", elementary.sin, ["f32"], unroll=1)
define("cos", elementary.cos, ["f32"], unroll=1)

define("and", operator.and_, _BITS)
define("or", operator.or_, _BITS)
define("xor", operator.xor, _BITS)
define("not", operator.invert, _BITS)
define("select", Val.select, [("bool", dtype, dtype) for dtype in STORAGE])

# Other casts go by way of f32 or i32.
_DIRECT_CASTS = {("i64", "bool"), ("i8", "u8"), ("i8", "i16"), ("u8", "i16")}
for _to in STORAGE:
    _sources = [x for x in STORAGE if x != _to and ({x, _to} & {"f32", "i32"} or (x, _to) in _DIRECT_CASTS)]
    define("cast", lambda x: x, _sources, _to, to=_to)
