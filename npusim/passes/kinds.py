"""Questions about ops and dtypes that several passes ask."""

from collections.abc import Callable

from npusim.ir import BOOL, F32, DType, Op, OpDef, Shape, definition, definitions
from npusim.ir.registry import Expansion
from npusim.target import Target


def kinds_where(trait: Callable[[OpDef], object]) -> list[str]:
    """The built-in kinds with a trait, by which the rewrite engine can index a rule."""
    return [kind for kind, op_def in definitions().items() if trait(op_def)]


def expands(op: Op, when: Expansion, target: Target) -> bool:
    """Whether an op is a composite that gives way on this occasion. A target keeps one by listing its name."""
    return definition(op.kind).expands == when and op.kind not in target.ops.composites


def last_two_swapped(rank: int) -> Shape:
    """The permutation that transposes each matrix of a tensor."""
    return (*range(rank - 2), *range(rank)[:-3:-1])


def holds_all_of(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if narrow is wide or narrow is BOOL:
        return True
    if wide.is_float:
        return wide is F32 and narrow.bits <= 16
    return narrow.is_integer and wide.range[0] <= narrow.range[0] and narrow.range[1] <= wide.range[1]
