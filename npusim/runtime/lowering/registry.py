"""How a module says which ops it has kernels for, and which graphs it would rather see in another form."""

from collections.abc import Callable
from inspect import getdoc
from typing import NamedTuple, TypeVar

from npusim.ir import Op, Value
from npusim.ir.registry import OpDef, unlisted
from npusim.ir.rewrite import Match, Pattern, Rule
from npusim.ir.rewrite.rules import Replace
from npusim.runtime.planning.plan import Plan

Lower = TypeVar("Lower", bound=Callable[[Plan, Op], None])


class Lowering(NamedTuple):
    lower: Callable[[Plan, Op], None]
    accepts: Callable[[Op], bool]
    has_epilogue: bool  # whether it takes on the elementwise ops that follow
    may_alias: bool  # whether its result may lie in its operand's memory


LOWERINGS: dict[str, Lowering] = {}
HOST_OPS: list[str] = []
HOST_RULES: list[Rule] = []


def lowers(
    *kinds: str, accepts: Callable[[Op], bool] = bool, has_epilogue: bool = False, may_alias: bool = False
) -> Callable[[Lower], Lower]:
    """Declares the function that adds the steps for these kinds. A composite that it does not accept is inlined."""

    def declare(lower: Lower) -> Lower:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(lower, accepts, has_epilogue, may_alias)))
        return lower

    return declare


def host_op(decompose: Callable[..., Value]) -> str:
    """Declares a composite that only the runtime makes, and gives its kind. Its kernel has the same bits.

    No other op can have that kind, since a plugin's is the name of a function.
    """
    HOST_OPS.append(
        unlisted(OpDef(f"host.{decompose.__name__}", "composite", getdoc(decompose) or "", decompose))
    )
    return HOST_OPS[-1]


def host_rule(pattern: Pattern, applies: Callable[[Match], object] = bool) -> Callable[[Replace], None]:
    """Declares a rewrite to something that the host runs more quickly, with the same bits."""
    return lambda replace: HOST_RULES.append(Rule(replace.__name__, pattern.given(applies), replace))
