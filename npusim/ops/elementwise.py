"""Elementwise primitives. Operands broadcast as in NumPy. Floats compute in f32 and round once; integers wrap."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npusim.ir import BOOL, Array, DType, Op, TensorType, require
from npusim.ir.registry import OpDef, register
from npusim.ops.declare import primitive
from npusim.ops.rules import broadcast_shapes

_ACCEPTED = {
    "float": {dtype for dtype in DType if dtype.is_float},
    "numeric": {dtype for dtype in DType if dtype is not BOOL and dtype.bits > 4},
    "bool": {BOOL},
    "plain": set(DType),
}


def _declare(
    kind: str, accepts: str, function: Callable[..., Any], doc: str, gives: DType | None = None
) -> None:
    def unary(x: TensorType) -> TensorType:
        require(x.dtype in _ACCEPTED[accepts], f"expected {accepts} operands")
        return x.with_element(gives or x.dtype)

    def binary(x: TensorType, y: TensorType) -> TensorType:
        require(x.dtype is y.dtype, "expected operands of one dtype; add a cast")
        return unary(x).with_shape(broadcast_shapes(x.shape, y.shape))

    rule = binary if kind in BINARY else unary
    register(
        OpDef(kind, "elementwise", f"{doc} Takes {accepts} operands.", rule, lambda op, *xs: function(*xs))
    )


def _remainder(x: Array, y: Array) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.fmod(x, np.where((y == 0) | (y == -1), 1, y))


def _divide(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, 0, (x - _remainder(x, y)) // np.where(y == 0, 1, y))


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0))


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


BINARY = {"add", "sub", "mul", "div", "rem", "pow", "max", "min", "eq", "lt", "le", "and", "or", "xor"}

_declare("add", "numeric", np.add, "`x + y`.")
_declare("sub", "numeric", np.subtract, "`x - y`.")
_declare("mul", "numeric", np.multiply, "`x * y`.")
_declare("div", "numeric", _divide, "`x / y`. Integers round toward zero, and give 0 where `y` is 0.")
_declare(
    "rem",
    "numeric",
    _remainder,
    "The remainder of `div`, with the sign of `x`. Integers give 0 where `y` is 0.",
)
_declare("pow", "numeric", _power, "`x` to the power `y`. Integers round toward zero.")
_declare("max", "numeric", np.maximum, "The greater operand, or NaN if either is.")
_declare("min", "numeric", np.minimum, "The lesser operand, or NaN if either is.")
_declare("neg", "numeric", np.negative, "`-x`.")
_declare("abs", "numeric", np.abs, "The magnitude.")
_declare("floor", "float", np.floor, "Rounds down.")
_declare("ceil", "float", np.ceil, "Rounds up.")
_declare("round", "float", np.rint, "Rounds to the nearest integer, ties to even.")
_declare("sqrt", "float", np.sqrt, "The square root.")
_declare("exp", "float", np.exp, "e to the power `x`.")
_declare("log", "float", np.log, "The natural logarithm.")
_declare("erf", "float", _erf, "The error function.")
_declare("tanh", "float", np.tanh, "The hyperbolic tangent.")
_declare("sin", "float", np.sin, "The sine.")
_declare("cos", "float", np.cos, "The cosine.")
_declare("eq", "plain", np.equal, "`x == y`, as bool.", BOOL)
_declare("lt", "numeric", np.less, "`x < y`, as bool.", BOOL)
_declare("le", "numeric", np.less_equal, "`x <= y`, as bool.", BOOL)
_declare("and", "bool", np.logical_and, "True where both are.")
_declare("or", "bool", np.logical_or, "True where either is.")
_declare("xor", "bool", np.logical_xor, "True where exactly one is.")
_declare("not", "bool", np.logical_not, "True where `x` is false.")


def _select_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(condition.dtype is BOOL, "expected a bool condition")
    require(x.dtype is y.dtype, "expected choices of one dtype; add a cast")
    return x.with_shape(broadcast_shapes(condition.shape, x.shape, y.shape))


@primitive("select", "elementwise", _select_type)
def _select(op: Op, condition: Array, x: Array, y: Array) -> Array:
    """`x` where the condition holds, and `y` elsewhere."""
    return np.where(condition, x, y)


def _cast_type(x: TensorType, *, to: DType) -> TensorType:
    require(not x.quantised, "a quantised tensor is converted by dequantize")
    return x.with_element(to)


@primitive("cast", "elementwise", _cast_type)
def _cast(op: Op, x: Array) -> Any:
    """Converts to the dtype `to`. Floats round to nearest even and overflow to inf; integers wrap.
    A float becomes an integer by rounding toward zero and saturating, with 0 for NaN."""
    to: DType = op.attrs["to"]
    if not (to.is_integer and x.dtype.kind == "f"):
        return x
    low, high = to.range
    inside = np.clip(np.nan_to_num(x), low, math.nextafter(high + 1, 0)).astype(np.int64)
    return np.where(x >= high, high, inside)
