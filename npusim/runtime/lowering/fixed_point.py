"""Rewrites that bring integer networks to the kernels: wide products to bytes, and epilogues to one chain."""

from functools import reduce
from math import prod

from npusim.ir import I4, I8, I16, I32, I64, U8, Builder, Op, Value
from npusim.ir.rewrite import Match, constant, either, op, scalar
from npusim.ops.rules import broadcast_shapes, split_start
from npusim.runtime.lowering.integers import PRODUCTS
from npusim.runtime.lowering.registry import host_rule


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
