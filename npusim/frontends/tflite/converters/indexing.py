"""Ops that read or write at indices which may be known only at run time."""

from math import prod

from npusim.frontends.flatbuffer import Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.hybrid import weight_codes
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.tensors import INDICES, Tensor
from npusim.ir import F32, I64, Value, require
from npusim.ops.elements import gathered, indexed_rows, places, reversed_prefixes
from npusim.ops.idioms import reshaped
from npusim.ops.layout import (
    along,
    as_scalar,
    axes_of,
    axis_of,
    broadcast,
    split,
    table,
    transposed,
    unsqueezed,
)


def _indices(b: OperatorBuilder, x: Tensor) -> Value:
    require(x.dtype.is_integer, f"its indices cannot be {x.dtype}")
    return x.value if x.dtype in INDICES else b.cast(x.value, to=INDICES[0])


@converts("GATHER", options=23)
def gather(b: OperatorBuilder, x: Tensor, indices: Tensor, *, axis: Int32, batch_dims: Int32) -> Value:
    axis, shared = axis_of(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    if not shared:
        return gathered(b, x.value, _indices(b, indices), axis)
    require(0 < shared <= axis, "its batch axes must come before its axis")
    between, count = range(shared, axis), indices.rank
    first = transposed(b, x.value, (*range(shared), axis, *between, *range(axis + 1, x.rank)))
    y = b.gather(*indexed_rows(b, first, unsqueezed(b, _indices(b, indices), [-1]), shared))
    skipped = range(count, count + len(between))
    return transposed(b, y, (*range(shared), *skipped, *range(shared, count), *range(skipped.stop, y.rank)))


@converts("GATHER_ND")
def gather_nd(b: OperatorBuilder, x: Tensor, indices: Tensor) -> Value:
    return b.gather(*indexed_rows(b, x.value, _indices(b, indices), 0))


@converts("EMBEDDING_LOOKUP", takes=INDICES)
def embedding_lookup(b: OperatorBuilder, indices: Tensor, rows: Tensor) -> Value:
    if rows.dtype is b.out.dtype:
        return b.gather(rows.value, indices.value)
    scales = table(b, rows.channel_scales(0), F32)
    chosen = b.gather(scales, indices.value) if scales.type.size > 1 else scales
    return b.dequantize_linear(b.gather(weight_codes(b, rows), indices.value), along(b, chosen, 0, rows.rank))


@converts("REVERSE_SEQUENCE", options=87)
def reverse_sequence(
    b: OperatorBuilder, x: Tensor, lengths: Tensor, *, seq_dim: Int32, batch_dim: Int32
) -> Value:
    return reversed_prefixes(b, x.value, lengths.value, *axes_of([seq_dim, batch_dim], x.rank))


@converts("SCATTER_ND", takes=INDICES)
def scatter_nd(b: OperatorBuilder, indices: Tensor, updates: Tensor, shape: Ints) -> Value:
    rows, flat = indexed_rows(b, broadcast(b, b.scalar(0, updates.dtype), shape), indices.value, 0)
    count = flat.type.size
    added = reshaped(b, updates.value, (count, *rows.shape[1:]))
    return reshaped(b, b.scatter(rows, reshaped(b, flat, (count,)), added, mode="add"), shape)


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: OperatorBuilder, x: Tensor, update: Tensor, starts: Tensor) -> Value:
    room = [whole - part for whole, part in zip(x.shape, update.shape, strict=True)]
    require(min(room, default=0) >= 0, "its update is larger than its operand")
    # The axes after the last one that is written in part make up the rows.
    depth = max((axis + 1 for axis, spare in enumerate(room) if spare), default=0)
    outer, flat = update.shape[:depth], b.scalar(0, I64)
    for axis, start in zip(range(depth), split(b, b.convert(_indices(b, starts), I64), 0, [1] * x.rank)):
        at = b.add(places(b, outer, axis), b.clip(as_scalar(b, start), 0, room[axis]))
        flat = b.add(flat, b.mul(at, prod(x.shape[axis + 1 : depth])))
    rows, new = (
        reshaped(b, part.value, (prod(part.shape[:depth]), *x.shape[depth:])) for part in (x, update)
    )
    return reshaped(b, b.scatter(rows, reshaped(b, flat, (prod(outer),)), new), x.shape)


@converts("ONE_HOT", takes=INDICES, options=61)
def one_hot(
    b: OperatorBuilder, indices: Tensor, depth: int, on: Tensor, off: Tensor, *, axis: Int32
) -> Value:
    return b.one_hot(indices.value, as_scalar(b, off.value), as_scalar(b, on.value), depth=depth, axis=axis)
