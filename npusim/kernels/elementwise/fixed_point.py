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


def scale_parts(multiplier: Val, shift: Val) -> tuple[Val, Val]:
    """As floats: the scale, and what double rounding adds to a positive number times that scale."""
    step = (127 - shift.max(0).min(MAX_SHIFT) << 23).bitcast(F32)
    scale = multiplier.to(F32) * step
    return scale, (shift > 31).select(step * 2**30, 0).intrinsic("copysign", scale)


def _apply_scale(x: Val, multiplier: Val, shift: Val, rounding: str) -> Val:
    if rounding == "float":
        return (x.to(F32) * scale_parts(multiplier, shift)[0]).intrinsic("rint")
    e, shift = emitter_of(x), shift.max(0).min(MAX_SHIFT)
    result = e.var(shift)
    for small in e.either(lane_bits(shift < 32).eq(0)) if x.kind == I32 else [False]:
        result.set((_scale_down if small else _scale)(x, multiplier, shift, rounding))
    return result.get()


def _scale(x: Val, multiplier: Val, shift: Val, rounding: str) -> Val:
    product, shift = x.to(I64) * multiplier.to(I64), shift.to(I64)
    total = product + (product.like(1) << shift >> 1)
    if rounding == "double":
        total += (shift > 31).select((product < 0).select(product.like(-(2**30)), 2**30), 0)
    return (total >> shift).max(-(2**31)).min(2**31 - 1).to(I32)


def _scale_down(x: Val, multiplier: Val, shift: Val, rounding: str) -> Val:
    """For scales below a half. The result lies in the upper half of the product, and cannot saturate."""
    nudge = (x.to(I64).like(1) << shift.to(I64) - 1) + (2**30 if rounding == "double" else 0)
    lower, upper = _multiply_add(x, multiplier, nudge)
    if rounding == "double":  # A negative product takes 2**31 less, which may borrow from the upper half.
        upper += ((x ^ multiplier) & ~lower) >> 31
    return upper >> shift - 32


def _multiply_add(x: Val, y: Val, addend: Val) -> tuple[Val, Val]:
    """The lower and upper halves of `x * y + addend` in 64 bits.

    The even and the odd lanes are widened where they lie, which is how a multiplier of 32 by 32 bits takes them.
    """
    lanes = range(x.lanes)
    even, odd = (
        (
            (x.bitcast(I64) << up >> 32) * (y.bitcast(I64) << up >> 32) + addend.shuffle(lanes[first::2])
        ).bitcast(I32)
        for first, up in enumerate((32, 0))
    )
    lower, upper = (even.shuffle(((n & -2) + half + n % 2 * x.lanes for n in lanes), odd) for half in (0, 1))
    return lower, upper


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
