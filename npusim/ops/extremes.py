"""Where the greatest or least element lies."""

from typing import Literal

from npusim.ir import I32, I64, Axis, Builder, DType, Value, require
from npusim.ops.declare import stepwise
from npusim.ops.idioms import reshaped


def equal_or_nan(b: Builder, x: Value, extreme: Value) -> Value:
    """The elements that an extreme may have come from. It is NaN if any of them is."""
    found = b.eq(x, extreme)
    return b.op("or", found, b.op("not", b.eq(x, x))) if x.type.is_float else found


@stepwise
def arg_reduce(
    b: Builder, x: Value, *, kind: Literal["max", "min"], axis: Axis, last: bool = False, to: DType = I64
) -> Value:
    """The index of the first or `last` extreme along `axis`, which is kept as size 1. NaN counts as extreme."""
    require(x.rank and x.shape[axis], "expected an axis that is not empty")
    require(to in (I32, I64), "to must be i32 or i64")
    found, size = equal_or_nan(b, x, b.reduce(x, kind=kind, axis=axis)), x.shape[axis]
    at = b.iota(size=size, to=I32 if size <= I32.range[1] else I64)
    candidates = b.select(found, reshaped(b, at, (size, *[1] * (x.rank - 1 - axis))), 0 if last else size)
    return b.convert(b.reduce(candidates, kind="max" if last else "min", axis=axis), to)
