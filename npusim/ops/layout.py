"""Rearrangements and index tables that decompositions and frontends share."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from npusim.ir import Builder, DType, Value, require
from npusim.limits import MAX_TABLE_ENTRIES
from npusim.ops.idioms import reshaped, sliced


def check_table(entries: int) -> None:
    """To be called before computing a table whose size the model chooses."""
    require(
        entries <= MAX_TABLE_ENTRIES,
        f"tables of {entries:,} entries are past the limit of {MAX_TABLE_ENTRIES:,}",
    )


def table(b: Builder, values: ArrayLike, dtype: DType) -> Value:
    return b.constant(np.asarray(values).astype(dtype.numpy))


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from 0."""
    require(-rank <= axis < rank, f"{axis} is not an axis of a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    counted = [axis_of(axis, rank) for axis in axes]
    require(len(set(counted)) == len(counted), f"{list(axes)} names an axis twice")
    return counted


def transposed(b: Builder, x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == list(range(x.rank)) else b.transpose(x, perm=perm)


def broadcast(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else b.broadcast(x, shape=shape)


def as_scalar(b: Builder, x: Value) -> Value:
    require(x.type.size == 1, f"expected one number, not {x.type}")
    return reshaped(b, x, ())


def as_matrix(b: Builder, x: Value, axis: int) -> Value:
    """The axes before `axis` as rows, and the rest as columns."""
    return reshaped(b, x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return reshaped(b, vector, (vector.type.size, *[1] * (rank - 1 - axis_of(axis, rank))))


def flipped(b: Builder, x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return sliced(b, x, axis, size - 1, size, -1) if size > 1 else x


def split(b: Builder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    require(sum(sizes) == x.shape[axis], f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    parts, start = [], 0
    for size in sizes:
        parts.append(sliced(b, x, axis, start, size))
        start += size
    return parts


def joined(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Concatenates, leaving out parts that are empty along the axis."""
    axis = axis_of(axis, parts[0].rank)
    kept = [part for part in parts if part.rank <= axis or part.shape[axis]] or parts[:1]
    return b.concat(*kept, axis=axis) if len(kept) > 1 else kept[0]


def padded(b: Builder, x: Value, axis: int, before: int, after: int, fill: Value | float = 0) -> Value:
    """Adds entries that hold `fill` at the ends of one axis. A negative count removes entries."""
    size, value = x.shape[axis], fill if isinstance(fill, Value) else b.scalar(fill, x.dtype)
    total = size + before + after
    require(total >= 0, f"the padding removes more than the {size} entries of axis {axis}")
    start = min(max(-before, 0), size)
    kept = max(size + min(after, 0) - start, 0)
    head = min(max(before, 0), total)
    middle = x if kept == size else sliced(b, x, axis, start, kept)
    ends = [x.type.with_axis(axis, count).shape for count in (head, total - head - kept)]
    return joined(b, [b.broadcast(value, shape=ends[0]), middle, b.broadcast(value, shape=ends[1])], axis)
