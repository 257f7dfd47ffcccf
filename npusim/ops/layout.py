"""Rearrangements and index tables that decompositions and frontends share."""

from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from npusim.ir import I32, Builder, DType, Value, require
from npusim.limits import MAX_TABLE_ENTRIES
from npusim.ops.idioms import reshaped, sliced

Extension = Literal["reflect", "symmetric", "edge", "wrap"]
BlockOrder = Literal["DCR", "CRD"]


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


def flexibly_reshaped(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    """One size may be -1, and takes what the others leave."""
    sizes = list(shape)
    if sizes.count(-1) == 1 and (others := -prod(sizes)) > 0:
        require(x.type.size % others == 0, f"{x.type} cannot take the shape {list(shape)}")
        sizes[sizes.index(-1)] = x.type.size // others
    return reshaped(b, x, sizes)


def squeezed(b: Builder, x: Value, axes: Sequence[int] | None = None) -> Value:
    """Without these axes of size 1, or by default all of them."""
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else axes_of(axes, x.rank)
    require(set(dropped) <= set(ones), f"the axes {dropped} of {x.type} do not all have size 1")
    return reshaped(b, x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueezed(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return reshaped(b, x, shape)


def tiled(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) == x.rank, f"{x.type} needs {x.rank} repeats, not {len(repeats)}")
    spaced, repeated = [], []
    for count, size in zip(repeats, x.shape):
        spaced += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    copies = broadcast(b, reshaped(b, x, spaced), repeated)
    return reshaped(b, copies, [count * size for count, size in zip(repeats, x.shape)])


def cropped(b: Builder, x: Value, box: Sequence[range]) -> Value:
    """The entries that a range of indices takes from each axis."""
    if list(box) == list(map(range, x.shape)):
        return x
    return b.slice(
        x,
        starts=[taken.start if taken else 0 for taken in box],
        sizes=[len(taken) for taken in box],
        steps=[taken.step if len(taken) > 1 else 1 for taken in box],
    )


def extended(b: Builder, x: Value, axis: int, before: int, after: int, mode: Extension) -> Value:
    """Pads one axis with its own entries, which `mode` chooses as NumPy's does."""
    if not (before or after):
        return x
    check_table(x.shape[axis] + before + after)
    return b.gather(x, table(b, np.pad(np.arange(x.shape[axis]), (before, after), mode), I32), axis=axis)


def running_sum(b: Builder, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    axis = axis_of(axis, x.rank)
    ordered = flipped(b, x, axis) if reverse else x
    sums = b.cumsum(padded(b, ordered, axis, 1, -1) if exclusive else ordered, axis=axis)
    return flipped(b, sums, axis) if reverse else sums


def depth_to_space(b: Builder, x: Value, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    """For `[N, C, H, W]`. The place in a block is the outer part of a channel's index (DCR) or the inner (CRD)."""
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    parts = (*block, channels) if mode == "DCR" else (channels, *block)
    perm = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = b.transpose(b.reshape(x, shape=(batch, *parts, height, width)), perm=perm)
    return b.reshape(moved, shape=(batch, channels, height * blocksize, width * blocksize))


def space_to_depth(b: Builder, x: Value, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = b.reshape(x, shape=(batch, channels, rows, blocksize, columns, blocksize))
    moved = b.transpose(blocks, perm=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(moved, shape=(batch, channels * blocksize**2, rows, columns))
