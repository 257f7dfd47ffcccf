"""Ops whose result is known at import."""

from math import ceil

import numpy as np
from onnx import TensorProto

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Floats, Ints, converts
from npusim.ir import F32, I64, Array, DType, TensorType, Value, require
from npusim.ops.elements import places


@converts("Constant")
def constant(
    b: NodeBuilder,
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    """Not sparse, and not strings."""
    plain = ((value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64))
    given = [b.table(numbers, dtype) for numbers, dtype in plain if numbers is not None]
    given += [] if value is None else [b.constant(b.tensors.recipe(value))]
    require(len(given) == 1, "it needs exactly one value")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(b: NodeBuilder, shape: Ints, *, value: TensorProto | None = None) -> Value:
    fill = b.scalar(0, F32) if value is None else b.constant(b.tensors.recipe(value))
    type = TensorType(shape, fill.dtype)
    return b.constant(np.broadcast_to(b.known(fill, "value").reshape(()), type.shape))


@converts("Shape", type_only=0)
def shape(b: NodeBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.table(x.shape[start:end], I64)


@converts("Size", type_only=0)
def size(b: NodeBuilder, x: Value) -> Value:
    return b.scalar(x.type.size, I64)


@converts("Range")
def arange(b: NodeBuilder, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Value:
    dtype = DType.of(start.dtype)
    require(start.dtype == limit.dtype == delta.dtype, "expected inputs of one dtype")
    require(stash_type == TensorProto.FLOAT or not dtype.is_float, "only float32 is supported as stash_type")
    wide = F32 if dtype.is_float else I64
    first, stop, step = (x.astype(wide.numpy).item() for x in (start, limit, delta))
    return b.convert(b.add(b.mul(b.iota(size=range_size(first, stop, step), to=wide), step), first), dtype)


def range_size(first: float, stop: float, step: float) -> int:
    require(step, "its delta is 0")
    return max(ceil((stop - first) / step) if isinstance(step, float) else -int((first - stop) // step), 0)


@converts("EyeLike", type_only=0)
def eye_like(b: NodeBuilder, x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"expected a matrix, not {x.type}")
    return b.convert(b.eq(b.add(places(b, x.shape, 0), k), places(b, x.shape, 1)), dtype or x.dtype)


@converts("NonZero")
def non_zero(b: NodeBuilder, x: Array) -> Value:
    found = np.argwhere(np.atleast_1d(x.astype(bool))).T
    b.reserve(found.size)
    return b.table(found, I64)
