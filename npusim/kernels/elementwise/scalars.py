"""What each elementwise op does to a vector, and how each dtype is loaded and stored."""

import math
import operator
from collections.abc import Callable

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.vector import F32, F64, I8, I32, I64, KINDS, MASK, U8, Kind, Val
from npusim.kernels.elementwise import elementary

FLOATS = ("f32", "f16", "bf16")
STORAGE: dict[str, Kind] = {
    **{name: KINDS[name] for name in (*FLOATS, "i8", "u8", "i16", "i32", "i64")},
    "i4": I8,
    "u4": U8,
    "bool": U8,
}
_BITS = {"i4": 4, "u4": 4}


def widen(stored: Val, dtype: str) -> Val:
    """An element as the f32, i32, i64 or mask that it is computed in."""
    if dtype in FLOATS:
        return stored.to(F32)
    if dtype == "bool":
        return stored.ne(0)
    if dtype in _BITS:
        return stored.to(I32) << 28 >> 28 if dtype == "i4" else stored.to(I32) & 15
    return stored if dtype == "i64" else stored.to(I32)


def narrow(value: Val, dtype: str) -> Val:
    """A computed value as `dtype` stores it. Floats round, or saturate as integers; integers wrap."""
    if dtype == "bool":
        return (value if value.kind == MASK else value.ne(0)).to(U8)
    kind = STORAGE[dtype]
    if value.kind == F32 and dtype not in FLOATS:
        value = _saturate(value, _BITS.get(dtype, kind.bits), kind.signed)
    return (value & 15 if dtype in _BITS else value).to(kind)


def _saturate(x: Val, bits: int, signed: bool) -> Val:
    low = -(1 << bits - 1) if signed else 0
    high = low + (1 << bits) - 1
    x = (x.eq(x).select(x, 0) if signed else x).max(low)  # NaN becomes 0 either way.
    if bits < 32:
        return x.min(high).to(I32)
    fits = x < high + 1  # `high` itself is no f32.
    return fits.select(fits.select(x, 0).to(I64 if bits == 64 else I32), high)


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


def _remainder(e: Emitter, x: Val, y: Val) -> Val:
    """Exact in f64 while the quotient is small. Otherwise the C library's `fmod` is called for each lane."""
    whole = (x.to(F64) / y.to(F64)).intrinsic("trunc")
    result = e.var((x.to(F64) - whole * y.to(F64)).to(F32).intrinsic("copysign", x))
    with e.when(elementary.lane_bits(~(abs(whole) < 2.0**24) | ~(abs(y) < math.inf)).ne(0)):
        result.set(x % y)
    return result.get()


def _power_of_integers(e: Emitter, x: Val, y: Val) -> Val:
    result, base, rest = e.var(x.like(1)), e.var(x), e.var((y < 0).select(y & 1, y))
    for _ in e.repeat(lambda: elementary.lane_bits(rest.ne(0)).ne(0)):
        result.set((rest & 1).ne(0).select(result * base, result))
        base.set(base * base)
        rest.set(rest >> 1)
    return ((y >= 0) | abs(x).eq(1)).select(result, 0)


Operation = Callable[..., Val]


def _pure(**functions: Operation) -> dict[str, Operation]:
    """Gives functions that need no loop or branch the emitter that the others take."""

    def ignoring_emitter(function: Operation) -> Operation:
        return lambda e, *operands: function(*operands)

    return {name: ignoring_emitter(function) for name, function in functions.items()}


_SHARED = _pure(
    add=operator.add,
    sub=operator.sub,
    mul=operator.mul,
    max=maximum,
    min=minimum,
    neg=operator.neg,
    abs=abs,
    eq=Val.eq,
    lt=operator.lt,
    le=operator.le,
)
ON_FLOATS: dict[str, Operation] = {
    **_SHARED,
    **_pure(
        div=operator.truediv,
        floor=lambda x: x.intrinsic("floor"),
        ceil=lambda x: x.intrinsic("ceil"),
        round=lambda x: x.intrinsic("rint"),
        sqrt=lambda x: x.intrinsic("sqrt"),
        exp=elementary.exp,
        log=elementary.log,
        erf=elementary.erf,
        tanh=elementary.tanh,
        pow=elementary.power,
        square=elementary.square,
        cube=elementary.cube,
    ),
    "rem": _remainder,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
ON_INTEGERS: dict[str, Operation] = {
    **_SHARED,
    **_pure(div=_divide_integers, rem=_remainder_of_integers),
    "pow": _power_of_integers,
}
_LOGIC: dict[str, Operation] = {
    "and": Val.__and__,
    "or": Val.__or__,
    "xor": Val.__xor__,
    "not": Val.__invert__,
}
ON_BOOLS = _pure(**_LOGIC)
OPERATIONS = {**dict.fromkeys(FLOATS, ON_FLOATS), "i32": ON_INTEGERS, "i64": ON_INTEGERS, "bool": ON_BOOLS}
