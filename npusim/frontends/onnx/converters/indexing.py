"""Gathers and scatters. Those with several coordinates become ones over a flattened tensor."""

from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import converts
from npusim.ir import BOOL, F32, I32, I64, U8, Array, Value, require
from npusim.ops.elements import element_indices, gathered, indexed_rows, reversed_prefixes
from npusim.ops.idioms import floor_remainder, reshaped
from npusim.ops.layout import along, as_scalar, axis_of, broadcast, split

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@converts("Gather")
def gather(b: NodeBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return gathered(b, x, indices, axis)


def _scattered(b: NodeBuilder, rows: Value, flat: Value, updates: Value, reduction: Reduction) -> Value:
    expected = flat.shape + rows.shape[1:]
    require(updates.shape == expected, f"the updates must have the shape {list(expected)}")
    count = flat.type.size
    if rows.dtype is BOOL and reduction != "none":
        require(reduction != "mean", "booleans have no mean")
        extreme: Reduction = "max" if reduction in ("add", "max") else "min"
        return b.cast(_scattered(b, b.cast(rows, to=U8), flat, b.cast(updates, to=U8), extreme), to=BOOL)
    if reduction == "mean":
        return _scattered_mean(b, rows, flat, updates)
    return b.scatter(
        rows,
        reshaped(b, flat, (count,)),
        reshaped(b, updates, (count, *rows.shape[1:])),
        mode="set" if reduction == "none" else reduction,
    )


def _scattered_mean(b: NodeBuilder, rows: Value, flat: Value, updates: Value) -> Value:
    """The mean of each row and its updates. Integers round down."""
    wide = F32 if rows.type.is_float else I64
    totals = _scattered(b, b.convert(rows, wide), flat, b.convert(updates, wide), "add")
    own, each = (broadcast(b, b.scalar(1, wide), shape) for shape in (rows.shape[:1], flat.shape))
    counts = along(b, _scattered(b, own, flat, each, "add"), 0, rows.rank)
    return b.convert(
        b.div(totals if wide is F32 else b.sub(totals, floor_remainder(b, totals, counts)), counts),
        rows.dtype,
    )


@converts("GatherElements")
def gather_elements(b: NodeBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather_elements(x, indices, axis=axis)


@converts("GatherND")
def gather_nd(b: NodeBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return b.gather(*indexed_rows(b, x, indices, batch_dims))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    b: NodeBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    flat = element_indices(b, x, indices, axis_of(axis, x.rank))
    return reshaped(b, _scattered(b, reshaped(b, x, (x.type.size,)), flat, updates, reduction), x.shape)


@converts("ScatterND")
def scatter_nd(
    b: NodeBuilder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    return reshaped(b, _scattered(b, *indexed_rows(b, x, indices, 0), updates, reduction), x.shape)


@converts("Compress")
def compress(b: NodeBuilder, x: Value, condition: Array, *, axis: int | None = None) -> Value:
    rows = reshaped(b, x, (x.type.size,)) if axis is None else x
    return b.gather(rows, b.table(np.flatnonzero(condition), I64), axis=axis or 0)


@converts("OneHot")
def one_hot(b: NodeBuilder, indices: Value, depth: Array, values: Value, *, axis: int = -1) -> Value:
    size, given = int(depth.item()), b.convert(indices, I32 if indices.dtype is I32 else I64)
    counted = b.select(b.lt(given, 0), b.add(given, size), given) if b.opset >= 11 else given
    return b.one_hot(counted, *(as_scalar(b, x) for x in split(b, values, 0, (1, 1))), depth=size, axis=axis)


@converts("ReverseSequence")
def reverse_sequence(
    b: NodeBuilder, x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    require(batch_axis != time_axis, "batch_axis and time_axis must differ")
    return reversed_prefixes(b, x, lengths, time_axis, batch_axis)
