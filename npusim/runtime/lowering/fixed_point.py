"""Rewrites that bring integer networks to the kernels: wide products to bytes, and epilogues to one chain."""

from functools import reduce
from math import prod

import numpy as np

from npusim.ir import I4, I8, I16, I32, I64, U8, Array, Builder, Op, Value
from npusim.ir.rewrite import Match, constant, either, op, scalar
from npusim.ops.rules import broadcast_shapes, split_start
from npusim.runtime.lowering.integers import PRODUCTS
from npusim.runtime.lowering.registry import host_op, host_rule

_MOST_CHANNELS = 1 << 16
_SHIFTS = range(32, 53)  # A result then lies in the upper half of a product, with room for a zero point.


@host_rule(op(PRODUCTS), lambda m: m.root.operands[1].type.element is I4)
def widen_nibbles(b: Builder, m: Match) -> Value:
    x, w, *rest = m.root.operands
    return b.op(m.root.kind, x, b.cast(w, to=I8), *rest, **m.root.attrs)


def _terms(product: Op) -> int:
    x, w, *_ = product.operands
    return int(x.shape[-1] if product.kind == "matmul" else prod(w.shape[1:]))


def _digits(b: Builder, x: Value, bits: int) -> dict[int, Value]:
    """Bytes that add up to `x` when each is shifted left by its key. Only the highest is signed."""
    *lows, top = range(0, x.dtype.bits, bits)
    wide = b.cast(x, to=I32)
    parts = {low: b.shift_right(wide, low) if low else wide for low in lows}
    digits = {
        low: b.cast(part if bits == 8 else b.op("and", part, 2**bits - 1), to=U8)
        for low, part in parts.items()
    }
    return digits | {top: b.cast(b.shift_right(wide, top), to=I8) if top else x}


@host_rule(op(PRODUCTS), lambda m: m.root.operands[0].type.element is I16)
def long_multiplication(b: Builder, m: Match) -> Value:
    """A product of 16-bit codes is a sum of products of their bytes, which take no longer than one of words.

    Digits are narrower where so many terms could overflow i32.
    """
    product, (x, w, *rest) = m.root, m.root.operands
    fill, start = split_start(rest, product.attrs["resume"])
    bits = next((bits for bits in (8, 4, 2) if _terms(product) << 2 * bits <= 2**31), 1)
    attrs = {**product.attrs, "to": None, "raw": False, "resume": False}
    fills = _digits(b, fill, bits) if fill else {}
    sums = [
        b.shift_left(
            b.cast(b.op(product.kind, left, right, *([fills[i]] if fill else []), **attrs), to=I64), i + j
        )
        for i, left in _digits(b, x, bits).items()
        for j, right in _digits(b, w, bits).items()
    ]
    return reduce(b.add, [*sums, *([start] if start else [])])


@host_rule(op("shift_left", "x", 0), lambda m: m["x"].type == m.root.result.type)
def no_shift(b: Builder, m: Match) -> Value:
    return m["x"]


def _is_small(m: Match) -> bool:
    """Constants that broadcast against each other might make a far larger one."""
    first, second = m["first"].type, m["second"].type
    joined = prod(broadcast_shapes(first.shape, second.shape))
    return m.root.result.dtype.is_integer and joined == max(first.size, second.size)


@host_rule(
    op(("add", "sub"), op(("add", "sub"), "x", constant("first")).named("inner"), constant("second")),
    _is_small,
)
def join_offsets(b: Builder, m: Match) -> Value:
    """The correction for a zero point joins the bias."""
    first = b.neg(m["first"]) if m.op("inner").kind == "sub" else m["first"]
    return b.add(m["x"], b.op(m.root.kind, first, m["second"]))


@host_rule(
    op("sub", op(PRODUCTS, shared=True).named("sums"), constant("offset")), lambda m: m["sums"].dtype is I32
)
def add_offset(b: Builder, m: Match) -> Value:
    """Chains then need only one of the two."""
    return b.add(m["sums"], b.neg(m["offset"]))


_CLAMPED = op("min", op("max", "steps", scalar("low")), scalar("high"))
_CODES = op("cast", either(op("add", _CLAMPED, scalar("zero")), _CLAMPED)).named("codes")


def _never_wraps(m: Match) -> bool:
    if (
        m["steps"].dtype is not I32
        or m["steps"].shape != m.root.result.shape
        or m["codes"].dtype not in (I8, U8, I16)
    ):
        return False
    (least, greatest), zero = m["codes"].dtype.range, m.number("zero")
    return least <= m.number("low") + zero <= m.number("high") + zero <= greatest and abs(zero) < 2**30


def _clamped(b: Builder, m: Match, low: float, high: float, zero: float) -> Value:
    return b.cast(b.add(b.min(b.max(m["steps"], low), high), zero), to=m.root.result.dtype)


@host_rule(op(("max", "min"), _CODES, scalar("limit")), _never_wraps)
def clamp_once(b: Builder, m: Match) -> Value:
    """An activation that clamps codes narrows the range that they saturate to."""
    limit, choose = m.number("limit") - m.number("zero"), max if m.root.kind == "max" else min
    return _clamped(b, m, choose(m.number("low"), limit), choose(m.number("high"), limit), m.number("zero"))


@host_rule(op("add", op("cast", _CODES, to=U8), 128), _never_wraps)
def move_zero_point(b: Builder, m: Match) -> Value:
    """Codes that only products read are made unsigned at once."""
    return _clamped(b, m, m.number("low"), m.number("high"), m.number("zero") + 128)


@host_op
def upper_half(b: Builder, x: Value, y: Value, addend: Value) -> Value:
    """The upper 32 bits of `x * y + addend`."""
    return b.cast(b.shift_right(b.add(b.mul(b.cast(x, to=I64), b.cast(y, to=I64)), addend), 32), to=I32)


_BIASED = op("add", op(PRODUCTS, resume=False, shared=True).named("sums"), constant("bias"))
_SCALED = op("apply_scale", _BIASED, constant("multiplier"), constant("shift")).named("scaled")


def _factors(m: Match) -> list[Array]:
    recipes = (m[name].recipe for name in ("bias", "multiplier", "shift"))
    return [recipe.array().astype(np.int64) for recipe in recipes if recipe]


def _is_one_product(m: Match) -> bool:
    """Whether the bias cannot wrap, every scale is below a half, and no sign has to be looked at."""
    product, rounding = m.op("sums"), m.op("scaled").attrs["rounding"]
    sizes = {m[name].shape for name in ("bias", "multiplier", "shift") if m[name].type.size != 1}
    if (
        product.result.dtype is not I32
        or len(sizes) > 1
        or any(prod(shape) > _MOST_CHANNELS for shape in sizes)
    ):
        return False
    bias, _, shift = _factors(m)
    fits = np.abs(bias).max(initial=0) + _terms(product) * 255**2 < 2**31 and np.isin(shift, _SHIFTS).all()
    return bool(fits and (rounding == "single" or (rounding == "double" and m.number("low") >= 0)))


@host_rule(op("max", _SCALED, scalar("low")), _is_one_product)
def fold_bias(b: Builder, m: Match) -> Value:
    """The bias and the rounding become one addend. Double rounding differs only in results that the clamp cuts off."""
    bias, multiplier, shift = _factors(m)
    addend = (
        bias * multiplier + (1 << shift - 1) + (2**30 if m.op("scaled").attrs["rounding"] == "double" else 0)
    )
    total = b.op(upper_half, m["sums"], m["multiplier"], b.constant(np.asarray(addend)))
    return b.max(b.shift_right(total, b.constant(np.asarray(shift - 32, np.int32))), m["low"])


_STEPS = op("shift_right", op(upper_half, "sums", "multiplier", "addend"), "shift")
_INSIDE = op("min", op("max", _STEPS, scalar("low")), scalar("high"))


def _has_room(m: Match) -> bool:
    """Only the zero points of bytes are sure to fit the addend."""
    ends = [m.number(name) + zero for name in ("low", "high") for zero in (0, m.number("zero"))]
    return max(map(abs, ends)) <= 256 and m["sums"].shape == m.root.result.shape


@host_rule(op("add", _INSIDE, scalar("zero")), _has_room)
def fold_zero_point(b: Builder, m: Match) -> Value:
    zero = int(m.number("zero"))
    addend = b.add(m["addend"], b.shift_left(b.scalar(zero << 32, I64), b.cast(m["shift"], to=I64)))
    steps = b.shift_right(b.op(upper_half, m["sums"], m["multiplier"], addend), m["shift"])
    return b.min(b.max(steps, m.number("low") + zero), m.number("high") + zero)
