"""Primitives that slide a window over `[batch, channels, ...]` with one to three spatial axes."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np

from npusim.ir import BOOL, F32, Array, DType, Op, Shape, TensorType, require
from npusim.ops.declare import FREE, Cost, primitive
from npusim.ops.matmul import exact_product, product_types
from npusim.ops.reductions import COMBINE, combining, identity
from npusim.ops.rules import check_start, require_fixed, split_start
from npusim.ops.tiling.rules import TiledAxes, TilingRule, Window, derived
from npusim.ops.tiling.tiles import Placement


def _positions(x: TensorType, window: Shape, strides: Shape, pads: Shape, dilations: Shape) -> Shape:
    """How many windows fit along each spatial axis."""
    count = x.rank - 2
    require(1 <= count <= 3, "expected a batch axis, a channel axis and one to three spatial axes")
    require(
        len(window) == len(strides) == len(dilations) == count and len(pads) == 2 * count,
        f"expected {count} window sizes, strides and dilations, and {2 * count} pads",
    )
    require(min(window + strides + dilations) >= 1, "window sizes, strides and dilations must be positive")
    require(min(pads) >= 0, "pads cannot be negative")
    require_fixed(x.shape[1:] + window + strides + pads + dilations, "a channel or spatial size")
    free = [x.shape[2 + i] + pads[i] + pads[count + i] - (window[i] - 1) * dilations[i] for i in range(count)]
    require(min(free) >= 1, "the window is larger than the padded input")
    return tuple(-(-space // stride) for space, stride in zip(free, strides))


def taps(op: Op, x: Array, window: Shape, fill: Any) -> Iterator[tuple[Shape, Array]]:
    """For each place in the window, the input that it sees from every output position."""
    pads, count = op.attrs["pads"], len(window)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:count], pads[count:])], constant_values=fill)
    axes = list(zip(op.attrs["dilations"], op.attrs["strides"], op.result.shape[2:]))
    for tap in product(*map(range, window)):
        seen = (slice(t * gap, t * gap + (n - 1) * step + 1, step) for t, (gap, step, n) in zip(tap, axes))
        yield tap, padded[(slice(None), slice(None), *seen)]


def _window_axes(op: Op, result: TiledAxes, window: Sequence[int]) -> TiledAxes:
    axes = zip(result[2:], window, op.attrs["strides"], op.attrs["dilations"], op.attrs["pads"])
    return tuple(
        derived(axis, stride=stride, span=(size - 1) * gap + 1, offset=-pad)
        for axis, size, stride, gap, pad in axes
    )


def _tile_pads(op: Op, tile: Placement) -> dict[str, Any]:
    """A tile is padded only where its windows reach past the edge of the whole input."""
    x, pads = op.operands[0], list(op.attrs["pads"])
    for index, held in enumerate(tile.shape(x)[2:]):
        if (wanted := tile.reach(x, 2 + index)) is not None:
            pads[index] = min(max(-wanted.start, 0), len(wanted))
            pads[index + x.rank - 2] = len(wanted) - held - pads[index]
    return {"pads": pads}


def _conv_type(
    x: TensorType,
    w: TensorType,
    fill: TensorType | None = None,
    start: TensorType | None = None,
    *,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    groups: int = 1,
    acc: DType = F32,
    to: DType | None = None,
    raw: bool = False,
    resume: bool = False,
) -> TensorType:
    fill, start = split_start([type for type in (fill, start) if type], resume)
    require(not (x.quantised or w.quantised), "expected float or integer operands")
    require(not x.is_float or w.dtype is x.dtype, "expected operands of one dtype; add a cast")
    require(fill in (None, x.with_shape(())), "fill must be a scalar of x's dtype")
    positions = _positions(x, w.shape[2:], strides, pads, dilations)
    require(groups >= 1 and w.shape[0] % groups == 0, f"the filters do not divide into {groups} groups")
    require(w.shape[1] * groups == x.shape[1], f"the filters expect {w.shape[1] * groups} input channels")
    shape = (x.shape[0], w.shape[0], *positions)
    accumulator, result = product_types(x, w, acc, to)
    check_start(start, resume, TensorType(shape, accumulator))
    return TensorType(shape, accumulator if raw else result)


def _conv_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    (count, depth, *window), filters, channels = op.operands[1].shape, result[1], summed
    if op.attrs["groups"] > 1:
        channels = derived(filters, per=count // op.attrs["groups"], stride=depth, span=depth)
        filters = filters if channels else None
    return [
        (result[0], channels, *_window_axes(op, result, window)),
        (filters, summed, *[None] * len(window)),
    ]


def _conv_tile(op: Op, tile: Placement) -> dict[str, Any]:
    channels = tile.shape(op.operands[0])[1]
    groups = channels // op.operands[1].shape[1] if op.attrs["groups"] > 1 and channels else 1
    return {**_tile_pads(op, tile), "groups": groups}


@primitive(
    "conv",
    "matrix",
    _conv_type,
    tiling=TilingRule(
        _conv_axes,
        _conv_tile,
        summed=lambda op: (op.operands[0].shape[1], 16) if op.attrs["groups"] == 1 else None,
        names=lambda rank: ["b", "n", *"zyx"[5 - rank :]] if 3 <= rank <= 5 else [],
    ),
    cost=FREE,
    macs=lambda op, shapes: prod(shapes[0]) * prod(shapes[2][1:]),
    **combining(lambda op: ("sum", prod(op.operands[1].shape[1:]) + 1, op.attrs["acc"])),
)
def _conv(op: Op, x: Array, w: Array, *rest: Array) -> Any:
    """Cross-correlates `x` with filters `w` of shape `[outputs, channels / groups, ...]`, in the dtypes of
    `matmul`. `pads` lists the padding before each spatial axis, then after each. It holds `fill`, or 0."""
    fill, start = split_start(rest, op.attrs["resume"])
    groups, shape = op.attrs["groups"], op.result.shape
    total = np.zeros(shape, x.dtype) if start is None else start.copy()
    for tap, seen in taps(op, x, w.shape[2:], 0 if fill is None else fill):
        filters = w.T[tap[::-1]].T.reshape(groups, len(w) // groups, w.shape[1])
        columns = seen.reshape(len(x), groups, w.shape[1], np.prod(shape[2:]))
        total += exact_product(filters, columns).reshape(shape)
    return total


def _pool_type(
    x: TensorType,
    *,
    kind: Literal["max", "sum"],
    window: Shape,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
) -> TensorType:
    require(x.dtype is not BOOL and x.dtype.bits > 4, "expected a numeric tensor")
    return x.with_shape((*x.shape[:2], *_positions(x, window, strides, pads, dilations)))


@primitive(
    "pool",
    "reduction",
    _pool_type,
    tiling=TilingRule(lambda op, x, _: [(*x[:2], *_window_axes(op, x, op.attrs["window"]))], _tile_pads),
    cost=Cost("simple", lambda op: (op.result, prod(op.attrs["window"]))),
    **combining(lambda op: (op.attrs["kind"], prod(op.attrs["window"]), F32)),
)
def _pool(op: Op, x: Array) -> Any:
    """The maximum or the sum of each window, placed as for `conv`. Padding takes no part."""
    initial = identity(op.attrs["kind"], op.result.dtype)
    total = np.full(op.result.shape, initial, x.dtype)
    for _, seen in taps(op, x, op.attrs["window"], initial):
        total = COMBINE[op.attrs["kind"]](total, seen)
    return total
