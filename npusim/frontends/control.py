"""Branches and loops over subgraphs, which are inlined."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from npusim.errors import NpusimError
from npusim.frontends.builder import ImportBuilder
from npusim.frontends.variables import Variables
from npusim.ir import BOOL, Value, require
from npusim.limits import MAX_LOOP_STEPS
from npusim.ops.layout import as_scalar

Carried = TypeVar("Carried")
Branch = Callable[[], Sequence[Value]]


def _truth(b: ImportBuilder, condition: Value) -> Value:
    require(condition.dtype is BOOL, f"its condition must be bool, not {condition.dtype}")
    return as_scalar(b, condition)


def branched(
    b: ImportBuilder, variables: Variables, condition: Value, then: Branch, otherwise: Branch
) -> list[Value]:
    """The results of one branch, or if the condition depends on an input, a choice between those of both."""
    holds = _truth(b, condition)
    if not b.varies(holds):
        return list(then() if b.known(holds, "condition") else otherwise())
    before = variables.snapshot
    pairs = list(zip(then(), otherwise(), strict=True))
    require(before == variables.snapshot, "a branch that an input chooses cannot use variables")
    require(
        all(x.type == y.type for x, y in pairs), "branches that an input chooses must give the same shapes"
    )
    return [b.select(holds, x, y) for x, y in pairs]


def unrolled(
    b: ImportBuilder,
    carried: Carried,
    condition: Callable[[Carried], Sequence[Value]],
    body: Callable[[Carried], Carried],
) -> Carried:
    """What a loop carries once its condition, which must be known at import, no longer holds."""
    for _ in range(MAX_LOOP_STEPS + 1):
        (holds,) = condition(carried)
        if not b.known(_truth(b, holds), "condition"):
            return carried
        carried = body(carried)
    raise NpusimError(f"it is past the limit of {MAX_LOOP_STEPS:,} steps")
