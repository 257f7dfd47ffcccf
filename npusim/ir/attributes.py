"""Attributes, which an op declares as the annotated keyword parameters of its rule."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from npusim.errors import NpusimError
from npusim.ir.graph import Graph
from npusim.ir.types import DType, Extent, Shape
from npusim.quant import Format

# Axes of the first operand. They may be given negative, and are stored counted from 0.
Axis = Annotated[int, "axis"]
Axes = Annotated[tuple[int, ...], "axes"]
Floats = tuple[float, ...]

# Takes what the user gave and the first operand's rank, and gives what is stored.
Converter = Callable[[Any, int], Any]


def require(condition: object, message: str) -> None:
    """For type rules. The builder adds the op's name and its operand types to the message."""
    if not condition:
        raise NpusimError(message)


def _integer(value: Any, rank: int = 0) -> int:
    if type(value) is int or isinstance(value, Extent):
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise NpusimError(f"expected an integer, not {value!r}")
    return int(value)


def _integers(values: Any, rank: int = 0) -> Shape:
    if not isinstance(values, tuple | list | range | np.ndarray):
        raise NpusimError(f"expected a list of integers, not {values!r}")
    return tuple(map(_integer, values))


def _floats(values: Any, rank: int) -> Floats:
    if not isinstance(values, tuple | list | np.ndarray) or not all(isinstance(x, Real) for x in values):
        raise NpusimError(f"expected a list of numbers, not {values!r}")
    return tuple(map(float, values))


def _axis(value: Any, rank: int) -> int:
    axis, count = _integer(value), max(rank, 1)
    if not -count <= axis < count:
        raise NpusimError(f"{axis} is not an axis of a tensor of rank {rank}")
    return axis % count


def _axes(values: Any, rank: int) -> Shape:
    axes = tuple(_axis(value, rank) for value in _integers(values))
    if len(set(axes)) < len(axes):
        raise NpusimError(f"{list(values)} names an axis twice")
    return axes


def _instance(kinds: Any, convert: Callable[[Any], Any], expected: str) -> Converter:
    def checked(value: Any, rank: int) -> Any:
        if not isinstance(value, kinds):
            raise NpusimError(f"expected {expected}, not {value!r}")
        return convert(value)

    return checked


def _one_of(choices: tuple[Any, ...]) -> Converter:
    def checked(value: Any, rank: int) -> Any:
        if value not in choices:
            raise NpusimError(f"expected one of {', '.join(choices)}, not {value!r}")
        return choices[choices.index(value)]

    return checked


_CONVERTERS: dict[Any, Converter] = {
    int: _integer,
    Shape: _integers,
    Floats: _floats,
    Axis: _axis,
    Axes: _axes,
    DType: _one_of(tuple(DType)),
    float: _instance((float, Real), float, "a number"),
    bool: _instance((bool, np.bool_), bool, "true or false"),
    str: _instance(str, str, "a string"),
    Extent: _instance(Extent, lambda extent: extent, "the name of an extent"),
    Format: _instance(Format, lambda format: format, "a groupwise format"),
    Graph: _instance(Graph, lambda graph: graph, "a function"),
}


def converter(annotation: Any) -> Converter:
    if annotation in _CONVERTERS:
        return _CONVERTERS[annotation]
    options = get_args(annotation)
    if get_origin(annotation) is Literal:
        return _one_of(options)
    if len(options) == 2 and options[1] is type(None):
        inner = converter(options[0])
        return lambda value, rank: None if value is None else inner(value, rank)
    raise NpusimError(
        "annotate an attribute as int, float, bool, str, a Literal, Shape, Floats, Axis, Axes or DType, "
        f"not as {annotation}"
    )
