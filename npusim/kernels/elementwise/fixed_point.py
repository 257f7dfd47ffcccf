"""The kernel expressions of the fixed-point primitives: shifts, multipliers and lookup tables."""

from functools import partial

from llvmlite import ir

from npusim.kernels.codegen.emitter import emitter_of
from npusim.kernels.codegen.vector import F32, I32, I64, KINDS, Val
from npusim.kernels.elementwise.elementary import lane_bits
from npusim.kernels.elementwise.terms import STORAGE, define
from npusim.quant.fixed_point import MAX_SHIFT, TABLE_FRACTION

ROUNDINGS = ("single", "double", "float")


def _unsigned(x: Val) -> Val:
    return x.bitcast(KINDS[f"u{x.kind.bits}"])


def _shift_left(x: Val, places: Val) -> Val:
    return (_unsigned(places) < x.kind.bits).select(x << places, 0)


def _shift_right(x: Val, places: Val) -> Val:
    return x >> _unsigned(places).min(x.kind.bits - 1).bitcast(x.kind)


def _leading_zeros(x: Val, bits: int) -> Val:
    """Of a number of `bits` bits that was widened."""
    count = x.instruction(f"llvm.ctlz.{x.suffix}", x, Val(x.code, ir.IntType(1)(0), I32))
    return (count - (x.kind.bits - bits)).max(0)


def _nudged(product: Val, shift: Val, rounding: str) -> Val:
    """The product plus what makes a shift to the right round it."""
    half = product.like(1) << shift >> 1
    if rounding == "single":
        return product + half
    first = (shift > 31).select(shift.like(1 << 30), 0)
    return product + (product < 0).select(half - first, half + first)


def _apply_scale(x: Val, multiplier: Val, shift: Val, rounding: str) -> Val:
    e, shift = emitter_of(x), shift.max(0).min(MAX_SHIFT)
    if rounding == "float":
        return (x.to(F32) * (multiplier.to(F32) * (127 - shift << 23).bitcast(F32))).intrinsic("rint")
    result = e.var(shift)
    # Nearly every scale is below a half. The result then lies in the product's upper half, and cannot saturate.
    for exceptional in e.either(lane_bits(shift < 32).ne(0)) if x.kind == I32 else [True]:
        if exceptional:
            total = _nudged(x.to(I64) * multiplier.to(I64), shift.to(I64), rounding) >> shift.to(I64)
            result.set(total.max(-(2**31)).min(2**31 - 1).to(I32))
        else:
            halves = zip(*map(_even_and_odd, (x, multiplier, shift)))
            even, odd = (_nudged(a * b, places, rounding).bitcast(I32) for a, b, places in halves)
            uppers = even.shuffle(((lane | 1) + lane % 2 * x.lanes for lane in range(x.lanes)), odd)
            result.set(uppers >> shift - 32)
    return result.get()


def _even_and_odd(x: Val) -> tuple[Val, Val]:
    """Widened where they lie, which is how a multiplier of 32 by 32 bits takes them."""
    pairs = x.bitcast(I64)
    return pairs << 32 >> 32, pairs >> 32


def _look_up(x: Val, address: Val, least: int, to: str) -> Val:
    e = emitter_of(x)
    return e.isa.gather(e.pointer(address.lane(0), STORAGE[to]), x - least)


def _interpolate(x: Val, address: Val) -> Val:
    e, index = emitter_of(x), x + 0x8000 >> TABLE_FRACTION
    entries = e.pointer(address.lane(0), STORAGE["i16"])
    pairs = x
    for lane in range(x.lanes):
        pairs = pairs.with_lane(lane, (entries + index.lane(lane)).cast(I32)[0])
    below, above = pairs << 16 >> 16, pairs >> 16
    return (below << TABLE_FRACTION) + (above - below) * (x & (1 << TABLE_FRACTION) - 1)


define("shift_left", _shift_left, ("i32", "i64"))
define("shift_right", _shift_right, ("i32", "i64"))
for _dtype in ("i8", "u8", "i16", "u16", "i32", "i64"):
    define("clz", partial(_leading_zeros, bits=STORAGE[_dtype].bits), [(_dtype,)], unroll=1)
for _rounding in ROUNDINGS:
    _takes = [(dtype, "i32", "i8") for dtype in ("i32", "i64")]
    define("apply_scale", partial(_apply_scale, rounding=_rounding), _takes, "i32", 1, rounding=_rounding)
for _dtype, _least in (("i8", -128), ("u8", 0)):
    for _to in ("i8", "u8", "i16", "u16", "i32"):
        define("table", partial(_look_up, least=_least, to=_to), [(_dtype, "i64")], _to, to=_to)
define("table", _interpolate, [("i16", "i64")], "i32", 1, to="i32")
