"""Views, which only change how a tensor is indexed, and the two ops that have no operand."""

from math import prod

import numpy as np

from npusim.ir import I32, Array, Axes, Box, DType, Extent, Op, Shape, TensorType, require
from npusim.ir.recipes import as_slices
from npusim.ops.declare import primitive
from npusim.ops.rules import broadcast_shapes, require_fixed


def _extent_places(shape: Shape) -> list[tuple[int, int]]:
    return [(int(prod(shape[:axis])), size) for axis, size in enumerate(shape) if isinstance(size, Extent)]


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(shape, x.dtype)
    require(result.size == x.size, f"{list(shape)} holds {result.size} elements, not {x.size}")
    require(_extent_places(shape) == _extent_places(x.shape), "an extent must stay an axis of its own")
    return result


@primitive("reshape", "view", _reshape_type)
def _reshape(op: Op, x: Array) -> Array:
    """The same elements in row-major order under a new shape."""
    return x.reshape(op.attrs["shape"])


def _transpose_type(x: TensorType, *, perm: Axes) -> TensorType:
    require(len(perm) == x.rank, "perm must name every axis once")
    return TensorType(tuple(x.shape[axis] for axis in perm), x.dtype)


@primitive("transpose", "view", _transpose_type)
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


@primitive("slice", "view", _slice_type)
def _slice(op: Op, x: Array) -> Array:
    """From each axis, `sizes` entries that begin at `starts` and lie `steps` apart. A step may be negative."""
    return x[as_slices(slice_box(op))]


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    require(broadcast_shapes(x.shape, shape) == shape, f"it does not broadcast to {list(shape)}")
    return TensorType(shape, x.dtype)


@primitive("broadcast", "view", _broadcast_type)
def _broadcast(op: Op, x: Array) -> Array:
    """Repeats `x` along new leading axes and axes of size 1."""
    return np.broadcast_to(x, op.attrs["shape"])


def _iota_type(*, size: int, to: DType = I32) -> TensorType:
    require(to.bits >= 32, "to must be i32, i64 or f32")
    return TensorType((size,), to)


@primitive("iota", "source", _iota_type)
def _iota(op: Op) -> Array:
    """The vector 0, 1, ... of `size` entries, which may be an extent."""
    return np.arange(op.attrs["size"])


def _extent_type(*, of: Extent) -> TensorType:
    return TensorType((), I32)


@primitive("extent", "source", _extent_type)
def _extent(op: Op) -> Array:
    """The value that the extent `of` has in this run, as an i32 scalar."""
    return np.array(int(op.attrs["of"]))
