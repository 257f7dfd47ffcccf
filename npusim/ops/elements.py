"""Indexing with a coordinate for each axis, as indexing into the flattened tensor."""

from collections.abc import Sequence
from math import prod

from npusim.ir import I32, I64, Axis, Builder, Shape, Value, require
from npusim.ops.declare import composite
from npusim.ops.idioms import reshaped
from npusim.ops.rules import require_fixed


def places(b: Builder, shape: Sequence[int], axis: int) -> Value:
    """Each element's i64 index along one axis, shaped to broadcast to `shape`."""
    later = len(shape) - 1 - axis % len(shape)
    return reshaped(b, b.iota(size=shape[axis], to=I64), (shape[axis], *[1] * later))


def flat_offset(b: Builder, index: Value, shape: Shape, axis: int) -> Value:
    """What an index along one axis adds to a flat index into `shape`.

    One that is out of range must stay an error, so it adds more than the whole tensor holds.
    """
    require(index.dtype in (I32, I64), "expected i32 or i64 indices")
    index, size = b.convert(index, I64), shape[axis]
    counted = b.select(b.lt(index, 0), b.add(index, size), index)
    inside = b.op("and", b.le(0, counted), b.lt(counted, size))
    return b.select(inside, b.mul(counted, prod(shape[axis + 1 :])), prod(shape))


def with_own_places(b: Builder, flat: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Adds to each flat index into `shape` its own position along these axes."""
    for axis in axes:
        require(flat.shape[axis] <= shape[axis], f"the indices are longer than the data in axis {axis}")
        if flat.shape[axis] > 1:
            flat = b.add(flat, b.mul(places(b, flat.shape, axis), prod(shape[axis + 1 :])))
    return flat


def element_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Flat indices into `x` that follow `indices` along `axis`, and their own position along the others."""
    require(indices.rank == x.rank > 0, "the indices must have the rank of the data")
    require_fixed(x.shape, "a size of the data")
    others = [other for other in range(x.rank) if other != axis]
    return with_own_places(b, flat_offset(b, indices, x.shape, axis), x.shape, others)


@composite
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: Axis = 0) -> Value:
    """For each index, the element of `x` at that index along `axis` and at the index's own position along the
    other axes. Negative indices count from the end, and one out of range is an error."""
    return b.gather(reshaped(b, x, (x.type.size,)), element_indices(b, x, indices, axis))
