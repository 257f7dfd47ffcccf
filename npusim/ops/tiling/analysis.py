"""The dimensions along which an op can be tiled, derived from the primitives inside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Box, Builder, Extent, Graph, Op, Value, decomposition, definition, inline
from npusim.ir.traits import is_matrix
from npusim.ops.tiling.rules import TiledAxes, Window, followed, operand_axes, rule_of

SUMMED = "k"
"""The dimension that is summed over. Its tiles run in order, each from the last one's accumulator."""

Ranges = Mapping[str, range]
"""A tile: its part of each dimension that is tiled. It spans the others whole."""


def valid_size(size: int, extents: Mapping[str, int]) -> int:
    return extents[size.name] if isinstance(size, Extent) else size


def visible_keys(attention: Op, start: Any, stop: Any, extents: Mapping[str, int]) -> tuple[Any, Any]:
    """The first key that the queries from `start` to `stop` see, and the end of them. Arrays work too.

    At least one key counts as visible, since a tile must run even to write zeros.
    """
    queries, keys = (valid_size(operand.shape[2], extents) for operand in attention.operands[:2])
    attrs = attention.attrs
    place = keys - queries + attrs["shift"]
    first = np.minimum(np.maximum(start + place - attrs["window"] + 1, 0), keys - 1) if attrs["window"] else 0
    return first, np.maximum(first + 1, np.minimum(stop + place, keys)) if attrs["causal"] else keys


@dataclass(frozen=True)
class Dim:
    size: int
    unit: int = 1
    """Tiles start at multiples of this."""
    shared: int = 1
    """So many neighbours share an operand, as heads share keys. A tile holds whole runs, or part of one."""

    def allows(self, step: int) -> bool:
        in_runs = step % self.shared == 0 or self.shared % step == 0
        return step >= int(self.size) or (step % self.unit == 0 and in_runs)


class Tiling:
    """An op as a flat graph of primitives, and how each axis in it follows the op's dimensions.

    The dimensions are the axes of the largest result, and at most one sum. Starting from the
    results, each primitive says what it needs of its operands. A dimension is given up when a
    primitive cannot follow it, or when two of them want different parts of one value.
    """

    def __init__(self, op: Op) -> None:
        self.composites: list[tuple[str, Sequence[Op]]] = []
        """The composites that were flattened, inner ones first, each with its primitives."""
        self.own_arithmetic: dict[Op, tuple[Op, Sequence[Value], Sequence[Op]]] = {}
        """Those with bits of their own, by their last primitive: each with its operands and all its primitives."""
        self.graph = self._flatten(op)
        self.matrix_ops = list(filter(is_matrix, self.graph.ops))
        summing = self.matrix_ops or [inner for inner in self.graph.ops if rule_of(inner).summed]
        self.anchor = summing[0] if len(summing) == 1 else None
        """The op whose sum may be tiled."""
        self.dims = self._candidates()
        self.axes: dict[Value, TiledAxes] = {}
        while lost := self._propagate():
            self.dims = {name: dim for name, dim in self.dims.items() if name not in lost}
        self._align()
        self.accumulator: Value | None = None
        """What the anchor hands from one tile of its sum to the next."""
        if self.anchor and SUMMED in self.dims:
            attrs = {**self.anchor.attrs, "raw": True}
            self.accumulator = Builder().emit(self.anchor.kind, self.anchor.operands, attrs).result
            self.axes[self.accumulator] = self.axes[self.anchor.result]

    @cached_property
    def windows(self) -> dict[str, list[tuple[Window, int]]]:
        """For each dimension, the distinct ways in which axes follow it, each with that axis's size."""
        found: dict[str, dict[tuple[Window, int], None]] = {dim: {} for dim in self.dims}
        for value, axes in self.axes.items():
            for size, axis in zip(value.shape, axes):
                if axis:
                    found[axis.dim][axis, size] = None
        return {dim: list(pairs) for dim, pairs in found.items()}

    def dims_of(self, value: Value) -> frozenset[str]:
        return frozenset(axis.dim for axis in self.axes[value] if axis)

    def check_step(self, name: str, step: int) -> None:
        if not (dim := self.dims[name]).allows(step):
            sharing = f", and a multiple or a divisor of {dim.shared}" if dim.shared > 1 else ""
            raise NpusimError(f"a step along {name} must be a multiple of {dim.unit}{sharing}, not {step}")

    def box(self, value: Value, ranges: Ranges, extents: Mapping[str, int]) -> Box:
        """The part of a value that belongs to a tile."""
        box = []
        for size, axis in zip(value.shape, self.axes[value]):
            size = valid_size(size, extents)
            part = axis.cover(ranges[axis.dim]) if axis and axis.dim in ranges else range(size)
            box.append(range(min(max(part.start, 0), size), min(max(part.stop, 0), size)))
        return tuple(box)

    @property
    def band(self) -> Op | None:
        """The anchor, if it is an attention whose keys are tiled and whose queries see only some."""
        attrs = self.anchor.attrs if self.anchor and SUMMED in self.dims else {}
        return self.anchor if attrs.get("causal") or attrs.get("window") else None

    @property
    def band_dim(self) -> str | None:
        """The dimension of that attention's queries."""
        rows = self.axes[self.band.result][2] if self.band else None
        return rows.dim if rows else None

    def needed(self, dim: str, ranges: Ranges, extents: Mapping[str, int]) -> range:
        """The part of a dimension that matters to a tile: all of it, but for keys that it cannot see."""
        if dim != SUMMED or not (band := self.band):
            return range(valid_size(self.dims[dim].size, extents))
        rows = self.box(band.result, ranges, extents)[2]
        return range(*visible_keys(band, rows.start, rows.stop, extents))

    def _flatten(self, op: Op) -> Graph:
        b = Builder()

        def expand(inner: Op, operands: Sequence[Value]) -> Sequence[Value]:
            own = definition(inner.kind).arithmetic
            if not (own or definition(inner.kind).inlinable):
                return b.emit(inner.kind, operands, inner.attrs).results
            start = len(b.ops)
            results = inline(decomposition(inner), operands, expand)
            if own:
                results = results if b.ops[start:] else (b.max(results[0], results[0]),)  # it is never free
                self.own_arithmetic[b.ops[-1]] = inner, operands, b.ops[start:]
            self.composites.append((inner.kind, b.ops[start:]))
            return results

        inputs = [b.input(f"in{index}", x.shape, x.type.element) for index, x in enumerate(op.operands)]
        return b.build({f"out{index}": result for index, result in enumerate(expand(op, inputs))})

    def _candidates(self) -> dict[str, Dim]:
        self._shape = max(self.graph.outputs.values(), key=lambda value: value.type.size).shape
        rank = len(self._shape)
        names = rule_of(self.matrix_ops[0]).names(rank) if self.matrix_ops else []
        self._names = names if len(names) == rank else [f"d{axis}" for axis in range(rank)]
        dims = {name: Dim(size) for name, size in zip(self._names, self._shape) if size > 1}
        if (op := self.anchor) and (length := rule_of(op).summed):
            # A raw product is itself a tile of a sum. Raw attention is a whole one that its reader finishes.
            in_part = op.attrs["resume"] or (op.attrs["raw"] and not definition(op.kind).composite)
            summed = None if in_part else length(op)
            if summed and summed[0] > summed[1]:
                dims[SUMMED] = Dim(*summed)
        return dims

    def _propagate(self) -> set[str]:
        """Fill in `axes` from the results backwards, and return the dimensions that must go."""
        self.axes.clear()
        lost: set[str] = set()

        def demand(value: Value, axes: TiledAxes) -> None:
            for old, new in zip(self.axes.setdefault(value, axes), axes):
                if old != new:
                    lost.update(axis.dim for axis in (old, new) if axis)
            if value.type.quantised and axes[-1] and not axes[-1].plain:
                lost.add(axes[-1].dim)

        for output in self.graph.outputs.values():
            demand(output, self._seed(output))
            lost |= self.dims.keys() - self.dims_of(output) - {SUMMED}  # two tiles would write one place
        for op in reversed(self.graph.ops):
            wanted = next(self.axes[result] for result in op.results if result in self.axes)
            for result in op.results:
                demand(result, wanted)
                demand(result, followed(op, wanted))
            summed = Window(SUMMED) if op is self.anchor and SUMMED in self.dims else None
            for operand, axes in zip(op.operands, operand_axes(op, wanted, summed)):
                demand(operand, axes)
        for unused in self.graph.inputs.values():
            self.axes.setdefault(unused, (None,) * unused.rank)
        if self.anchor and SUMMED in self.dims and self._escapes(self.anchor):
            lost.add(SUMMED)
        # Giving up the sum is the smaller loss, and may settle the other conflicts too.
        return {SUMMED} if SUMMED in lost and self.matrix_ops else lost

    def _seed(self, output: Value) -> TiledAxes:
        if output.rank != len(self._shape):
            return (None,) * output.rank
        axes = zip(self._names, output.shape, self._shape)
        return tuple(
            Window(name) if name in self.dims and size == full else None for name, size, full in axes
        )

    def _escapes(self, anchor: Op) -> bool:
        """Whether something made for the sum, and so remade for each tile of it, is used after it."""
        before = {anchor}
        for op in reversed(self.graph.ops):
            if op in before:
                before.update(x.producer for x in op.operands if x.producer)
        after = [x for op in self.graph.ops if op not in before for x in op.operands]
        return any(x.producer in before - {anchor} for x in (*after, *self.graph.outputs.values()))

    def _align(self) -> None:
        """Keep the edges of tiles off the inside of quantisation groups and of bytes."""
        for value, axes in self.axes.items():
            for index, axis in enumerate(axes):
                if axis:
                    dim, grouped = self.dims[axis.dim], value.type.quantised and index == value.rank - 1
                    unit = (value.type.format.group or 2) if grouped else 1
                    self.dims[axis.dim] = Dim(dim.size, lcm(dim.unit, unit), lcm(dim.shared, axis.per))
