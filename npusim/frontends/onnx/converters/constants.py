"""Ops whose result is known at import."""

from math import ceil

import numpy as np
from onnx import TensorProto

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Floats, Ints, converts
from npusim.ir import F32, I64, TensorType, Value, require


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


@converts("Shape")
def shape(b: NodeBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.table(x.shape[start:end], I64)


@converts("Size")
def size(b: NodeBuilder, x: Value) -> Value:
    return b.scalar(x.type.size, I64)


@converts("Range")
def arange(b: NodeBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    """Its three inputs must be known at import."""
    dtype = start.dtype
    require(limit.dtype is dtype and delta.dtype is dtype, "expected inputs of one dtype")
    require(stash_type == TensorProto.FLOAT or not dtype.is_float, "only float32 is supported as stash_type")
    wide = F32 if dtype.is_float else I64
    first, stop, step = (b.known(x, "range").astype(wide.numpy).item() for x in (start, limit, delta))
    return b.convert(b.add(b.mul(b.iota(size=range_size(first, stop, step), to=wide), step), first), dtype)


def range_size(first: float, stop: float, step: float) -> int:
    require(step, "its delta is 0")
    return max(ceil((stop - first) / step) if isinstance(step, float) else -int((first - stop) // step), 0)
