"""The terms in which a primitive says which part of its operands a tile of its result needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from npusim.ir import Op, Value, definition

if TYPE_CHECKING:
    from npusim.ops.tiling.tiles import Placement


class Window(NamedTuple):
    """How an axis follows a dimension. Every `per` steps of the dimension need `span` entries of
    the axis, which lie `stride` further on than the last ones. The defaults follow it one to one."""

    dim: str
    per: int = 1
    stride: int = 1
    span: int = 1
    offset: int = 0

    @property
    def plain(self) -> bool:
        return self == Window(self.dim)

    def cover(self, tile: range) -> range:
        """The entries that a tile needs. With padding they reach past the ends of the axis."""
        first, last = tile.start // self.per, (tile.stop - 1) // self.per
        return range(first * self.stride + self.offset, last * self.stride + self.offset + self.span)


TiledAxes = tuple[Window | None, ...]
"""For each axis of a tensor, what it follows. None means that every tile needs all of it."""


class TilingRule(NamedTuple):
    operands: Callable[[Op, TiledAxes, Window | None], list[TiledAxes]]
    """The axes of each operand, given those of the result and of the dimension that is summed over.
    It drops a dimension that it cannot follow, and may leave out a last scalar and an accumulator."""
    attrs: Callable[[Op, "Placement"], dict[str, Any]] = lambda op, tile: {}
    """The attributes that depend on the size of a tile, or on where it lies."""
    summed: Callable[[Op], tuple[int, int] | None] | None = None
    """The length of the sum that the op can stop and resume, and what its tiles are multiples of."""
    names: Callable[[int], list[str]] = lambda rank: []
    """What tile programs call the axes of a result of some rank."""
    repeats: bool = False
    """Whether a tile is right wherever it lies along an axis that no operand follows."""


def rule_of(op: Op) -> TilingRule:
    rule = definition(op.kind).tiling
    assert rule
    return rule


def operand_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    axes = rule_of(op).operands(op, result, summed)
    return axes + [result if operand.rank else () for operand in op.operands[len(axes) :]]


def followed(op: Op, result: TiledAxes) -> TiledAxes:
    """The axes of the result along which the op can be tiled, with None for the others."""
    needed = {axis.dim for axes in operand_axes(op, result, None) for axis in axes if axis}
    return result if rule_of(op).repeats else tuple(x if x and x.dim in needed else None for x in result)


def aligned(operand: Value, result: TiledAxes, rank: int | None = None) -> TiledAxes:
    """The first `rank` axes of an operand, lined up with the last of `result` as NumPy does."""
    shape = operand.shape[:rank]
    return tuple(None if size == 1 else axis for size, axis in zip(shape, result[len(result) - len(shape) :]))


def derived(axis: Window | None, **how: int) -> Window | None:
    return Window(axis.dim, **how) if axis and axis.plain else None


def across(op: Op, result: TiledAxes, summed: Window | None) -> TiledAxes:
    """The result's axes, but for the one that the op works along."""
    return (*result[: op.attrs["axis"]], summed, *result[op.attrs["axis"] + 1 :])


UNTILED = TilingRule(lambda op, result, summed: [(None,) * x.rank for x in op.operands])
BY_ELEMENT = TilingRule(lambda op, result, summed: [aligned(x, result) for x in op.operands])
ACROSS_AXIS = TilingRule(lambda op, result, summed: [across(op, result, summed)] * len(op.operands))
