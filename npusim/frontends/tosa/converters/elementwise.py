"""Operators on one element at a time."""

from collections.abc import Sequence

import numpy as np

from npusim.frontends.flatbuffer import Bool
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import centred, ignores_nans, number, zero_point
from npusim.frontends.tosa.registry import CODES, FLOATS, INTEGERS, NUMBERS, WORDS, Nans, Number, converts
from npusim.ir import BOOL, F32, I8, I32, I64, DType, Value, require
from npusim.ops.layout import as_scalar
from npusim.quant.fixed_point import MAX_SHIFT

_WIDE = (*WORDS, *FLOATS)


def _check_ranks(*operands: Value) -> None:
    require(len({x.rank for x in operands}) == 1, "its inputs must have equally many axes")


def _unary(op: str, kind: str, takes: Sequence[DType]) -> None:
    @converts(op, takes=takes)
    def convert(b: OperatorBuilder, x: Value) -> Value:
        return b.op(kind, x)


def _binary(op: str, kind: str, takes: Sequence[DType], swaps: bool = False) -> None:
    @converts(op, takes=takes)
    def convert(b: OperatorBuilder, x: Value, y: Value) -> Value:
        _check_ranks(x, y)
        return b.op(kind, y, x) if swaps else b.op(kind, x, y)


def _extreme(op: str, kind: str) -> None:
    @converts(op, takes=_WIDE)
    def convert(b: OperatorBuilder, x: Value, y: Value, *, nan_mode: Nans) -> Value:
        _check_ranks(x, y)
        if ignores_nans(x, nan_mode):
            x, y = b.select(b.eq(x, x), x, y), b.select(b.eq(y, y), y, x)
        return b.op(kind, x, y)


for _op in ("CEIL", "COS", "ERF", "EXP", "FLOOR", "LOG", "SIGMOID", "SIN", "TANH"):
    _unary(_op, _op.lower(), FLOATS)
for _kind in ("and", "or", "xor"):
    _binary(f"BITWISE_{_kind.upper()}", _kind, INTEGERS)
    _binary(f"LOGICAL_{_kind.upper()}", _kind, (BOOL,))
_unary("ABS", "abs", _WIDE)
_unary("BITWISE_NOT", "not", INTEGERS)
_unary("CLZ", "clz", WORDS)
_unary("LOGICAL_NOT", "not", (BOOL,))
_binary("ADD", "add", _WIDE)
_binary("SUB", "sub", _WIDE)
_binary("INTDIV", "div", WORDS)
_binary("POW", "pow", FLOATS)
_binary("LOGICAL_LEFT_SHIFT", "shift_left", INTEGERS)
_binary("EQUAL", "eq", _WIDE)
_binary("GREATER", "lt", _WIDE, swaps=True)
_binary("GREATER_EQUAL", "le", _WIDE, swaps=True)
_extreme("MAXIMUM", "max")
_extreme("MINIMUM", "min")


@converts("RECIPROCAL", takes=FLOATS)
def reciprocal(b: OperatorBuilder, x: Value) -> Value:
    return b.div(1, x)


@converts("RSQRT", takes=FLOATS)
def rsqrt(b: OperatorBuilder, x: Value) -> Value:
    return b.convert(b.div(1, b.sqrt(b.convert(x, F32))), x.dtype)


@converts("SELECT", takes=(BOOL,))
def select(b: OperatorBuilder, condition: Value, x: Value, y: Value) -> Value:
    _check_ranks(condition, x, y)
    return b.select(condition, x, y)


@converts("CLAMP", takes=(*CODES, *FLOATS))
def clamp(b: OperatorBuilder, x: Value, *, min_val: Number, max_val: Number, nan_mode: Nans) -> Value:
    width = x.dtype.numpy.itemsize
    require(min(len(min_val), len(max_val)) >= width, f"its min_val and max_val must be {x.dtype}")
    low, high = (stored[:width].view(x.dtype.numpy).item() for stored in (min_val, max_val))
    require(low <= high, f"its min_val, {low}, is not at most its max_val, {high}")
    if ignores_nans(x, nan_mode):
        x = b.select(b.eq(x, x), x, low)
    if x.dtype.is_integer and (low, high) == x.dtype.range:
        return x
    return b.relu(x) if (low, high) == (0, np.inf) else b.clip(x, low, high)


@converts("NEGATE", takes=NUMBERS)
def negate(b: OperatorBuilder, x: Value, input1_zp: Value, output_zp: Value) -> Value:
    before, after = (zero_point(b, zero, x.dtype) for zero in (input1_zp, output_zp))
    if x.dtype not in CODES:
        return b.neg(x)
    offset = b.convert(after, I32) if after else 0
    return b.cast(b.sub(offset, centred(b, x, before)), to=x.dtype, saturate=True)


def _halved(b: OperatorBuilder, x: Value, places: Value) -> Value:
    """`x / 2**places`, with ties upward. Doubling `x` gives a shift of 0 a last bit to drop, which is 0."""
    dropped = b.op("and", b.shift_right(b.shift_left(x, 1), places), 1)
    return b.add(b.shift_right(x, places), dropped)


@converts("ARITHMETIC_RIGHT_SHIFT", takes=INTEGERS)
def arithmetic_right_shift(b: OperatorBuilder, x: Value, places: Value, *, round: Bool) -> Value:
    _check_ranks(x, places)
    return _halved(b, x, places) if round else b.shift_right(x, places)


@converts("LOGICAL_RIGHT_SHIFT", takes=INTEGERS)
def logical_right_shift(b: OperatorBuilder, x: Value, places: Value) -> Value:
    _check_ranks(x, places)
    signs = b.shift_left(b.shift_right(x.dtype.range[0], places), 1)
    return b.op("and", b.shift_right(x, places), b.op("not", signs))


@converts("MUL", takes=NUMBERS)
def mul(b: OperatorBuilder, x: Value, y: Value, shift: Value) -> Value:
    _check_ranks(x, y)
    require(x.dtype is y.dtype and shift.dtype is I8, "it takes factors of one type, and a shift of i8")
    places = number(b, shift, "shift")
    if x.dtype is not I32 or places == 0:
        require(not places, f"only products of i32 have a shift, and these are {x.dtype}")
        return b.mul(b.convert(x, I32), b.convert(y, I32)) if x.dtype in CODES else b.mul(x, y)
    if places is not None:
        require(0 < places <= MAX_SHIFT + 1, f"its shift must be within 0 to {MAX_SHIFT + 1}")
        if places <= MAX_SHIFT:
            return b.apply_scale(x, y, as_scalar(b, shift))
    product = b.mul(b.convert(x, I64), b.convert(y, I64))
    return b.convert(_halved(b, product, b.convert(as_scalar(b, shift), I64)), I32)
