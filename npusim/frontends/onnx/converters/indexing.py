"""Gathers and scatters. Those with several coordinates become ones over a flattened tensor."""

from math import prod
from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.elementwise import mod
from npusim.frontends.onnx.registry import converts
from npusim.ir import BOOL, F32, I32, I64, U8, Value, require
from npusim.ops.elements import element_indices, flat_offset, with_own_places
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import along, axis_of, broadcast

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@converts("Gather")
def gather(b: NodeBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    single = indices.small() if indices.type.size == 1 and indices.dtype in (I32, I64) else None
    if single is None or not -x.shape[axis] <= single.item() < x.shape[axis]:
        return b.gather(x, indices, axis=axis)
    # One known index is a view.
    entry = sliced(b, x, axis, single.item() % x.shape[axis], 1)
    return reshaped(b, entry, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _rows(b: NodeBuilder, x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
    """`x` as the rows that tuples of indices select, and the row of each tuple."""
    *outer, count = indices.shape
    depth = batch_dims + count
    require(0 <= batch_dims <= len(outer) and depth <= x.rank, f"{indices.type} cannot index {x.type}")
    require(x.shape[:batch_dims] == indices.shape[:batch_dims], "the batch axes of data and indices differ")
    shape = x.shape[:depth]
    flat = broadcast(b, b.scalar(0, I64), outer)
    for at in range(count):
        offset = flat_offset(b, reshaped(b, sliced(b, indices, -1, at, 1), outer), shape, batch_dims + at)
        flat = b.add(flat, offset) if at else offset
    return reshaped(b, x, (prod(shape), *x.shape[depth:])), with_own_places(b, flat, shape, range(batch_dims))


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
        b.div(totals if wide is F32 else b.sub(totals, mod(b, totals, counts)), counts), rows.dtype
    )


@converts("GatherElements")
def gather_elements(b: NodeBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather_elements(x, indices, axis=axis)


@converts("GatherND")
def gather_nd(b: NodeBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return b.gather(*_rows(b, x, indices, batch_dims))


@converts("ScatterElements")
def scatter_elements(
    b: NodeBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    flat = element_indices(b, x, indices, axis_of(axis, x.rank))
    return reshaped(b, _scattered(b, reshaped(b, x, (x.type.size,)), flat, updates, reduction), x.shape)


@converts("ScatterND")
def scatter_nd(
    b: NodeBuilder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    return reshaped(b, _scattered(b, *_rows(b, x, indices, 0), updates, reduction), x.shape)
