"""Views, which only change how a tensor is indexed, and the two ops that have no operand."""

from functools import partial
from math import prod

import numpy as np

from npusim.ir import I32, Array, Axes, Box, DType, Extent, Op, Shape, TensorType, require
from npusim.ir.recipes import as_slices
from npusim.ops.bounds.walk import moved
from npusim.ops.declare import EXACT, FREE, SIMPLE, primitive
from npusim.ops.rules import broadcast_shapes, require_fixed
from npusim.ops.tiling.rules import BY_ELEMENT, UNTILED, TiledAxes, TilingRule, Window
from npusim.ops.tiling.tiles import Placement

_view = partial(primitive, family="view", ulps=EXACT, bound=moved, cost=FREE)
_source = partial(primitive, family="source", ulps=EXACT, bound=moved, cost=SIMPLE)


def _resized(op: Op, tile: Placement) -> dict[str, Shape]:
    return {"shape" if "shape" in op.attrs else "sizes": tile.shape(op.result)}


def _extent_places(shape: Shape) -> list[tuple[int, int]]:
    return [(int(prod(shape[:axis])), size) for axis, size in enumerate(shape) if isinstance(size, Extent)]


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(shape, x.dtype)
    require(result.size == x.size, f"{list(shape)} holds {result.size} elements, not {x.size}")
    require(_extent_places(shape) == _extent_places(x.shape), "an extent must stay an axis of its own")
    return result


def _reshape_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    """Only an axis that the reshape leaves alone can be tiled."""
    new, old = op.result.shape, op.operands[0].shape
    kept = {(prod(new[:index]), size): result[index] for index, size in enumerate(new)}
    return [tuple(kept.get((prod(old[:index]), size)) for index, size in enumerate(old))]


@_view("reshape", rule=_reshape_type, tiling=TilingRule(_reshape_axes, _resized))
def _reshape(op: Op, x: Array) -> Array:
    """The same elements in row-major order under a new shape."""
    return x.reshape(op.attrs["shape"])


def _transpose_type(x: TensorType, *, perm: Axes) -> TensorType:
    require(len(perm) == x.rank, "perm must name every axis once")
    return TensorType(tuple(x.shape[axis] for axis in perm), x.dtype)


def _transpose_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    return [tuple(result[op.attrs["perm"].index(axis)] for axis in range(len(result)))]


@_view("transpose", rule=_transpose_type, tiling=TilingRule(_transpose_axes))
def _transpose(op: Op, x: Array) -> Array:
    """Axis `i` of the result is axis `perm[i]` of `x`."""
    return x.transpose(op.attrs["perm"])


def _slice_type(x: TensorType, *, starts: Shape, sizes: Shape, steps: Shape) -> TensorType:
    require(
        len(starts) == len(sizes) == len(steps) == x.rank, "starts, sizes and steps need an entry per axis"
    )
    require_fixed(starts + steps, "a start or a step")
    for axis, (held, start, size, step) in enumerate(zip(x.shape, starts, sizes, steps)):
        require(step != 0, "a step cannot be 0")
        inside = 0 <= start < held and 0 <= start + (size - 1) * step < held
        require(inside or size == 0, f"the slice of axis {axis} lies outside its {int(held)} entries")
        if isinstance(held, Extent):
            require((start, size, step) == (0, held, 1), f"axis {axis} has an extent and must be taken whole")
    return TensorType(sizes, x.dtype)


def slice_box(op: Op) -> Box:
    """The indices that a slice takes from each axis."""
    axes = zip(op.attrs["starts"], op.attrs["sizes"], op.attrs["steps"])
    return tuple(range(start, start + size * step, step) for start, size, step in axes)


def _slice_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    axes = zip(result, op.operands[0].shape, op.attrs["sizes"], op.attrs["steps"])
    return [tuple(axis if (size, step) == (held, 1) else None for axis, held, size, step in axes)]


@_view("slice", rule=_slice_type, tiling=TilingRule(_slice_axes, _resized))
def _slice(op: Op, x: Array) -> Array:
    """From each axis, `sizes` entries that begin at `starts` and lie `steps` apart. A step may be negative."""
    return x[as_slices(slice_box(op))]


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    require(broadcast_shapes(x.shape, shape) == shape, f"it does not broadcast to {list(shape)}")
    return TensorType(shape, x.dtype)


@_view("broadcast", rule=_broadcast_type, tiling=TilingRule(BY_ELEMENT.operands, _resized, repeats=True))
def _broadcast(op: Op, x: Array) -> Array:
    """Repeats `x` along new leading axes and axes of size 1."""
    return np.broadcast_to(x, op.attrs["shape"])


def _iota_type(*, size: int, to: DType = I32) -> TensorType:
    require(to.bits >= 32, "to must be i32, i64 or f32")
    return TensorType((size,), to)


@_source(
    "iota", rule=_iota_type, tiling=UNTILED._replace(attrs=lambda op, x: {"size": x.shape(op.result)[0]})
)
def _iota(op: Op) -> Array:
    """The vector 0, 1, ... of `size` entries, which may be an extent."""
    return np.arange(op.attrs["size"])


def _extent_type(*, of: Extent) -> TensorType:
    return TensorType((), I32)


@_source("extent", rule=_extent_type, tiling=UNTILED)
def _extent(op: Op) -> Array:
    """The value that the extent `of` has in this run, as an i32 scalar."""
    return np.array(int(op.attrs["of"]))
