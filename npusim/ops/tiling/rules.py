"""For each primitive: which part of its operands does a part of its result need?"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from npusim.ir import Op, Value, definition

MATRIX_KINDS = ("matmul", "conv", "attention")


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


Axes = tuple[Window | None, ...]
"""For each axis of a tensor, what it follows. None means that every tile needs all of it."""


def operand_axes(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    """The axes of each operand, given those of the result and of the dimension that is summed over.

    A rule drops a dimension that it cannot follow, which tells the caller not to cut there.
    """
    if op.kind == "dequantize" or definition(op.kind).family == "elementwise":
        return [_broadcast(operand, result) for operand in op.operands]
    if op.kind not in _RULES:
        return [_whole(operand) for operand in op.operands]
    axes = _RULES[op.kind](op, result, summed)
    # The optional operands that a rule leaves out: a conv's scalar fill, and an accumulator.
    return axes + [result if operand.rank else () for operand in op.operands[len(axes) :]]


def followed(op: Op, result: Axes) -> Axes:
    """The axes of the result along which the op can be cut, with None for the others."""
    if op.kind == "broadcast":
        return result
    needed = {axis.dim for axes in operand_axes(op, result, None) for axis in axes if axis}
    return tuple(axis if axis and axis.dim in needed else None for axis in result)


def summed_size(op: Op) -> tuple[int, int] | None:
    """The length of the sum that an op can stop and resume, and what cuts in it are multiples of."""
    if op.attrs.get("raw", True) or op.attrs["resume"]:
        return None
    first, *rest = op.operands
    if op.kind == "reduce":
        return first.shape[op.attrs["axis"]], 16 if op.attrs["axis"] == first.rank - 1 else 1
    if op.kind == "conv":
        return (first.shape[1], 16) if op.attrs["groups"] == 1 else None
    if op.kind == "attention":
        return (rest[0].shape[2], op.attrs["key_block"]) if op.attrs["key_block"] else None
    if first.type.quantised and (rest[0].type.format.group, rest[0].type.format.zero) == (None, "offset"):
        return None  # the offset multiplies the sum of a whole row
    return first.shape[-1], 1


def _whole(value: Value) -> Axes:
    return (None,) * value.rank


def _broadcast(operand: Value, result: Axes, rank: int | None = None) -> Axes:
    """The first `rank` axes of an operand, lined up with the last of `result` as NumPy does."""
    shape = operand.shape[:rank]
    return tuple(None if size == 1 else axis for size, axis in zip(shape, result[len(result) - len(shape) :]))


def _with(axes: Axes, index: int, axis: Window | None) -> Axes:
    return (*axes[:index], axis, *axes[index + 1 :])


def _derived(axis: Window | None, **how: int) -> Window | None:
    return Window(axis.dim, **how) if axis and axis.plain else None


def _along(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    operands = op.operands if op.kind == "concat" else op.operands[:1]
    return [_with(result, op.attrs["axis"], summed) for _ in operands]


def _quantize(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    return [result if op.attrs["format"].group else (*result[:-1], None)]


def _transpose(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    perm = op.attrs["perm"]
    return [tuple(result[perm.index(axis)] for axis in range(len(perm)))]


def _slice(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    axes = zip(result, op.operands[0].shape, op.attrs["sizes"], op.attrs["steps"])
    return [tuple(axis if (size, step) == (held, 1) else None for axis, held, size, step in axes)]


def _reshape(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    """Only an axis that the reshape leaves alone can be cut."""
    new, old = op.result.shape, op.operands[0].shape
    kept = {(prod(new[:index]), size): result[index] for index, size in enumerate(new)}
    return [tuple(kept.get((prod(old[:index]), size)) for index, size in enumerate(old))]


def _matmul(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    (a, b), (m, n) = op.operands[:2], result[-2:]
    weights = (n, summed) if op.attrs["transpose_b"] else (summed, n)
    return [(*_broadcast(a, result[:-2], -2), m, summed), (*_broadcast(b, result[:-2], -2), *weights)]


def _positions(op: Op, result: Axes, window: tuple[int, ...]) -> Axes:
    axes = zip(result[2:], window, op.attrs["strides"], op.attrs["dilations"], op.attrs["pads"])
    return tuple(
        _derived(axis, stride=stride, span=(taps - 1) * gap + 1, offset=-pad)
        for axis, taps, stride, gap, pad in axes
    )


def _pool(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    return [(*result[:2], *_positions(op, result, op.attrs["window"]))]


def _conv(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    (count, depth, *window), filters, channels = op.operands[1].shape, result[1], summed
    if op.attrs["groups"] > 1:
        channels = _derived(filters, per=count // op.attrs["groups"], stride=depth, span=depth)
        filters = filters if channels else None
    positions = _positions(op, result, tuple(window))
    return [(result[0], channels, *positions), (filters, summed, *[None] * len(window))]


def _attention(op: Op, result: Axes, summed: Window | None) -> list[Axes]:
    q, k = op.operands[:2]
    batch, heads, rows, _ = result
    shared = _derived(heads, per=q.shape[1] // k.shape[1])
    scores = (batch, heads if shared else None, rows, summed)
    keys = (batch, shared, summed, None)
    queries = _with(scores, 3, None)
    resumed = op.attrs["resume"]
    masks = [_broadcast(mask, scores) for mask in op.operands[3 : len(op.operands) - resumed]]
    return [queries, keys, keys, *masks, *[queries] * resumed]


_RULES: dict[str, Callable[[Op, Axes, Window | None], list[Axes]]] = {
    "attention": _attention,
    "broadcast": lambda op, result, summed: [_broadcast(op.operands[0], result)],
    "concat": _along,
    "conv": _conv,
    "cumsum": _along,
    "matmul": _matmul,
    "pool": _pool,
    "quantize": _quantize,
    "reduce": _along,
    "reshape": _reshape,
    "slice": _slice,
    "sort": _along,
    "transpose": _transpose,
}
