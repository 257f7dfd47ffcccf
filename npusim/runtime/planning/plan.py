"""What a lowering works with: where each value lies, and ways to add the steps that make new ones."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from npusim.ir import I16, I32, I64, Array, DType, Extent, Graph, Op, Recipe, Shape, TensorType, Value
from npusim.kernels.elementwise.chains import rebiased
from npusim.quant import Quantised
from npusim.runtime.planning.arguments import Argument, Placeholder
from npusim.runtime.planning.region import Node, Region, computed_in
from npusim.runtime.planning.selection import Choice, Evaluate, select
from npusim.runtime.planning.steps import Steps
from npusim.runtime.planning.views import View, dense_strides, host_bytes
from npusim.runtime.planning.weights import Weight, shared_weight

_LITERAL_BYTES = 64  # A constant of up to this size is kept among the arguments.
# Parts are made in place only within these limits, which keep planning linear.
_MOST_NESTED, _MOST_PARTS = 4, 8
_WORDS = {2: I16, 4: I32, 8: I64}


class Plan(Steps):
    def __init__(self, graph: Graph, evaluate: Evaluate | None) -> None:
        super().__init__()
        self.graph, self._evaluate = graph, evaluate
        self.extents: dict[str, Placeholder] = {}
        self.weights: dict[Weight, Placeholder] = {}
        self.memo: dict[Hashable, Any] = {}  # For forms of values that several lowerings can share.
        self.followers: list[Op] = []  # Elementwise ops that the present op's epilogue may take on.
        self.in_place: set[Op] = set()  # Ops that may overwrite their first operand.
        self.overwrites = 0  # How many have done so. After one, the same view may hold other values.
        self.destinations: dict[Value, list[View]] = {}  # Where a value should be made, to save a copy.
        self.joined: set[tuple[Op, Value]] = set()  # Parts that were made right inside a concatenation.
        self.ordered: dict[tuple[int, int], str] = {}  # Two sizes that must ascend, and for which op.
        self._views: dict[Value, list[View]] = {}
        self._outputs = set(graph.outputs.values())

    # Reading values

    def size(self, size: int) -> Argument:
        """How many entries of an axis are valid."""
        return self.extents.setdefault(size.name, Placeholder()) if isinstance(size, Extent) else size

    def sizes(self, shape: Shape) -> tuple[Argument, ...]:
        return tuple(map(self.size, shape))

    def parts(self, value: Value) -> list[View]:
        """The views of a value's `type.parts`."""
        if value not in self._views:
            types = enumerate(value.type.parts)
            self._views[value] = [self.at(self._constant(value, index), type) for index, type in types]
        return self._views[value]

    def view(self, value: Value) -> View:
        (view,) = self.parts(value)
        return view

    def rows(self, value: Value, dtype: DType | None = None) -> View:
        """The value with its last axis contiguous, and cast if a dtype is given."""
        view = self.view(value)
        return view if view.has_dense_rows and dtype in (None, view.dtype) else self.dense(value, dtype)

    def dense(self, value: Value, dtype: DType | None = None) -> View:
        """The value in row-major order, and cast if a dtype is given."""
        key = ("dense", value, dtype or value.dtype)
        if key not in self.memo:
            self.memo[key] = self.arranged(self.view(value), dtype)
        view: View = self.memo[key]
        return view

    def arranged(self, view: View, dtype: DType | None = None) -> View:
        """`dense` for a view."""
        if view.is_dense and dtype in (None, view.dtype):
            return view._replace(strides=dense_strides(view.shape))
        result = self.temporary(view, dtype or view.dtype)
        self.copy(view, result)
        return result

    def scalar(self, value: float, dtype: DType) -> View:
        return View(self.literal(np.array(value, dtype.numpy)), dtype, (), (), ())

    def weight(self, value: Value, key: Hashable, make: Callable[[], Array]) -> Argument:
        """The address of a constant in the layout that `key` names. `make` runs once, before the first run."""
        assert value.recipe is not None
        return self.weights.setdefault(shared_weight(value.recipe, key, make), Placeholder())

    def _constant(self, value: Value, part: int) -> Argument:
        assert value.recipe is not None, f"nothing has computed {value!r}"
        make = partial(_stored_array, value.recipe, part)
        small = value.type.nbytes <= _LITERAL_BYTES
        return self.literal(make()) if small else self.weight(value, ("dense", part), make)

    # Making values

    def at(self, address: Argument, type: TensorType, order: Sequence[int] | None = None) -> View:
        """A tensor without gaps at an address."""
        shape = type.capacity
        return View(address, type.dtype, shape, dense_strides(shape, order), self.sizes(type.shape))

    def temporary(self, like: View, dtype: DType) -> View:
        """A new row-major tensor in the arena, with the shape of a view."""
        address = self.buffer(host_bytes(like.shape, dtype))
        return View(address, dtype, like.shape, dense_strides(like.shape), like.sizes)

    def bind(self, value: Value, *parts: View) -> None:
        self._views[value] = list(parts)

    def is_output(self, value: Value) -> bool:
        return value in self._outputs

    def output_parts(self, value: Value, order: Sequence[int] | None = None) -> list[View]:
        """Places a value that is about to be made."""
        row_major = order is None or list(order) == sorted(order)
        if row_major and value in self.destinations:
            self._views[value] = self.destinations[value]
        else:
            self._views[value] = [
                self.at(self.buffer(host_bytes(type.shape, type.dtype)), type, order)
                for type in value.type.parts
            ]
        return self._views[value]

    def output(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Memory without gaps for a result: row-major, or with its axes nested as in `order`."""
        return self.output_parts(value, order)[0]

    @contextmanager
    def wide_output(
        self, value: Value, order: Sequence[int] | None = None, wide: DType | None = None
    ) -> Iterator[View]:
        """Where a kernel writes a value, transposed by `order`, in the dtype that it is computed in."""
        out, wide = (
            self.output(value, order).transpose(order or range(value.rank)),
            wide or computed_in(value.dtype),
        )
        if wide is value.dtype:
            yield out
        else:
            yield (staged := self.temporary(out, wide))
            self.copy(staged, out)

    def copy(self, source: View, target: View) -> None:
        """Copies the valid entries, and casts them if the dtypes differ."""
        if target.zero == source.zero:
            source, target = _in_wider_elements(source, target)
        region = Region()
        values = region.load(source)
        if target.zero != source.zero:
            bias = self.scalar(target.zero - source.zero, I32).broadcast(source.shape, source.sizes)
            values = region.compute(rebiased(source.dtype, target.dtype), [values, region.load(bias)])
        region.store(values, target)
        region.run(self, memory_order(target))

    # Elementwise ops

    def elementwise(self, ops: Sequence[Op]) -> None:
        """Runs ops of one shape as one region, and keeps the layout of their operands where it can."""
        kept, shape = self.needed_later(ops), ops[0].result.type.capacity
        made = {op.result for op in ops}
        operands = [self.view(x) for op in ops for x in op.operands if x not in made]
        whole = next((view for view in operands if view.shape == shape and all(view.strides)), None)
        fixed = whole is None or any(value in self.destinations for value in kept)
        order = list(range(len(shape))) if whole is None or fixed else memory_order(whole)
        region = Region()
        nodes = self.trace(region, self.choices(ops, kept), {})
        # One number repeated, as in padding, has no layout that a concatenation should follow.
        place = self.place if any(any(view.strides) for view in operands) else self.output
        for value in kept:
            region.store(nodes[value], place(value, order))
        region.run(self, order)

    def needed_later(self, ops: Sequence[Op], *others: Value) -> list[Value]:
        inside, users = set(ops), self.graph.users
        values = (*others, *(op.result for op in ops))
        return [value for value in values if value in self._outputs or not inside.issuperset(users[value])]

    def choices(self, ops: Sequence[Op], kept: Sequence[Value]) -> list[Choice]:
        return select(ops, self.graph, kept, self._evaluate)

    def trace(self, region: Region, choices: Sequence[Choice], nodes: dict[Value, Node]) -> dict[Value, Node]:
        for (*_, op), term, operands, table in choices:
            type = op.result.type
            frame = type.capacity, self.sizes(type.shape)
            for operand in operands:
                if operand not in nodes:
                    nodes[operand] = region.load(self.view(operand).broadcast(*frame))
            given = [nodes[operand] for operand in operands]
            if table:
                address = self.at(self.table([self.view(table).address]), TensorType((), I64))
                given.append(region.load(address.broadcast(*frame)))
            nodes[op.result] = (
                region.compute(term, given) if term else region.apply(op.kind, given, type.dtype, op.attrs)
            )
        return nodes

    # Concatenation in place

    def concatenation(self, value: Value, order: Sequence[int], depth: int = 0) -> View:
        """The memory for the result of a `concat`. The first of its parts to ask for it chooses the order."""
        if value in self._views:
            return self.view(value)
        rows = value in self.destinations or order[-1] == value.rank - 1
        return self.place(value, range(value.rank) if rows else order, depth + 1)

    def place(self, value: Value, order: Sequence[int], depth: int = 0) -> View:
        """`output`, or else the value's part of a concatenation that has the same axis innermost."""
        if value in self._views:
            return self.view(value)
        concat = next((op for op in self.graph.users[value] if op.kind == "concat"), None)
        if (
            concat
            and value not in self.destinations
            and depth < _MOST_NESTED
            and len(concat.operands) <= _MOST_PARTS
        ):
            whole, axis = self.concatenation(concat.result, order, depth), concat.attrs["axis"]
            if whole.strides[order[-1]] == 1 and concat.operands.count(value) == 1:
                start = sum(part.shape[axis] for part in concat.operands[: concat.operands.index(value)])
                self.joined.add((concat, value))
                self.bind(value, whole.part(axis, start, self.at(0, value.type)))
                return self.view(value)
        return self.output(value, order)


def memory_order(view: View) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def _in_wider_elements(source: View, target: View) -> tuple[View, View]:
    """The same copy. A last axis of a few bytes that is contiguous on both sides becomes one element."""
    count = source.sizes[-1] if source.shape and source.dtype is target.dtype else 0
    if not isinstance(count, int) or count < 2 or not (dtype := _WORDS.get(count * source.itemsize)):
        return source, target
    if any(x.strides[-1] != 1 or any(n % count for n in x.strides[:-1]) for x in (source, target)):
        return source, target
    source, target = (
        x.without(len(x.shape) - 1)._replace(dtype=dtype, strides=tuple(n // count for n in x.strides[:-1]))
        for x in (source, target)
    )
    return source, target


def _stored_array(recipe: Recipe, part: int) -> Array:
    data = recipe.read()
    return np.ascontiguousarray(data.arrays[part] if isinstance(data, Quantised) else data)
