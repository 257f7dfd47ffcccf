"""Resizing, whose positions are exact fractions."""

from enum import IntEnum
from typing import Annotated

import numpy as np

from npusim.frontends.flatbuffer import UINT32
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_rank
from npusim.frontends.tosa.registry import CODES, FLOATS, Ints, converts
from npusim.ir import F32, I8, I16, I32, I64, Array, Value, require

_MAX_NUMERATOR = 2**11  # so that the weighted sums of i8 fit i32


class ResizeMode(IntEnum):
    UNKNOWN = 0
    NEAREST_NEIGHBOR = 1
    BILINEAR = 2


def _positions(b: OperatorBuilder, size: int, unit: int, step: int, offset: int, border: int) -> Array:
    """Where each output lies in the input, in `unit`s of an entry."""
    require(0 < unit <= _MAX_NUMERATOR and step > 0, f"its scale cannot be {unit}/{step}")
    require(
        offset >= -unit and border < unit, "its offset and border must stay within one entry of its input"
    )
    steps, rest = divmod((size - 1) * unit - offset + border, step)
    require(steps >= 0 and not rest, f"its scale, offset and border give no whole size for {size} entries")
    b.reserve(steps + 1)
    return np.arange(steps + 1) * step + offset


@converts("RESIZE", takes=(*CODES, *FLOATS))
def resize(
    b: OperatorBuilder,
    x: Value,
    scale: Ints,
    offset: Ints,
    border: Ints,
    *,
    mode: Annotated[ResizeMode, UINT32],
) -> Value:
    check_rank(x, 4)
    require(mode, "it has no mode")
    require((len(scale), len(offset), len(border)) == (4, 2, 2), "it needs 4 scales, 2 offsets and 2 borders")
    y = b.convert(x, {I8: I32, I16: I64}.get(x.dtype, F32)) if mode is ResizeMode.BILINEAR else x
    for axis in (2, 1):
        unit, step = scale[2 * axis - 2 : 2 * axis]
        before, past = np.divmod(
            _positions(b, x.shape[axis], unit, step, offset[axis - 1], border[axis - 1]), unit
        )
        sides = [before + (2 * past >= unit)] if mode is ResizeMode.NEAREST_NEIGHBOR else [before, before + 1]
        taken = [b.gather(y, b.table(np.clip(at, 0, x.shape[axis] - 1), I32), axis=axis) for at in sides]
        if mode is ResizeMode.NEAREST_NEIGHBOR:
            (y,) = taken
            continue
        # Integers are not divided by the unit: a RESCALE after them does that.
        weights = np.stack([unit - past, past]).reshape(2, -1, *[1] * (3 - axis))
        near, far = (b.table(part / unit if y.type.is_float else part, y.dtype) for part in weights)
        y = b.weighted_sum(taken[0], near, taken[1], far)
    return b.convert(y, x.dtype) if x.type.is_float else y
