"""Primitives that work along one axis."""

from typing import Any, Literal

import numpy as np

from npusim.ir import BOOL, F16, F32, I64, Array, Axis, DType, Op, TensorType, require
from npusim.ops.declare import primitive
from npusim.ops.rules import check_start

LANES = 16  # partial results of a reduction over the last axis, on every host

COMBINE: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(kind: str, dtype: DType) -> Any:
    """What a reduction over no elements gives."""
    low, high = (-np.inf, np.inf) if dtype.is_float else dtype.range
    return {"sum": 0, "prod": 1, "max": low, "min": high}[kind]


def _require_numeric_axis(x: TensorType) -> None:
    require(x.rank and x.dtype is not BOOL and x.dtype.bits > 4, "expected a numeric tensor with an axis")


def _reduce_type(
    x: TensorType,
    start: TensorType | None = None,
    *,
    kind: Literal["sum", "prod", "max", "min"],
    axis: Axis,
    acc: DType = F32,
    raw: bool = False,
    resume: bool = False,
) -> TensorType:
    _require_numeric_axis(x)
    require(acc in (F32, F16), "acc must be f32 or f16")
    lanes = LANES if axis == x.rank - 1 else 1
    accumulator = x.with_axis(axis, lanes).with_element(F32 if x.is_float else x.dtype)
    check_start(start, resume, accumulator)
    return accumulator if raw else x.with_axis(axis, 1)


@primitive("reduce", "reduction", _reduce_type)
def _reduce(op: Op, x: Array, start: Array | None = None) -> Any:
    """Reduces `axis` to size 1. On the last axis, element `i` joins lane `i % 16`, and the lanes are then
    folded in a fixed order; on another axis there is one running value. Floats round to `acc` at each step."""
    kind, axis = op.attrs["kind"], op.attrs["axis"]
    combine, initial = COMBINE[kind], identity(kind, op.operands[0].dtype)

    def reduced(values: Array) -> Any:
        return combine.reduce(values, axis, keepdims=True, initial=initial)

    if not op.attrs["raw"]:
        return reduced(x) if start is None else combine(reduced(start), reduced(x))
    lanes = op.result.shape[axis]
    partial = np.concatenate([reduced(x[..., lane::lanes]) for lane in range(lanes)], axis)
    return partial if start is None else combine(start, partial)


def _cumsum_type(x: TensorType, *, axis: Axis) -> TensorType:
    _require_numeric_axis(x)
    return x


@primitive("cumsum", "reduction", _cumsum_type)
def _cumsum(op: Op, x: Array) -> Array:
    """The running sum along `axis`, each element included in its own. Floats accumulate in f32."""
    return np.cumsum(x, op.attrs["axis"])


def _sort_type(x: TensorType, *, axis: Axis = -1, descending: bool = False) -> tuple[TensorType, TensorType]:
    _require_numeric_axis(x)
    return x, x.with_element(I64)


@primitive("sort", "reduction", _sort_type)
def _sort(op: Op, x: Array) -> tuple[Array, Array]:
    """The sorted values and their i64 indices. Equal values keep their order, and NaN is the greatest."""
    axis = op.attrs["axis"]
    if op.attrs["descending"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order
