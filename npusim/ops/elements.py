"""Indexing with a coordinate for each axis, as indexing into the flattened tensor."""

from collections.abc import Sequence
from math import prod

from npusim.ir import I32, I64, Axis, Builder, Shape, Value, require
from npusim.ops.declare import composite
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import along, axis_of, broadcast, unsqueezed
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


def gathered(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    single = indices.small() if indices.type.size == 1 and indices.dtype in (I32, I64) else None
    if single is None or not -x.shape[axis] <= single.item() < x.shape[axis]:
        return b.gather(x, indices, axis=axis)
    # One known index is a view.
    entry = sliced(b, x, axis, single.item() % x.shape[axis], 1)
    return reshaped(b, entry, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def indexed_rows(b: Builder, x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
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


@composite
def one_hot(b: Builder, x: Value, off: Value, on: Value, *, depth: int, axis: int = -1) -> Value:
    """Adds an `axis` of `depth` entries, which hold `on` at the index in `x` and `off` elsewhere."""
    require(x.dtype in (I32, I64), "expected i32 or i64 indices")
    spread = unsqueezed(b, x, [axis])
    return b.select(b.eq(spread, along(b, b.iota(size=depth, to=x.dtype), axis, spread.rank)), on, off)


def reversed_prefixes(b: Builder, x: Value, lengths: Value, time: int, batch: int) -> Value:
    """Reverses the first `lengths` entries along `time`, which has a length for each entry along `batch`."""
    require(lengths.shape == (x.shape[batch],), f"expected {x.shape[batch]} lengths, not {lengths.type}")
    steps, ends = places(b, x.shape, time), along(b, b.convert(lengths, I64), batch, x.rank)
    sources = b.select(b.lt(steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.gather_elements(x, broadcast(b, sources, x.shape), axis=time)
