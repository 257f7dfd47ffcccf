"""Typed expressions of elementwise ops, and how each dtype is loaded and stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import signature

from npusim.kernels.codegen.vector import F32, I8, I32, I64, KINDS, MASK, U8, Kind, Val

FLOATS = ("f32", "f16", "bf16")
STORAGE: dict[str, Kind] = {
    **{name: KINDS[name] for name in (*FLOATS, "i8", "u8", "i16", "u16", "i32", "i64")},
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


@dataclass(frozen=True)
class Term:
    """An op on other terms, or else a number or a named operand. Python's operators build more."""

    text: str
    dtype: str = field(compare=False)
    kind: str = field(default="", compare=False)
    terms: tuple["Term", ...] = field(default=(), compare=False)
    attrs: Mapping[str, str] = field(default_factory=dict, compare=False)
    compute: Callable[..., Val] | None = field(default=None, compare=False)
    number: float | None = field(default=None, compare=False)
    unroll: int = field(default=4, compare=False)
    neutral: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.text

    @cached_property
    def operands(self) -> tuple["Term", ...]:
        """In the order in which the instruction takes them."""
        if self.terms or self.number is not None:
            return tuple(dict.fromkeys(operand for term in self.terms for operand in term.operands))
        return (self,)

    @property
    def is_parameter(self) -> bool:
        """An operand named by a capital is expected to repeat along the rows or along the columns."""
        return self.text[0].isupper()

    def evaluate(self, operands: Mapping["Term", Val]) -> Val:
        """Takes and gives vectors as they are stored."""
        if self.number is not None:
            some = next(iter(operands.values()))
            return some.code.const(self.number, STORAGE[self.dtype], some.lanes)
        if self.compute is None:
            return operands[self]
        arguments = (widen(x.evaluate(operands), x.dtype) for x in self.terms)
        return narrow(self.compute(*arguments), self.dtype)

    def to(self, dtype: str) -> "Term":
        return self if dtype == self.dtype else apply("cast", self, to=dtype)

    def __add__(self, other: "Term | float") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return apply("sub", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return apply("div", self, other)


PRIMITIVES: dict[tuple[str, ...], Term] = {}
"""By the op's kind, then its operands' dtypes, then its attributes."""


def operand(name: str, dtype: str, neutral: float | None = None) -> Term:
    """A graph may lack the op that takes one with a `neutral` value, at which that op changes nothing."""
    return Term(f"{name}:{dtype}", dtype, neutral=neutral)


def apply(kind: str, *operands: Term | float, **attrs: str) -> Term:
    """A number takes the dtype of the last term among the operands."""
    dtype = [x.dtype for x in operands if isinstance(x, Term)][-1]
    terms = tuple(x if isinstance(x, Term) else Term(repr(x), dtype, number=x) for x in operands)
    primitive = PRIMITIVES[kind, *(x.dtype for x in terms), *attrs.values()]
    return replace(primitive, text=_text(kind, terms, attrs), terms=terms, unroll=4)


def _text(kind: str, terms: Iterable[Term], attrs: Mapping[str, str]) -> str:
    return f"{kind}({', '.join([*map(str, terms), *attrs.values()])})"


def define(
    kind: str,
    compute: Callable[..., Val],
    takes: Iterable[str | tuple[str, ...]],
    gives: str = "",
    unroll: int = 4,
    **attrs: str,
) -> None:
    """Gives a primitive its kernel expression, on vectors as `widen` makes them.

    `takes` lists the dtype of all operands, or of each. The result has that of the last unless `gives` names
    another. Operands of other dtypes are cast to f32 or i32 first.
    """
    for dtypes in takes:
        dtypes = (dtypes,) * len(signature(compute).parameters) if isinstance(dtypes, str) else dtypes
        terms = tuple(map(operand, "abcdefgh", dtypes))
        PRIMITIVES[kind, *dtypes, *attrs.values()] = Term(
            _text(kind, terms, attrs), gives or dtypes[-1], kind, terms, attrs, compute, unroll=unroll
        )
