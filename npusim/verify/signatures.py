"""Keys under which equal pieces of graphs meet, so that a repeated layer is checked once."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from npusim.ir import Graph, Recipe, Value


def content(constant: Value) -> Hashable:
    """Equal for constants that are sure to be equal."""
    data = constant.small()
    return constant.recipe if data is None else (constant.type, data.tobytes())


def outline(constant: Value) -> Hashable:
    """A scalar's value, and only the type of anything larger."""
    return content(constant) if constant.type.size == 1 else constant.type


def signature(graph: Graph, name: Callable[[Value], Hashable]) -> Hashable:
    """The graph without its names. `name` says what counts of each input and constant."""
    made = {
        result: (index, place)
        for index, op in enumerate(graph.ops)
        for place, result in enumerate(op.results)
    }

    def key(value: Value) -> Hashable:
        return made.get(value) or (value.type, name(value))

    def attribute(attr: Any) -> Hashable:
        if not isinstance(attr, Graph):
            return repr(attr)
        inputs = list(attr.inputs.values())
        return signature(attr, lambda x: name(x) if x.recipe else inputs.index(x))

    ops = tuple((op.kind, *map(attribute, op.attrs.values()), *map(key, op.operands)) for op in graph.ops)
    return ops, tuple(map(key, graph.outputs.values()))


def derivation(part: Any, leaf: Callable[[Recipe], Hashable]) -> Any:
    """How a recipe is made, with `leaf` of each of its sources."""
    if isinstance(part, tuple):
        return tuple(derivation(each, leaf) for each in part)
    if not isinstance(part, Recipe):
        return part
    if not is_dataclass(part):
        return leaf(part)
    return type(part), *(derivation(getattr(part, each.name), leaf) for each in fields(part))


def leaves(recipe: Recipe) -> Iterator[Recipe]:
    found: list[Recipe] = []
    derivation(recipe, found.append)
    return iter(found)
