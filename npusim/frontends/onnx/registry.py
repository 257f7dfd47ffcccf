"""How a converter is declared and called. Its signature says all that it accepts.

Positional parameters are the node's inputs, and keyword-only ones are its attributes. An input that is
annotated as numbers rather than as a `Value` must be known at import; in old opsets it may be an attribute.
A `TensorList` is a sequence, and `Any` may be either.
Attributes that several ops share come as `**name: Unpack[ATypedDict]`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from onnx import AttributeProto, TensorProto

from npusim.errors import NpusimError
from npusim.frontends.onnx.builder import NodeBuilder, TensorList
from npusim.frontends.onnx.tensors import dtype_of
from npusim.ir import Array, DType, Value, require
from npusim.ir.attributes import Floats as Floats
from npusim.ir.registry import plugin_converters

Ints = tuple[int, ...]
Strings = tuple[str, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET, NEWEST_OPSET = 7, 29


class Reader(NamedTuple):
    type: int
    expected: str
    read: Callable[[AttributeProto], Any]


_READERS: dict[Any, Reader] = {
    int: Reader(AttributeProto.INT, "an integer", lambda a: a.i),
    bool: Reader(AttributeProto.INT, "0 or 1", lambda a: bool(a.i)),
    float: Reader(AttributeProto.FLOAT, "a float", lambda a: a.f),
    str: Reader(AttributeProto.STRING, "a string", lambda a: a.s.decode(errors="replace")),
    Ints: Reader(AttributeProto.INTS, "a list of integers", lambda a: tuple(a.ints)),
    Floats: Reader(AttributeProto.FLOATS, "a list of floats", lambda a: tuple(a.floats)),
    Strings: Reader(
        AttributeProto.STRINGS,
        "a list of strings",
        lambda a: tuple(s.decode(errors="replace") for s in a.strings),
    ),
    Array: Reader(-1, "an input", lambda a: None),
    DType: Reader(AttributeProto.INT, "an element type", lambda a: dtype_of(a.i) if a.i else None),
    TensorProto: Reader(AttributeProto.TENSOR, "a tensor", lambda a: a.t),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any  # its annotation, without `| None`
    required: bool
    default: Any

    @property
    def known(self) -> bool:
        """Whether the converter gets it as numbers."""
        return self.kind not in (Value, TensorList, Any)

    @cached_property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @cached_property
    def reader(self) -> Reader:
        return _READERS[type(self.choices[0]) if self.choices else self.kind]

    def from_attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type != self.reader.type:
            raise NpusimError(f"its attribute {self.name!r} must be {self.reader.expected}")
        value = self.reader.read(attribute)
        if self.choices and value == "":  # how some exporters leave a choice at its default
            return self.default or self.choices[0]
        if self.choices and value not in self.choices:
            supported = ", ".join(map(repr, self.choices))
            raise NpusimError(f"its attribute {self.name}={value!r} is not supported, only {supported}")
        return value

    def from_input(self, b: NodeBuilder, value: Value) -> Any:
        if self.kind is not Any and isinstance(value, TensorList) != (self.kind is TensorList):
            raise NpusimError(
                f"its input {self.name!r} must be a {'sequence' if self.kind is TensorList else 'tensor'}"
            )
        if not self.known:
            return value
        if self.kind == Array:
            return b.known(value, f"input {self.name!r}")
        if self.kind != Floats:
            require(not value.type.is_float, f"its input {self.name!r} must hold integers, not {value.dtype}")
        numbers = b.known(value, f"input {self.name!r}").ravel()
        if self.kind == Floats:
            return tuple(map(float, numbers))
        if self.kind == Ints:
            return tuple(map(int, numbers))
        require(numbers.size == 1, f"its input {self.name!r} must be one number, not {value.type}")
        return self.kind(numbers[0])


def _parameter(declared: inspect.Parameter) -> Parameter:
    kind, optional = declared.annotation, get_origin(declared.annotation) in (Union, UnionType)
    if optional:
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    has_default = declared.default is not declared.empty
    if kind is declared.empty:  # a plugin need not annotate
        kind = Value if declared.kind is not declared.KEYWORD_ONLY else type(declared.default)
        require(
            kind is Value or kind in _READERS,
            f"annotate the attribute '{declared.name}', as with int or float",
        )
    return Parameter(
        declared.name, kind, not (optional or has_default), declared.default if has_default else None
    )


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    ignores: frozenset[str]  # attributes that cannot change an inference result in the supported dtypes
    type_only: int | None  # the input of which it reads the type, and not the values

    @cached_property
    def _declared(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def inputs(self) -> list[Parameter]:
        return [
            _parameter(p) for p in self._declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

    @cached_property
    def variadic(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self._declared)

    @cached_property
    def attributes(self) -> dict[str, Parameter]:
        keywords = [_parameter(p) for p in self._declared if p.kind is p.KEYWORD_ONLY]
        for shared in (get_args(p.annotation)[0] for p in self._declared if p.kind is p.VAR_KEYWORD):
            keywords += [Parameter(name, kind, False, None) for name, kind in shared.__annotations__.items()]
        return {p.name: p for p in (*self.inputs, *keywords) if p.known}

    def read(self, attributes: Mapping[str, AttributeProto]) -> dict[str, Any]:
        for name in attributes:
            if name not in self.attributes and name not in self.ignores:
                raise NpusimError(f"its attribute {name!r} is not supported")
        return {
            name: self.attributes[name].from_attribute(attribute)
            for name, attribute in attributes.items()
            if name in self.attributes
        }

    def apply(
        self, b: NodeBuilder, inputs: Sequence[Value | None], attributes: dict[str, Any]
    ) -> Sequence[Value | None]:
        """Adds a node's ops, given what `read` made of its attributes."""
        arguments, rest = [], inputs[len(self.inputs) :]
        for index, parameter in enumerate(self.inputs):
            if index < len(inputs) and (value := inputs[index]) is not None:
                require(parameter.name not in attributes, f"it has {parameter.name!r} twice")
                arguments.append(parameter.from_input(b, value))
            elif parameter.name in attributes and parameter.known:
                arguments.append(attributes.pop(parameter.name))
            else:
                require(not parameter.required, f"its input {index} ({parameter.name}) is missing")
                arguments.append(parameter.default)
        if self.variadic:
            require(
                all(x and not isinstance(x, TensorList) for x in rest),
                "one of its inputs is missing, or a sequence",
            )
            arguments += rest
        elif any(rest):
            index = len(self.inputs) + next(at for at, value in enumerate(rest) if value)
            raise NpusimError(f"its input {index} is not supported")
        for parameter in self.attributes.values():
            if parameter.required and attributes.get(parameter.name) is None and parameter not in self.inputs:
                raise NpusimError(f"its attribute {parameter.name!r} is missing")
        results = self.function(b, *arguments, **attributes)
        return (results,) if isinstance(results, Value) else tuple(results)


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(
    *ops: str, ignores: Sequence[str] = (), type_only: int | None = None
) -> Callable[[Function], Function]:
    """Declares the converter of ops such as "Conv" or "com.microsoft.Gelu".

    Its docstring, if it has one, is the op's note in the support table.
    """

    def declare(function: Function) -> Function:
        scoped, ours = (
            plugin_converters(),
            getattr(function, "func", function).__module__.startswith("npusim."),
        )
        known = CONVERTERS if ours or scoped is None else scoped
        for op in ops:
            domain, _, name = op.rpartition(".")
            known[domain, name] = Converter(function, frozenset(ignores), type_only)
        return function

    return declare
