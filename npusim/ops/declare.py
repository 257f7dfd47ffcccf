"""The decorators that declare an op, and the words in which they state its facts."""

from collections.abc import Callable
from inspect import getdoc
from math import inf
from typing import Any, Literal, NamedTuple, TypeVar

from npusim.ir import Op, Value
from npusim.ir.registry import Family, OpDef, register

Function = TypeVar("Function", bound=Callable[..., Any])

# For `ulps`: a result needs no rounding, is correctly rounded, or has an error that grows with its length.
EXACT, ROUNDED, ACCUMULATED = 0.0, 0.5, inf


class Cost(NamedTuple):
    """What a primitive asks of the vector engine."""

    like: Literal["simple", "div", "exp"]
    """Its class: the entry of a target's `vector.cycles` that applies if the op has none of its own."""
    work: Callable[[Op], tuple[Value, float]] = lambda op: (op.results[0], 1)
    """The tensor whose elements it visits, and how often it visits each."""


SIMPLE, DIVISION, TRANSCENDENTAL = Cost("simple"), Cost("div"), Cost("exp")
FREE = Cost("simple", lambda op: (op.results[0], 0))


def primitive(
    kind: str, family: Family, rule: Callable[..., Any], **facts: Any
) -> Callable[[Function], Function]:
    """Declares a primitive by its type rule, the facts of `OpDef` and its NumPy `reference(op, *arrays)`.

    The reference gets floats as float64 and integers as int64, and need not round or wrap its result.
    """

    def declare(reference: Function) -> Function:
        register(OpDef(kind, family, getdoc(reference) or "", rule, reference, **facts))
        return reference

    return declare


def composite(decompose: Function, **facts: Any) -> Function:
    """Declares an op by its decomposition, `decompose(builder, *operands, **attributes)`.

    Its result types, reference values, error bound and cost all follow from that.
    """
    register(OpDef(decompose.__name__, "composite", getdoc(decompose) or "", decompose, **facts))
    return decompose


def composite_with(**facts: Any) -> Callable[[Function], Function]:
    """`composite`, for an op with facts of `OpDef` that its decomposition does not show."""
    return lambda decompose: composite(decompose, **facts)


def with_arithmetic(function: Callable[..., Any], error: float = 0.0) -> Callable[[Function], Function]:
    """`composite`, for an op whose bits are those of `function(*arrays, **attributes)`, in NumPy or Numba.

    The decomposition still gives its types and its cost, and `verify` holds it to within `error` of that.
    """
    return composite_with(arithmetic=function, error=error)


# For a composite that most chips run as its separate steps, each in the chip's own types.
stepwise = composite_with(expands="if_retyped")
