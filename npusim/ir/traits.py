"""Questions about classes of ops. A primitive's declaration answers them, or a composite's decomposition."""

from collections.abc import Iterable, Iterator

from npusim.ir.builder import decomposition
from npusim.ir.graph import Op
from npusim.ir.registry import definition


def primitives(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield from primitives(decomposition(op).ops) if is_composite(op) else (op,)


def is_composite(op: Op) -> bool:
    return definition(op.kind).composite


def is_elementwise(op: Op) -> bool:
    """Whether an op works element by element, as a primitive or through its whole decomposition."""
    if is_composite(op) and op.kind != "fused" and len(op.results) == 1:
        return all(map(is_elementwise, decomposition(op).ops))
    return definition(op.kind).family == "elementwise"


def is_view(op: Op) -> bool:
    return definition(op.kind).family == "view"


def only_moves(op: Op) -> bool:
    """Whether an op is a view or a copy, and so needs no engine."""
    return definition(op.kind).family in ("view", "movement")


def only_presents(op: Op) -> bool:
    """Whether an op gives its operand's numbers in another shape or dtype."""
    return is_view(op) or op.kind == "cast"


def is_matrix(op: Op) -> bool:
    """Whether the matrix engine runs an op as it is."""
    return definition(op.kind).matrix


def is_product(op: Op) -> bool:
    """Whether an op is a matrix primitive, or a composite around one."""
    return any(map(is_matrix, primitives([op])))


def stated_ulps(op: Op) -> float:
    """The most that a primitive's result is off if it is a float, in units of its last place."""
    stated = definition(op.kind).ulps
    assert stated is not None
    return stated(op) if callable(stated) else stated


def ulps(op: Op) -> float:
    """The same for the result that it has. Integers are exact."""
    result = op.results[0].type
    return stated_ulps(op) if result.is_float or result.quantised else 0


def is_exact(op: Op) -> bool:
    """Whether an op never rounds."""
    return not any(map(ulps, primitives([op])))


def only_chooses(op: Op) -> bool:
    """Whether each element of a primitive's one result is an element of an operand: moved, picked or extreme."""
    op_def = definition(op.kind)
    if op_def.composite or len(op.results) > 1 or not op.operands:
        return False
    return op_def.chooses if op_def.family == "elementwise" else stated_ulps(op) == 0


def index_operands(op: Op) -> tuple[int, ...]:
    """The places of the operands that index the one before them."""
    return definition(op.kind).places(len(op.operands), "indices")
