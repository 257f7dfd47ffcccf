"""Checks that several type rules share."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

from npusim.errors import NpusimError
from npusim.ir import Extent, Shape, TensorType, require

T = TypeVar("T")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, under which an extent matches only itself and 1."""
    result = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise NpusimError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(others.pop() if others else 1)
    return tuple(result[::-1])


def require_fixed(sizes: Sequence[int], what: str) -> None:
    require(not any(isinstance(size, Extent) for size in sizes), f"{what} cannot be an extent")


def split_start(rest: Sequence[T], resume: bool) -> tuple[T | None, T | None]:
    """The optional operand and the accumulator to start from, out of the operands past the required ones."""
    start = rest[-1] if resume and rest else None
    optional = rest[: len(rest) - resume]
    require(
        len(optional) <= 1 and (rest or not resume), "with resume, and only then, the accumulator comes last"
    )
    return (optional[0] if optional else None), start


def check_start(start: TensorType | None, resume: bool, accumulator: TensorType) -> None:
    require(resume == (start is not None), "with resume, and only then, the accumulator comes last")
    require(start in (None, accumulator), f"the accumulator to start from must be {accumulator}")
