"""Rules that the inputs of many operators share."""

from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.registry import NanMode
from npusim.ir import I8, I32, DType, Value, require
from npusim.ops.layout import as_scalar


def check_axis(x: Value, axis: int) -> None:
    require(0 <= axis < x.rank, f"{axis} is not an axis of {x.type}")


def check_rank(x: Value, rank: int, role: str = "input") -> None:
    require(x.rank == rank, f"its {role} must have {rank} axes, and is {x.type}")


def ignores_nans(x: Value, nan_mode: NanMode) -> bool:
    return x.type.is_float and nan_mode is NanMode.IGNORE


def number(b: OperatorBuilder, x: Value, role: str) -> float | None:
    """The only element of an input, unless it comes at run time."""
    scalar = as_scalar(b, x)
    return None if b.varies(scalar) else b.known(scalar, role).item()


def zero_point(b: OperatorBuilder, zero: Value, codes: DType, offsets: bool | None = None) -> Value | None:
    """A scalar, or None for 0. By default only i8 codes may have another."""
    require(zero.dtype is codes, f"the zero point of {codes} cannot be {zero.dtype}")
    known = number(b, zero, "zero point")
    if not (codes is I8 if offsets is None else offsets):
        require(not known, f"the zero point of {codes} must be 0, not {known}")
        return None
    return None if known == 0 else as_scalar(b, zero)


def centred(b: OperatorBuilder, x: Value, zero: Value | None) -> Value:
    """Codes less their zero point, in at least 32 bits."""
    wide = x if x.dtype.bits > I32.bits else b.convert(x, I32)
    return b.sub(wide, b.convert(zero, wide.dtype)) if zero else wide
