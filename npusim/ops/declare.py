"""The two decorators that declare an op."""

from collections.abc import Callable
from inspect import getdoc
from typing import Any, TypeVar

from npusim.ir.registry import Family, OpDef, register

Function = TypeVar("Function", bound=Callable[..., Any])


def primitive(kind: str, family: Family, rule: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declares a primitive by its type rule and its NumPy reference, `reference(op, *arrays)`.

    The reference gets floats as float64 and integers as int64, and need not round or wrap its result.
    """

    def declare(reference: Function) -> Function:
        register(OpDef(kind, family, getdoc(reference) or "", rule, reference))
        return reference

    return declare


def composite(decompose: Function) -> Function:
    """Declares an op by its decomposition, `decompose(builder, *operands, **attributes)`.

    Its result types, reference values, error bound and cost all follow from that.
    """
    register(OpDef(decompose.__name__, "composite", getdoc(decompose) or "", decompose))
    return decompose
