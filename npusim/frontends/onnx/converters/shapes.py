"""Ops that rearrange elements in a way that is known at import."""

from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import Value, require
from npusim.ops import layout
from npusim.ops.elements import places
from npusim.ops.layout import as_matrix, as_scalar, axes_of, axis_of, broadcast, transposed
from npusim.ops.rules import broadcast_shapes


@converts("Reshape")
def reshape(b: NodeBuilder, x: Value, shape: Ints, *, allowzero: bool = False) -> Value:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    return layout.flexibly_reshaped(b, x, sizes)


@converts("Flatten")
def flatten(b: NodeBuilder, x: Value, *, axis: int = 1) -> Value:
    return as_matrix(b, x, axis if axis == x.rank else axis_of(axis, x.rank))


@converts("Squeeze")
def squeeze(b: NodeBuilder, x: Value, axes: Ints | None = None) -> Value:
    return layout.squeezed(b, x, axes)


@converts("Unsqueeze")
def unsqueeze(b: NodeBuilder, x: Value, axes: Ints) -> Value:
    return layout.unsqueezed(b, x, axes)


@converts("Transpose")
def transpose(b: NodeBuilder, x: Value, *, perm: Ints | None = None) -> Value:
    return transposed(b, x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(b: NodeBuilder, x: Value, shape: Ints) -> Value:
    return broadcast(b, x, broadcast_shapes(x.shape, shape))


@converts("Tile")
def tile(b: NodeBuilder, x: Value, repeats: Ints) -> Value:
    return layout.tiled(b, x, repeats)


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
    return layout.cropped(b, x, box)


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
            x = layout.extended(b, x, axis, *added, mode)
    return x


@converts("DepthToSpace")
def depth_to_space(b: NodeBuilder, x: Value, *, blocksize: int, mode: layout.BlockOrder = "DCR") -> Value:
    return layout.depth_to_space(b, x, blocksize, mode)


@converts("SpaceToDepth")
def space_to_depth(b: NodeBuilder, x: Value, *, blocksize: int, mode: layout.BlockOrder = "DCR") -> Value:
    return layout.space_to_depth(b, x, blocksize, mode)


@converts("Trilu")
def trilu(b: NodeBuilder, x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    rows, columns = (places(b, x.shape, axis) for axis in (-2, -1))
    above = b.sub(columns, rows)
    diagonal = 0 if k is None else as_scalar(b, k)
    return b.select(b.le(diagonal, above) if upper else b.le(above, diagonal), x, 0)
