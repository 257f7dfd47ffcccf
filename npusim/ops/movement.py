"""Primitives that move elements into a new tensor."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import BOOL, F32, I32, I64, Array, Axis, Data, Op, TensorType, require
from npusim.ops.bounds import Arithmetic
from npusim.ops.bounds.interval import Enclosure, as_bound
from npusim.ops.bounds.walk import moved
from npusim.ops.declare import EXACT, ROUNDED, SIMPLE, primitive
from npusim.ops.reductions import COMBINE, combining
from npusim.ops.rules import require_fixed
from npusim.ops.tiling.rules import ACROSS_AXIS, UNTILED
from npusim.quant import Quantised

_movement = partial(primitive, family="movement", cost=SIMPLE, tiling=UNTILED)


def _concat_type(first: TensorType, *rest: TensorType, axis: Axis) -> TensorType:
    require(first.rank and not first.quantised, "expected plain tensors with at least one axis")
    for part in rest:
        alike = part.rank == first.rank and part.with_axis(axis, 0) == first.with_axis(axis, 0)
        require(alike, f"the operands may differ only in axis {axis}")
    sizes = [part.shape[axis] for part in (first, *rest)]
    require_fixed(sizes, "the joined axis")
    return first.with_axis(axis, sum(sizes))


@_movement("concat", rule=_concat_type, ulps=EXACT, bound=moved, access="whole", tiling=ACROSS_AXIS)
def _concat(op: Op, *parts: Array) -> Array:
    """Joins the operands along `axis`."""
    return np.concatenate(parts, op.attrs["axis"])


def check_indices(op: Op, indices: Array, size: int) -> None:
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise NpusimError(f"{op!r}: the index {outside.flat[0]} is outside an axis of {size} entries")


def _gather_type(x: TensorType, indices: TensorType, *, axis: Axis = 0) -> TensorType:
    require(x.rank, "expected a table with at least one axis")
    require(indices.dtype in (I32, I64), "expected i32 or i64 indices")
    require(not x.quantised or (x.rank, axis) == (2, 0), "a quantised table is a matrix, gathered by row")
    return TensorType(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], F32 if x.quantised else x.dtype)


def _gather_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Enclosure:
    rows = moved(op, operands, arithmetic)
    return arithmetic.rounded(as_bound(rows), F32) if op.operands[0].type.quantised else rows


def _gather_ulps(op: Op) -> float:
    return ROUNDED if op.operands[0].type.quantised else EXACT


@_movement("gather", rule=_gather_type, ulps=_gather_ulps, bound=_gather_bound, access="reads part")
def _gather(op: Op, x: Data, indices: Array) -> Any:
    """The entries of `axis` at `indices`, whose shape replaces that axis. Negative indices count from
    the end, and one out of range is an error. Rows of a quantised table come out as f32."""
    check_indices(op, indices, x.shape[op.attrs["axis"]])
    if isinstance(x, Quantised):
        return x[(indices,)].dequantise()
    return np.take(x, indices, op.attrs["axis"])


def _scatter_type(
    x: TensorType,
    indices: TensorType,
    rows: TensorType,
    *,
    mode: Literal["set", "add", "mul", "max", "min"] = "set",
) -> TensorType:
    require(x.rank, "expected a tensor with at least one axis")
    require(indices.dtype in (I32, I64) and indices.rank == 1, "expected a vector of i32 or i64 indices")
    require(rows == x.with_axis(0, indices.shape[0]), "expected one row of x's type for each index")
    require(
        mode == "set" or (x.dtype is not BOOL and x.dtype.bits > 4), f"mode {mode} needs numeric operands"
    )
    return TensorType(x.shape, x.dtype)


_SCATTERING = combining(lambda op: (op.attrs["mode"], op.operands[1].shape[0], op.result.dtype))


@_movement("scatter", rule=_scatter_type, access="writes part", **_SCATTERING)
def _scatter(op: Op, x: Array, indices: Array, rows: Array) -> Array:
    """`x` with each of `rows`, in order, written to or combined with the row at its index."""
    check_indices(op, indices, len(x))
    result = x.copy()
    if op.attrs["mode"] == "set":
        result[indices] = rows
    else:
        COMBINE[op.attrs["mode"]].at(result, indices, rows)
    return result


def _update_type(cache: TensorType, new: TensorType, *, axis: Axis) -> TensorType:
    alike = cache.rank and new.rank == cache.rank and new.with_axis(axis, 0) == cache.with_axis(axis, 0)
    require(alike, f"the operands may differ only in axis {axis}")
    require(new.shape[axis] <= cache.shape[axis], "the new entries do not fit the cache")
    require(not cache.quantised or axis < cache.rank - 1, "groups cannot be updated in part")
    return cache


@_movement("update", rule=_update_type, ulps=EXACT, bound=moved, access="writes part", fixed=("cache", "new"))
def _update(op: Op, cache: Data, new: Data) -> Data:
    """`cache` with its last valid entries along `axis` replaced by `new`. A state is updated in place."""
    axis = op.attrs["axis"]
    kept = (slice(None),) * axis + (slice(cache.shape[axis] - new.shape[axis]),)
    if isinstance(cache, Quantised):
        assert isinstance(new, Quantised)
        return Quantised.concatenate([cache[kept], new], axis)
    assert not isinstance(new, Quantised)
    return np.concatenate([cache[kept], new], axis)
