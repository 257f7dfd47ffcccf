"""Ops that rearrange elements in a way that is known at import."""

from math import prod
from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import I32, Value, require
from npusim.ops import layout
from npusim.ops.elements import places
from npusim.ops.idioms import reshaped
from npusim.ops.layout import as_matrix, as_scalar, axes_of, axis_of, broadcast, transposed
from npusim.ops.rules import broadcast_shapes


@converts("Reshape")
def reshape(b: NodeBuilder, x: Value, shape: Ints, *, allowzero: bool = False) -> Value:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    if sizes.count(-1) == 1 and (others := -prod(sizes)) > 0:
        require(x.type.size % others == 0, f"{x.type} cannot take the shape {list(shape)}")
        sizes[sizes.index(-1)] = x.type.size // others
    return reshaped(b, x, sizes)


@converts("Flatten")
def flatten(b: NodeBuilder, x: Value, *, axis: int = 1) -> Value:
    return as_matrix(b, x, axis if axis == x.rank else axis_of(axis, x.rank))


@converts("Squeeze")
def squeeze(b: NodeBuilder, x: Value, axes: Ints | None = None) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else axes_of(axes, x.rank)
    require(set(dropped) <= set(ones), f"the axes {dropped} of {x.type} do not all have size 1")
    return reshaped(b, x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(b: NodeBuilder, x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return reshaped(b, x, shape)


@converts("Transpose")
def transpose(b: NodeBuilder, x: Value, *, perm: Ints | None = None) -> Value:
    return transposed(b, x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(b: NodeBuilder, x: Value, shape: Ints) -> Value:
    return broadcast(b, x, broadcast_shapes(x.shape, shape))


@converts("Tile")
def tile(b: NodeBuilder, x: Value, repeats: Ints) -> Value:
    require(len(repeats) == x.rank, f"{x.type} needs {x.rank} repeats, not {len(repeats)}")
    spaced, repeated = [], []
    for count, size in zip(repeats, x.shape):
        spaced += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    copies = broadcast(b, reshaped(b, x, spaced), repeated)
    return reshaped(b, copies, [count * size for count, size in zip(repeats, x.shape)])


@converts("Concat")
def concat(b: NodeBuilder, first: Value, *rest: Value, axis: int) -> Value:
    return layout.joined(b, (first, *rest), axis)


@converts("Split")
def split(
    b: NodeBuilder, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = axis_of(axis, x.rank), len(b.outputs)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count} outputs")
    if not split:
        size = x.shape[axis]
        each = -(-size // count)
        split = tuple(min(each, max(size - part * each, 0)) for part in range(count))
    require(len(split) == count, f"it has {len(split)} sizes for {count} outputs")
    return layout.split(b, x, axis, split)


@converts("Slice")
def slice_(
    b: NodeBuilder, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    whole = [range(size) for size in x.shape]
    box = whole.copy()
    axes = tuple(axes_of(range(len(starts)) if axes is None else axes, x.rank))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        # Going backwards from before the first entry, ONNX starts at that entry and Python takes nothing.
        box[axis] = whole[axis][max(start, -x.shape[axis]) : end : step]
    if box == whole:
        return x
    return b.slice(
        x,
        starts=[taken.start if taken else 0 for taken in box],
        sizes=[len(taken) for taken in box],
        steps=[taken.step if len(taken) > 1 else 1 for taken in box],
    )


@converts("Pad")
def pad(
    b: NodeBuilder,
    x: Value,
    pads: Ints,
    fill: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Value:
    axes = tuple(axes_of(range(x.rank) if axes is None else axes, x.rank))
    require(len(pads) == 2 * len(axes), f"expected {2 * len(axes)} pads, not {len(pads)}")
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        if mode == "constant":
            x = layout.padded(
                b, x, axis, before, after, as_scalar(b, fill) if fill and fill.type.size else value
            )
            continue
        x = layout.padded(b, x, axis, min(before, 0), min(after, 0))
        added = max(before, 0), max(after, 0)
        if any(added):
            b.reserve(x.shape[axis] + sum(added))
            x = b.gather(x, b.table(np.pad(np.arange(x.shape[axis]), added, mode), I32), axis=axis)
    return x


@converts("DepthToSpace")
def depth_to_space(b: NodeBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    parts = (*block, channels) if mode == "DCR" else (channels, *block)
    perm = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = b.transpose(b.reshape(x, shape=(batch, *parts, height, width)), perm=perm)
    return b.reshape(moved, shape=(batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(b: NodeBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = b.reshape(x, shape=(batch, channels, rows, blocksize, columns, blocksize))
    moved = b.transpose(blocks, perm=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(moved, shape=(batch, channels * blocksize**2, rows, columns))


@converts("Trilu")
def trilu(b: NodeBuilder, x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    rows, columns = (places(b, x.shape, axis) for axis in (-2, -1))
    above = b.sub(columns, rows)
    diagonal = 0 if k is None else as_scalar(b, k)
    return b.select(b.le(diagonal, above) if upper else b.le(above, diagonal), x, 0)
