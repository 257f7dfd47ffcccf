"""Questions about ops and dtypes that several passes ask."""

from npusim.ir import BOOL, F32, DType, Op, Shape, decomposition, definition
from npusim.ir.registry import Expansion
from npusim.target import Target

NORMS = ("layer_norm", "rms_norm")
VIEWS = ("reshape", "transpose", "slice", "broadcast")


def is_composite(op: Op) -> bool:
    return definition(op.kind).composite


def expands(op: Op, when: Expansion, target: Target) -> bool:
    """Whether an op is a composite that gives way on this occasion. A target keeps one by listing its name."""
    return definition(op.kind).expands == when and op.kind not in target.ops.composites


def is_elementwise(op: Op) -> bool:
    """Whether an op works element by element, as a primitive or through its whole decomposition."""
    op_def = definition(op.kind)
    if op_def.composite and op.kind != "fused" and len(op.results) == 1:
        return all(map(is_elementwise, decomposition(op).ops))
    return op_def.family == "elementwise"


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
