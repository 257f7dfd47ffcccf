"""Arithmetic, comparisons and casts."""

import re
from functools import partial, reduce
from math import inf
from typing import Any, Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float
from npusim.frontends.onnx.registry import converts
from npusim.ir import BOOL, I32, DType, Value, require
from npusim.ops.folding import is_filled
from npusim.ops.idioms import floor_remainder
from npusim.ops.layout import as_scalar, broadcast

_UNARY = ["Abs", "Neg", "Not", "Sign", "Ceil", "Floor", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh"]
_UNARY += ["Relu", "Sigmoid", "HardSwish", "Softplus", "Mish", "Softsign", "Log1p", "Expm1"]
_UNARY += ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "PRelu")}
_BINARY |= {"Equal": "eq", "Less": "lt", "LessOrEqual": "le"}
_BINARY |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}


def _unary(kind: str, b: NodeBuilder, x: Value) -> Value:
    return b.op(kind, x)


def _binary(kind: str, b: NodeBuilder, x: Value, y: Value) -> Value:
    return b.op(kind, x, y)


def _swapped(kind: str, b: NodeBuilder, x: Value, y: Value) -> Value:
    return b.op(kind, y, x)


def _chain(kind: str, b: NodeBuilder, first: Value, *rest: Value) -> Value:
    return reduce(partial(b.op, kind), rest, first)


for name in _UNARY:
    converts(name)(partial(_unary, re.sub("(?<=.)(?=[A-Z])", "_", name).lower()))
converts("BitwiseNot")(partial(_unary, "not"))
for name, kind in _BINARY.items():
    converts(name)(partial(_binary, kind))
for name, kind in {"Greater": "lt", "GreaterOrEqual": "le"}.items():
    converts(name)(partial(_swapped, kind))
for name, kind in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    converts(name)(partial(_chain, kind))


@converts("Mean")
def mean(b: NodeBuilder, first: Value, *rest: Value) -> Value:
    total = _chain("add", b, *(as_float(b, x) for x in (first, *rest)))
    return b.convert(b.div(total, 1 + len(rest)), first.dtype)


@converts("Erf")
def erf(b: NodeBuilder, x: Value) -> Value:
    return b.erf(x) if x.type.is_float else b.convert(b.erf(as_float(b, x)), x.dtype)


@converts("Reciprocal")
def reciprocal(b: NodeBuilder, x: Value) -> Value:
    return b.div(1, x)


@converts("Pow")
def power(b: NodeBuilder, x: Value, y: Value) -> Value:
    """An integer to a float power is computed in float32."""
    if x.dtype is y.dtype or not (x.type.is_float or y.type.is_float):
        return b.pow(x, b.convert(y, x.dtype))
    return b.convert(b.pow(as_float(b, x), as_float(b, y)), x.dtype)


@converts("Mod")
def mod(b: NodeBuilder, x: Value, y: Value, *, fmod: bool = False) -> Value:
    return b.rem(x, y) if fmod else floor_remainder(b, x, y)


@converts("BitShift")
def bit_shift(b: NodeBuilder, x: Value, places: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return b.op(f"shift_{direction.lower()}", x, places)


@converts("IsNaN")
def is_nan(b: NodeBuilder, x: Value) -> Value:
    return b.op("not", b.eq(x, x))


@converts("IsInf")
def is_inf(b: NodeBuilder, x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    require(x.type.is_float, "expected a float tensor")
    if detect_negative and detect_positive:
        return b.eq(b.abs(x), inf)
    if detect_negative or detect_positive:
        return b.eq(x, inf if detect_positive else -inf)
    return b.broadcast(b.scalar(False, BOOL), shape=x.shape)


@converts("Clip")
def clip(
    b: NodeBuilder,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    lower, upper = (as_scalar(b, bound) if bound else number for bound, number in ((low, min), (high, max)))
    if lower is None:
        return x if upper is None else b.min(x, upper)
    return b.max(x, lower) if upper is None else b.clip(x, lower, upper)


@converts("Where")
def where(b: NodeBuilder, condition: Value, x: Value, y: Value) -> Value:
    chosen = b.select(condition, x, y)
    for holds, taken in ((True, x), (False, y)):
        if is_filled(condition, holds):  # as in a guard that a fixed mask never trips
            return broadcast(b, taken, chosen.shape)
    return chosen


@converts("Cast", ignores=["saturate", "round_mode"])
def cast(b: NodeBuilder, x: Value, *, to: DType) -> Value:
    """A float outside an integer type's range, which ONNX leaves undefined, saturates; to 4 bits it wraps."""
    if to.bits == 4 and x.type.is_float:
        x = b.cast(x, to=I32)
    return b.convert(x, to)


@converts("CastLike", ignores=["saturate", "round_mode"], type_only=1)
def cast_like(b: NodeBuilder, x: Value, like: Value) -> Value:
    return cast(b, x, to=like.dtype)


@converts("Identity")
def identity(b: NodeBuilder, x: Any) -> Any:
    return x


@converts("Dropout", ignores=["ratio", "seed"])
def dropout(
    b: NodeBuilder, x: Value, ratio: Value | None = None, training_mode: bool = False
) -> tuple[Value, Value]:
    """Inference only."""
    require(not training_mode, "training mode is not supported; export the model for inference")
    return x, b.broadcast(b.scalar(1, BOOL if b.opset >= 10 else x.dtype), shape=x.shape)
