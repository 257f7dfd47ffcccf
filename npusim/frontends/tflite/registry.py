"""How a converter is declared and called. Its signature says all that it accepts.

Positional parameters are the operator's inputs. One that is annotated as numbers rather than as a `Tensor` must be
known at import. Keyword-only parameters are the fields of its options table, declared as `flatbuffer` says.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from npusim.errors import NpusimError
from npusim.frontends import flatbuffer
from npusim.frontends.signatures import Declaration
from npusim.frontends.tflite import schema
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.tensors import Complex, Tensor
from npusim.ir import DType, Value, require

Ints = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])
Complexes = Literal["refuses", "takes", "moves each part"]

SECOND_UNION = 256  # added to the number of a table in BuiltinOptions2


@dataclass(frozen=True)
class Converter(Declaration):
    takes: Sequence[DType]  # as its first tensor; empty for all
    options: int  # the number of its table in the union BuiltinOptions
    skips: Collection[int]  # the slots of that table which cannot change a result
    complexes: Complexes

    @cached_property
    def fields(self) -> list[flatbuffer.Field]:
        return flatbuffer.fields(self.attributes, self.skips)

    def read(self, operator: schema.Operator) -> dict[str, Any]:
        kind, table = operator.builtin_options_type, operator.builtin_options
        if self.options > SECOND_UNION:
            kind, table = SECOND_UNION + operator.builtin_options_2_type, operator.builtin_options_2
        if table is None or not self.fields:
            return flatbuffer.defaults(self.fields)
        require(kind == self.options, "it has the options of another op; convert the model again")
        return table.values(self.fields)

    def apply(
        self, b: OperatorBuilder, inputs: Sequence[Tensor | None], options: dict[str, Any]
    ) -> Sequence[Value | Complex]:
        """Adds an operator's ops, given what `read` made of its options."""
        first = inputs[0] if inputs else None
        if first and first.imaginary and self.complexes == "moves each part":
            parts = (replace(first, value=part, imaginary=None) for part in (first.value, first.imaginary))
            real, imaginary = (self._called(b, [part, *inputs[1:]], options) for part in parts)
            return [Complex(real, imaginary)]
        if self.complexes != "takes":
            require(not any(x and x.imaginary for x in inputs), "complex inputs are not supported")
        results = self._called(b, inputs, options)
        return results if isinstance(results, list) else [results]

    def _called(self, b: OperatorBuilder, inputs: Sequence[Tensor | None], options: dict[str, Any]) -> Any:
        arguments: list[Any] = []
        for index, parameter in enumerate(self.inputs):
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments += [_argument(b, parameter, x) for x in inputs[index:]]
            else:
                arguments.append(_argument(b, parameter, inputs[index] if index < len(inputs) else None))
        require(not any(inputs[len(arguments) :]), f"it has {len(inputs)} inputs, and takes {len(arguments)}")
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if self.takes and tensors and tensors[0].dtype not in self.takes:
            raise NpusimError(f"it is not supported for {tensors[0].dtype}, only for {', '.join(self.takes)}")
        return self.function(b, *arguments, **options)


def is_known(parameter: inspect.Parameter) -> bool:
    """Whether an input must be known at import."""
    return parameter.annotation not in (Tensor, Tensor | None)


def _argument(b: OperatorBuilder, parameter: inspect.Parameter, x: Tensor | None) -> Any:
    kind, name = parameter.annotation, parameter.name
    if x is None:
        require(kind in (Tensor | None, Ints | None), f"its input {name!r} is missing")
        return None
    if not is_known(parameter):
        return x
    require(x.dtype.is_integer, f"its input {name!r} must hold integers, not {x.dtype}")
    numbers = tuple(map(int, b.known(x.value, f"input {name!r}").ravel()))
    if kind is not int:
        return numbers
    require(len(numbers) == 1, f"its input {name!r} must be one number, not {x.value.type}")
    return numbers[0]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *ops: str,
    takes: Sequence[DType] = (),
    options: int = 0,
    skips: Collection[int] = (),
    complexes: Complexes = "refuses",
) -> Callable[[Function], Function]:
    """Declares the converter of builtin ops. Its docstring, if it has one, is their note in the support table."""

    def declare(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, takes, options, skips, complexes)))
        return function

    return declare
