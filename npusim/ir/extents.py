"""Binding extents: from capacities to the sizes of one run."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from npusim.errors import NpusimError, suggest
from npusim.ir.builder import Builder
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.types import I32, Extent
from npusim.ir.walk import interpret

Extents = Mapping[str, int] | None  # as a caller gives them: any that are left out are at capacity


def resolve_extents(graph: Graph, given: Extents) -> dict[str, int]:
    """A checked value for every extent of the graph. One that is not given is at its capacity."""
    values = {name: int(extent) for name, extent in graph.extents.items()}
    for name, value in (given or {}).items():
        if name not in values:
            raise NpusimError(f"the graph has no extent '{name}'; {suggest(name, values)}")
        if not 1 <= value <= values[name]:
            raise NpusimError(f"the extent '{name}' is {value}, but must be from 1 to {values[name]}")
        values[name] = value
    return values


def bind_extents(graph: Graph, extents: Mapping[str, int]) -> Graph:
    """The same graph on just the valid entries, with plain sizes. `extents` has a value for each."""
    if not graph.extents:
        return graph

    def bound(attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(bound, attr))
        if isinstance(attr, Graph):
            return bind_extents(attr, extents)
        return extents[attr.name] if isinstance(attr, Extent) else attr

    def cropped(constant: Value) -> Value:
        assert constant.recipe is not None
        shape = bound(constant.shape)
        recipe = constant.recipe.crop(tuple(map(range, shape)))
        return Value(constant.type.with_shape(shape), constant.name, recipe=recipe)

    def add(op: Op, operands: list[Value]) -> tuple[Value, ...]:
        attrs = {name: bound(attr) for name, attr in op.attrs.items()}
        return (b.scalar(attrs["of"], I32),) if op.kind == "extent" else b.copy(op, operands, **attrs).results

    b = Builder()
    inputs = [b.input(name, bound(value.shape), value.type.element) for name, value in graph.inputs.items()]
    return b.build(dict(zip(graph.outputs, interpret(graph, inputs, add, cache(cropped)))), graph.states)
