"""How a converter is declared and called. Its signature says all that it accepts.

Positional parameters are the operator's inputs, and those annotated `Ints` must be known at import. Keyword-only
parameters are its attributes: in the order of the flatbuffer's table, and under the names that MLIR has for them.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, TypeVar

from flatbuffers.number_types import Uint8Flags

from npusim.errors import NpusimError
from npusim.frontends.flatbuffer import UINT32
from npusim.frontends.signatures import Declaration
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.ir import BF16, BOOL, F16, F32, I8, I16, I32, I64, Array, DType, Value, require

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = tuple[int, ...]
BlockName = str  # no other attribute is text
Number = Annotated[Array, Uint8Flags]  # the bytes of one element of the first input

FLOATS, CODES, WORDS = (F32, F16, BF16), (I8, I16), (I32, I64)
INTEGERS = (*CODES, *WORDS)
NUMBERS = (*INTEGERS, *FLOATS)
DATA = (BOOL, *NUMBERS)


class NanMode(IntEnum):
    UNKNOWN = 0
    PROPAGATE = 1
    IGNORE = 2


Nans = Annotated[NanMode, UINT32]


@dataclass(frozen=True)
class Converter(Declaration):
    takes: Sequence[DType]  # as its first input; empty for all
    draft: bool  # whether the op is from the draft of TOSA 1.1

    def apply(self, b: OperatorBuilder, inputs: Sequence[Value], attributes: dict[str, Any]) -> list[Value]:
        parameters = self.inputs
        if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            parameters = parameters[:-1] + parameters[-1:] * (len(inputs) - len(parameters) + 1)
        require(len(inputs) == len(parameters), f"it has {len(inputs)} inputs, and takes {len(parameters)}")
        if self.takes and inputs[0].dtype not in self.takes:
            raise NpusimError(f"it is not supported for {inputs[0].dtype}, only for {', '.join(self.takes)}")
        arguments = [_ints(b, x, p.name) if p.annotation == Ints else x for p, x in zip(parameters, inputs)]
        results = self.function(b, *arguments, **attributes)
        return results if isinstance(results, list) else [results]


def _ints(b: OperatorBuilder, x: Value, name: str) -> Ints:
    require(x.dtype.is_integer, f"its input {name!r} must hold integers, not {x.dtype}")
    return tuple(map(int, b.known(x, f"input {name!r}").ravel()))


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, takes: Sequence[DType] = (), draft: bool = False) -> Callable[[Function], Function]:
    """Declares the converter of ops. Its docstring, if it has one, is their note in the support table."""

    def declare(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, takes, draft)))
        return function

    return declare
