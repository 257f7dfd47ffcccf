"""Elementwise primitives. Operands broadcast as in NumPy. Floats compute in f32 and round once; integers wrap."""

import math
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from npusim.ir import BOOL, Array, DType, Op, TensorType, require
from npusim.ops.bounds import pointwise as bounds
from npusim.ops.bounds.pointwise import IntervalRule, monotonic, rising
from npusim.ops.declare import DIVISION, EXACT, ROUNDED, SIMPLE, TRANSCENDENTAL, Cost, Function, primitive
from npusim.ops.rules import broadcast_shapes
from npusim.ops.tiling.rules import BY_ELEMENT

_ACCEPTED = {
    "float": {dtype for dtype in DType if dtype.is_float},
    "numeric": {dtype for dtype in DType if dtype is not BOOL and dtype.bits > 4},
    "bool or integer": {BOOL, *(dtype for dtype in DType if dtype.is_integer and dtype.bits > 4)},
    "plain": set(DType),
}


def declare_elementwise(
    kind: str,
    function: Callable[..., Any],
    accepts: str,
    ulps: float,
    interval: IntervalRule,
    cost: Cost,
    doc: str,
    gives: DType | None = None,
    commutative: bool | None = None,
    chooses: bool = False,
) -> None:
    """Declares a primitive by its NumPy function, whose arity it takes. A binary one must state `commutative`."""

    def unary(x: TensorType) -> TensorType:
        require(x.dtype in _ACCEPTED[accepts], f"expected {accepts} operands")
        return x.with_element(gives or x.dtype)

    def binary(x: TensorType, y: TensorType) -> TensorType:
        require(x.dtype is y.dtype, "expected operands of one dtype; add a cast")
        return unary(x).with_shape(broadcast_shapes(x.shape, y.shape))

    def reference(op: Op, *operands: Array) -> Any:
        return function(*operands)

    reference.__doc__ = f"{doc} Takes {accepts} operands."
    arity = function.nin if isinstance(function, np.ufunc) else len(signature(function).parameters)
    rule, commutative = {1: (unary, False), 2: (binary, commutative)}[arity]
    elementwise(kind, rule, ulps, interval, cost, commutative, chooses=chooses)(reference)


def elementwise(
    kind: str,
    rule: Any,
    ulps: float,
    interval: IntervalRule,
    cost: Cost,
    commutative: bool | None = False,
    **facts: Any,
) -> Callable[[Function], Function]:
    """Declares a primitive with a type rule of its own, by its `reference(op, *arrays)`."""
    facts |= {"ulps": ulps, "cost": cost, "commutative": commutative}
    return primitive(
        kind, "elementwise", rule, bound=partial(bounds.pointwise, interval), tiling=BY_ELEMENT, **facts
    )


def integer_type(x: TensorType) -> TensorType:
    require(x.dtype.is_integer and x.dtype.bits > 4, "expected integer operands")
    return x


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


_symmetric = partial(declare_elementwise, commutative=True)
_extreme = partial(_symmetric, chooses=True)
_declare = partial(declare_elementwise, commutative=False)

_symmetric("add", np.add, "numeric", ROUNDED, rising, SIMPLE, "`x + y`.")
_declare("sub", np.subtract, "numeric", ROUNDED, monotonic, SIMPLE, "`x - y`.")
_symmetric("mul", np.multiply, "numeric", ROUNDED, bounds.product, SIMPLE, "`x * y`.")
_declare("div", _divide, "numeric", ROUNDED, bounds.quotient, DIVISION,
          "`x / y`. Integers round toward zero, and give 0 where `y` is 0.")  # fmt: skip
_declare("rem", _remainder, "numeric", ROUNDED, bounds.remainder, DIVISION,
          "The remainder of `div`, with the sign of `x`. Integers give 0 where `y` is 0.")  # fmt: skip
_declare("pow", _power, "numeric", 1, bounds.power, TRANSCENDENTAL,
          "`x` to the power `y`. Integers round toward zero.")  # fmt: skip
_extreme("max", np.maximum, "numeric", EXACT, rising, SIMPLE, "The greater operand, or NaN if either is.")
_extreme("min", np.minimum, "numeric", EXACT, rising, SIMPLE, "The lesser operand, or NaN if either is.")
_declare("neg", np.negative, "numeric", EXACT, monotonic, SIMPLE, "`-x`.")
_declare("abs", np.abs, "numeric", EXACT, bounds.magnitude, SIMPLE, "The magnitude.")
_declare("floor", np.floor, "float", EXACT, rising, SIMPLE, "Rounds down.")
_declare("ceil", np.ceil, "float", EXACT, rising, SIMPLE, "Rounds up.")
_declare("round", np.rint, "float", EXACT, rising, SIMPLE, "Rounds to the nearest integer, ties to even.")
_declare("sqrt", np.sqrt, "float", ROUNDED, rising, DIVISION, "The square root.")
_declare("exp", np.exp, "float", 1, rising, TRANSCENDENTAL, "e to the power `x`.")
_declare("log", np.log, "float", 1, rising, TRANSCENDENTAL, "The natural logarithm.")
_declare("erf", _erf, "float", 3, rising, TRANSCENDENTAL, "The error function.")
_declare("tanh", np.tanh, "float", 3, rising, TRANSCENDENTAL, "The hyperbolic tangent.")
_declare("sin", np.sin, "float", 1, bounds.wave, TRANSCENDENTAL, "The sine.")
_declare("cos", np.cos, "float", 1, bounds.wave, TRANSCENDENTAL, "The cosine.")
_symmetric("eq", np.equal, "plain", EXACT, bounds.equality, SIMPLE, "`x == y`, as bool.", BOOL)
_declare("lt", np.less, "numeric", EXACT, monotonic, SIMPLE, "`x < y`, as bool.", BOOL)
_declare("le", np.less_equal, "numeric", EXACT, monotonic, SIMPLE, "`x <= y`, as bool.", BOOL)
_bitwise = partial(_symmetric, accepts="bool or integer", ulps=EXACT, interval=bounds.scrambled, cost=SIMPLE)
_bitwise("and", np.bitwise_and, doc="The bits that both have.")
_bitwise("or", np.bitwise_or, doc="The bits that either has.")
_bitwise("xor", np.bitwise_xor, doc="The bits that exactly one has.")
_declare("not", np.invert, "bool or integer", EXACT, monotonic, SIMPLE, "Flips every bit.")


def _select_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(condition.dtype is BOOL, "expected a bool condition")
    require(x.dtype is y.dtype, "expected choices of one dtype; add a cast")
    return x.with_shape(broadcast_shapes(condition.shape, x.shape, y.shape))


@elementwise("select", _select_type, EXACT, bounds.choice, SIMPLE, chooses=True)
def _select(op: Op, condition: Array, x: Array, y: Array) -> Array:
    """`x` where the condition holds, and `y` elsewhere."""
    return np.where(condition, x, y)


def _cast_type(x: TensorType, *, to: DType, saturate: bool = False) -> TensorType:
    require(not x.quantised, "a quantised tensor is converted by dequantize")
    return x.with_element(to)


def saturation(op: Op) -> tuple[Any, Any] | None:
    """The ends at which a saturating cast stops its operand, if that can pass them."""
    held, to = op.operands[0].dtype, op.result.dtype
    if not op.attrs["saturate"] or to is BOOL or (held.is_float and to.is_integer):
        return None
    low, high = max(held.range[0], to.range[0]), min(held.range[1], to.range[1])
    limits = (low, high) if held.is_float else (int(low), int(high))
    return None if limits == held.range else limits


@elementwise("cast", _cast_type, ROUNDED, bounds.conversion, SIMPLE)
def _cast(op: Op, x: Array) -> Any:
    """Converts to the dtype `to`. Floats round to nearest even and overflow to inf; integers wrap.
    With `saturate`, a finite value stops at the ends of the range instead. A float becomes an integer by
    rounding toward zero and saturating, with 0 for NaN."""
    to: DType = op.attrs["to"]
    if limits := saturation(op):
        x = np.where(np.isinf(x), x, np.clip(x, *limits))
    if not (to.is_integer and x.dtype.kind == "f"):
        return x
    low, high = to.range
    inside = np.clip(np.nan_to_num(x), low, math.nextafter(high + 1, 0)).astype(np.int64)
    return np.where(x >= high, high, inside)
