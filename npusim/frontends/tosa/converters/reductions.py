"""Operators that reduce one axis."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, nan

from npusim.frontends.flatbuffer import Int32
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_axis, ignores_nans
from npusim.frontends.tosa.registry import FLOATS, NUMBERS, WORDS, Nans, converts
from npusim.ir import BOOL, I8, DType, Value
from npusim.ops.layout import squeezed


def without_nans(b: OperatorBuilder, x: Value, kind: str, choose: Callable[..., Value]) -> Value:
    """The extremes that `choose` finds among the numbers of `x`, and NaN only where it has no number to see."""
    is_number = b.eq(x, x)
    extremes = choose(b.select(is_number, x, -inf if kind == "max" else inf), kind=kind)
    found = choose(b.convert(is_number, x.dtype), kind="max")
    return b.select(b.eq(found, 0), nan, extremes)


def _combining(op: str, kind: str, takes: Sequence[DType]) -> None:
    @converts(op, takes=takes)
    def convert(b: OperatorBuilder, x: Value, *, axis: Int32) -> Value:
        check_axis(x, axis)
        return b.convert(b.reduce(b.convert(x, I8) if x.dtype is BOOL else x, kind=kind, axis=axis), x.dtype)


def _extreme(op: str, kind: str) -> None:
    @converts(op, takes=NUMBERS)
    def convert(b: OperatorBuilder, x: Value, *, axis: Int32, nan_mode: Nans) -> Value:
        check_axis(x, axis)
        choose = partial(b.reduce, axis=axis)
        return without_nans(b, x, kind, choose) if ignores_nans(x, nan_mode) else choose(x, kind=kind)


def _place(op: str, kind: str, draft: bool = False) -> None:
    @converts(op, takes=NUMBERS, draft=draft)
    def convert(b: OperatorBuilder, x: Value, *, axis: Int32, nan_mode: Nans) -> Value:
        check_axis(x, axis)
        seeks = kind
        if ignores_nans(x, nan_mode):  # the first match of the extreme, or 0 where all are NaN
            extremes = without_nans(b, x, kind, partial(b.reduce, axis=axis))
            x, seeks = b.convert(b.eq(x, extremes), x.dtype), "max"
        return squeezed(b, b.arg_reduce(x, kind=seeks, axis=axis, to=b.gives(*WORDS)), [axis])


_combining("REDUCE_ALL", "min", (BOOL,))
_combining("REDUCE_ANY", "max", (BOOL,))
_combining("REDUCE_PRODUCT", "prod", FLOATS)
_combining("REDUCE_SUM", "sum", (*WORDS, *FLOATS))
_extreme("REDUCE_MAX", "max")
_extreme("REDUCE_MIN", "min")
_place("ARGMAX", "max")
_place("ARGMIN", "min", draft=True)
