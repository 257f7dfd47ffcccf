"""Where the tensors of a graph lie in memory. A view lies in the tensor that it looks at."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from math import prod
from typing import NamedTuple

from npusim.ir import Graph, Op, Value, definition
from npusim.ir.traits import index_operands, is_view
from npusim.tiles.joins import Joins


class Layout(NamedTuple):
    """The step of each axis in elements, and the most elements that are ever adjacent in memory."""

    strides: tuple[int, ...]
    longest_run: int


def row_major(shape: Sequence[int], longest_run: int | None = None) -> Layout:
    strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(strides, prod(shape) if longest_run is None else longest_run)


class TensorLayouts:
    """Tells views, which cost nothing until a transfer reads through them, from ops that do work.

    `joined` picks the concats and transposes whose operands are to be written straight into their result. The
    `preloaded` inputs are on chip when a run starts.
    """

    def __init__(self, graph: Graph, joined: Callable[[Op], bool], preloaded: Sequence[Value] = ()) -> None:
        self.graph, self.joins, self.preloaded = graph, Joins(graph, joined), preloaded
        self._indices: dict[Value, list[Value]] = {}  # that a view follows
        self._bases: dict[Value, Value] = {}
        self._layouts: dict[Value, Layout | None] = {}
        self.working: list[Op] = []
        """The ops that need a step: all but views and joins, and those views that must be copied to an output."""
        for part, whole in reversed(self.joins.wholes.items()):
            layout = self.layout(whole) or row_major(whole.shape)
            if whole.producer and (perm := whole.producer.attrs.get("perm")):
                layout = layout._replace(
                    strides=tuple(layout.strides[perm.index(at)] for at in range(part.rank))
                )
            self._alias(part, whole, layout)
        outputs = set(graph.outputs.values())
        for op in graph.ops:
            if is_view(op) and op not in self.joins.copied:
                layout, size = self.viewed(op), self.base(op.operands[0]).type.size
                same_bytes = op.result.type.size == size and _is_dense(op.result.shape, layout)
                if same_bytes or op.result not in outputs:
                    self._alias(op.result, op.operands[0], layout)
                    self._indices[op.result] = [op.operands[place] for place in index_operands(op)]
                    continue
            if self.joins.copied.get(op) != ():
                self.working.append(op)

    def _alias(self, value: Value, holder: Value, layout: Layout) -> None:
        self._bases[value] = self.base(holder)
        self._layouts[value] = None if _is_dense(value.shape, layout) else layout

    def base(self, value: Value) -> Value:
        """The tensor that holds a value's bytes."""
        return self._bases.get(value, value)

    def layout(self, value: Value) -> Layout | None:
        """None stands for plain row-major order."""
        return self._layouts.get(value)

    def viewed(self, op: Op) -> Layout:
        """The layout of a view's result, in the memory of its operand."""
        source, shape = op.operands[0], op.result.shape
        if index_operands(op):  # what they choose lies anywhere, in runs of the axes that it keeps
            same = takewhile(lambda sizes: sizes[0] == sizes[1], zip(shape[::-1], source.shape[:0:-1]))
            return row_major(shape, prod(size for size, _ in same))
        strides, longest = held = self.layout(source) or row_major(source.shape)
        if op.kind == "transpose":
            return Layout(tuple(strides[axis] for axis in op.attrs["perm"]), longest)
        if op.kind == "slice":
            return Layout(
                tuple(abs(stride * step) for stride, step in zip(strides, op.attrs["steps"])), longest
            )
        if op.kind == "broadcast":
            kept = tuple(0 if size == 1 else stride for size, stride in zip(source.shape, strides))
            return Layout((0,) * (len(shape) - len(kept)) + kept, longest)
        return _reshaped(source.shape, held, shape)

    @cached_property
    def outputs(self) -> set[Value]:
        """The tensors that hold the graph's outputs."""
        return set(map(self.base, self.graph.outputs.values()))

    @cached_property
    def lifetimes(self) -> dict[Value, range]:
        """For each tensor that ops make or that is preloaded, the indices in `working` up to its last reader."""
        lives = dict.fromkeys(self.preloaded, range(0))
        for index, op in enumerate(self.working):
            for base in map(self.base, op.results):
                lives.setdefault(base, range(index, index))
            indices = (each for x in op.operands for each in self._indices.get(x, ()))
            for base in map(self.base, (*op.operands, *op.results, *indices)):
                if base in lives:
                    lives[base] = range(lives[base].start, index + 1)
        return lives

    @cached_property
    def dying(self) -> list[list[Value]]:
        """For each op in `working`, the tensors whose lives end with it."""
        found: list[list[Value]] = [[] for _ in self.working]
        for tensor, life in self.lifetimes.items():
            if life:
                found[life[-1]].append(tensor)
        return found

    @cached_property
    def last_writers(self) -> dict[Value, int]:
        """For each value that ops make, the index in `working` of the last op that writes any of it."""
        writers = {result: index for index, op in enumerate(self.working) for result in op.results}
        for op in self.graph.ops:
            if op.results[0] not in writers:
                writers[op.result] = max(writers.get(x, -1) for x in op.operands)
        return writers

    def in_place(self, op: Op) -> bool:
        """Whether an op only changes part of a state, and so need not copy the rest."""
        if definition(op.kind).access != "writes part":
            return False
        cache, graph = op.operands[0], self.graph
        return graph.inputs.get(cache.name) is cache and (
            cache.name in graph.states and graph.outputs[graph.states[cache.name]] is op.result
        )


def _blocks(shape: Sequence[int], layout: Layout) -> list[tuple[int, int]]:
    """The (size, stride) of each run of axes that steps evenly through memory, innermost first."""
    blocks: list[tuple[int, int]] = []
    for size, stride in reversed(list(zip(map(int, shape), layout.strides))):
        if blocks and stride == blocks[-1][0] * blocks[-1][1]:
            blocks[-1] = (blocks[-1][0] * size, blocks[-1][1])
        elif size != 1:
            blocks.append((size, stride))
    return blocks


def _is_dense(shape: Sequence[int], layout: Layout) -> bool:
    size = prod(shape)
    return size <= 1 or (_blocks(shape, layout) == [(size, 1)] and layout.longest_run >= size)


def _reshaped(old: Sequence[int], layout: Layout, new: Sequence[int]) -> Layout:
    blocks = _blocks(old, layout)
    inner, step = blocks[0] if blocks else (1, 1)
    strides = []
    for size in map(int, reversed(new)):
        if size != 1 and (not size or not blocks or blocks[0][0] % size):
            # No strides describe this. It is gathered from the runs that the operand has.
            return row_major(new, max(1, min(layout.longest_run, inner if step == 1 else 1)))
        strides.append(blocks[0][1] if blocks else 1)
        if size != 1:
            left, stride = blocks.pop(0)
            blocks[:0] = [(left // size, stride * size)] if left > size else []
    return Layout(tuple(reversed(strides)), layout.longest_run)
