"""A builder for formats whose images have their channels last, where the IR's windows have them first.

A converter writes each op in the file's own layout, with `channels_first` and `channels_last` around a window. The
builder moves every transpose behind the ops that can do without it, until it meets its inverse. So a run of
convolutions, with all that lies between them, is transposed only at its ends.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import add, mul
from typing import Any, NamedTuple

from npusim.frontends.builder import ImportBuilder
from npusim.ir import Axes, Axis, Builder, Op, Shape, Value, definition
from npusim.ir.builder import Operand
from npusim.ir.traits import is_elementwise
from npusim.ops.idioms import reshaped
from npusim.ops.layout import padded

_MUCH_SMALLER = 8  # an operand that is this many times smaller is transposed to suit the others


class _View(NamedTuple):
    """Axis `i` of a value is axis `perm[i]` of the tensor that holds it."""

    held: Value
    perm: Shape

    def then(self, perm: Sequence[int]) -> "_View":
        return _View(self.held, tuple(self.perm[axis] for axis in perm))

    @property
    def is_free(self) -> bool:
        """Whether it moves only axes of size 1."""
        moved = [axis for axis in self.perm if self.held.shape[axis] != 1]
        return moved == sorted(moved)


class _Padded(NamedTuple):
    image: Value
    pads: Sequence[int]  # as `conv` lists them
    fill: float


def _inverse(perm: Sequence[int]) -> Shape:
    return tuple(map(list(perm).index, range(len(perm))))


def _to_first(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


class ChannelsLastBuilder(ImportBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._views: dict[Value, _View] = {}
        self._made: dict[_View, Value] = {}
        self._labelled: set[Value] = set()
        self._padded: dict[Value, _Padded] = {}

    def channels_first(self, x: Value) -> Value:
        """`[N, ..., C]` as `[N, C, ...]`. It also turns filters `[M, ..., C]` into those of `conv`."""
        return self.transpose(x, perm=_to_first(x.rank))

    def channels_last(self, x: Value) -> Value:
        return self.transpose(x, perm=_inverse(_to_first(x.rank)))

    def holds_channels_first(self, x: Value) -> bool:
        """Whether `channels_first` is free, and reading `x` as it is written is not."""
        view = self._view(x)
        return x.rank > 2 and not view.is_free and view.then(_to_first(x.rank)).is_free

    def unordered(self, x: Value) -> Value:
        """`x` with the axes after its first in any order, for a use that ignores their order."""
        held, perm = self._view(x)
        return x if perm[0] else held

    def padded(self, x: Value, pairs: Sequence[tuple[int, int]], fill: Value) -> Value:
        """With entries of `fill` before and after each axis."""
        y = x
        for axis, counts in enumerate(pairs):
            y = padded(self, y, axis, *counts, fill)
        is_spatial = x.rank > 2 and y is not x and pairs[0] == pairs[-1] == (0, 0)
        if is_spatial and (held := fill.small()) is not None:
            before, after = zip(*pairs[1:-1])
            self._padded[y] = _Padded(x, (*before, *after), held.item())
        return y

    def unpadded(self, x: Value, zero: float | None, pads: Sequence[int]) -> tuple[Value, Sequence[int]]:
        """An image without the `zero`s that were put around it, and the pads of a convolution that adds them."""
        source = self._padded.get(x)
        if source is None or source.fill != zero:
            return x, pads
        return source.image, list(map(add, pads, source.pads))

    def in_held_order(self, rows: Value, weights: Value) -> tuple[Value, Value]:
        """Matrices `[M, K]` and `[N, K]` with the same product. Where the rows are flattened images, their
        elements stay in the order in which they are held, and constant weights are reordered instead."""
        image = rows
        while image not in self._views and image.producer and image.producer.kind == "reshape":
            image = image.producer.operands[0]
        held, perm = self._view(image)
        if image is held or self.varies(weights) or perm[0] or image.shape[0] != rows.shape[0]:
            return rows, weights
        filters = self.transpose(
            reshaped(self, weights, (weights.shape[0], *image.shape[1:])), perm=_inverse(perm)
        )
        return reshaped(self, held, rows.shape), reshaped(self, filters, weights.shape)

    def label(self, x: Value, name: str, scale: tuple[float, int] | None = None) -> None:
        """Names a result after the file's tensor. What holds it in another order of axes gets that order too."""
        held, perm = self._view(x)
        names = {held: f"{name}:{''.join(map(str, _inverse(perm)))}", x: name}
        for value in names.keys() - self._labelled:
            self._labelled.add(value)
            if value.producer:
                value.name = names[value]
            if scale:
                self.scales[value] = scale

    def op(self, kind: str, /, *operands: Operand, **attrs: Any) -> Value:
        if kind == "transpose" or any(x in self._views for x in operands):
            trial = Builder()  # so that a refusal speaks of the file's own shapes
            trial.op(kind, *operands, **attrs)
            if result := self._sunk(trial.ops[0]):
                return result
        return super().op(kind, *operands, **attrs)

    def _view(self, x: Value) -> _View:
        return self._views.get(x) or _View(x, tuple(range(x.rank)))

    def _transposed(self, x: Value, perm: Sequence[int]) -> Value:
        """It broadcasts `x` to the rank of `perm` first."""
        if x.rank == 0:
            return x
        view = self._view(reshaped(self, x, (1,) * (len(perm) - x.rank) + x.shape)).then(perm)
        if view.perm == tuple(range(len(perm))):
            return view.held
        if view not in self._made:
            self._made[view] = self._materialised(view)
        return self._made[view]

    def _materialised(self, view: _View) -> Value:
        held, perm = view
        shape, producer = tuple(held.shape[axis] for axis in perm), held.producer
        if producer and not self.varies(held):
            # Constants can be reordered for nothing, also under the op that spreads or dequantises them.
            if producer.kind == "broadcast":
                return self.broadcast(self._transposed(producer.operands[0], perm), shape=shape)
            if is_elementwise(producer) and all(x.recipe for x in producer.operands):
                return self.op(
                    producer.kind, *(self._transposed(x, perm) for x in producer.operands), **producer.attrs
                )
        result = (
            super().op("reshape", held, shape=shape)
            if view.is_free
            else super().op("transpose", held, perm=perm)
        )
        if self.varies(held):
            self._views[result] = view
        return result

    def _sunk(self, op: Op) -> Value | None:
        """The result of an op, computed before the transposes of its operands, if that adds no others."""
        first, rank = op.operands[0], op.result.rank
        if op.kind == "transpose":
            return self._transposed(first, op.attrs["perm"])
        if op.kind == "reshape":
            return self._regrouped(first, op.result.shape)
        laid_out = op.operands[:1] if op.kind == "gather" else op.operands
        leads = [x for x in laid_out if x in self._views and x.rank == rank]
        if not leads or (op.kind == "gather" and op.operands[1].rank != 1):
            return None
        lead = max(leads, key=lambda x: (x.type.size, not self._views[x].is_free))
        perm = self._views[lead].perm
        back, attrs = _inverse(perm), _permuted(op, perm)
        if attrs is None or not all(self._is_at_hand(x, back, lead.type.size) for x in laid_out):
            return None
        operands = [self._transposed(x, back) for x in laid_out]
        return self._transposed(super().op(op.kind, *operands, *op.operands[len(operands) :], **attrs), perm)

    def _is_at_hand(self, x: Value, perm: Shape, size: int) -> bool:
        if x.rank == 0 or not self.varies(x) or x.type.size * _MUCH_SMALLER <= size:
            return True
        view = self._view(reshaped(self, x, (1,) * (len(perm) - x.rank) + x.shape)).then(perm)
        return view.is_free or view in self._made

    def _regrouped(self, x: Value, shape: Shape) -> Value | None:
        """A reshape before the transpose, if it merges no axes that the transpose parts."""
        held, perm = view = self._views[x]
        if view.is_free or not x.type.size:
            return reshaped(self, held, shape)
        proper = [axis for axis, size in enumerate(held.shape) if size != 1]
        runs: list[list[int]] = []  # of axes that are neighbours in both orders
        for place in (proper.index(axis) for axis in perm if axis in proper):
            if not runs or runs[-1][-1] + 1 != place:
                runs.append([])
            runs[-1].append(place)
        places, ends = [], [*accumulate((prod(held.shape[proper[at]] for at in run) for run in runs), mul)]
        if not set(ends) <= {prod(shape[:axis]) for axis in range(len(shape) + 1)}:
            return None
        for axis in range(len(shape)):
            reached = prod(shape[: axis + 1])
            places.append(
                next(run[0] for run, end in zip(runs, ends) if reached <= end) if reached > 1 else -1
            )
        order = sorted(range(len(shape)), key=places.__getitem__)
        return self._transposed(reshaped(self, held, [shape[axis] for axis in order]), _inverse(order))


def _permuted(op: Op, perm: Shape) -> dict[str, Any] | None:
    """The attributes for operands whose axis `perm[i]` is now axis `i`, if the op treats all axes alike."""
    if op.kind in ("slice", "broadcast"):
        return {name: [entries[axis] for axis in _inverse(perm)] for name, entries in op.attrs.items()}
    kinds = definition(op.kind).rule.__annotations__
    moved: dict[str, Any] = {name: perm[axis] for name, axis in op.attrs.items() if kinds.get(name) == Axis}
    moved |= {
        name: [perm[axis] for axis in axes] for name, axes in op.attrs.items() if kinds.get(name) == Axes
    }
    return {**op.attrs, **moved} if moved or is_elementwise(op) else None
