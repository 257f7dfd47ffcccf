"""Constants that are only known to within some tolerance."""

from dataclasses import dataclass
from functools import cached_property
from math import frexp

import numpy as np
from numpy.typing import ArrayLike

from npusim.ir import F32, Array, Box, Builder, DType, Held, Recipe, TensorType, Value
from npusim.ops.bounds import real, roundoff
from npusim.quant import Quantised
from npusim.verify.measure import HUGE

_FOLDED_STEPS = 8  # f32 roundings that a folded constant may have been through; batch norm takes up to six


class TolerantBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.tolerance: dict[Value, Recipe] = {}

    def inexact(self, recipe: Recipe, tolerance: Recipe | None) -> Value:
        value = self.constant(recipe)
        if tolerance:
            self.tolerance[value] = tolerance
        return value

    def within(self, middle: ArrayLike, tolerance: ArrayLike) -> Value:
        values = np.asarray(middle, np.float32)
        return self.inexact(
            Held(values), Held(np.broadcast_to(np.asarray(tolerance, np.float32), values.shape))
        )


@dataclass(frozen=True)
class Tolerance(Recipe):
    """How far each stored value may lie from the number that it was made from."""

    stored: Recipe

    @cached_property
    def type(self) -> TensorType:
        return self.stored.type.with_element(F32)

    def make(self, box: Box) -> Array:
        data = self.stored.read()
        tolerance = (
            _quantised(data) if isinstance(data, Quantised) else _rounded(real(data), self.stored.type.dtype)
        )
        return real(Held(np.asarray(tolerance, np.float32)).make(box)).astype(np.float32)


def _is_meant(number: float, dtype: DType) -> bool:
    """Whether a scalar is so short, like 1 or 0.5, that it is no rounding of another number."""
    digits = 8 if dtype is F32 else 1
    return (frexp(number)[0] * 2**digits).is_integer() and abs(number) >= 2**-8


def _rounded(values: Array, dtype: DType) -> Array:
    if values.size == 1 and _is_meant(values.item(), dtype):
        return np.zeros_like(values)
    size = np.nan_to_num(np.abs(values), posinf=0)
    # A folded value may be the small difference of terms that are as large as its neighbours.
    terms = size + np.where(size < HUGE, size, 0).mean() if size.size > 1 else size
    tolerance = terms * _FOLDED_STEPS * roundoff(F32)[0]
    if dtype is not F32:
        unit, spacing = roundoff(dtype)
        tolerance = tolerance + size * 2 * unit + spacing
    return np.asarray(np.where(size > 0, tolerance, 0 if dtype is F32 else roundoff(dtype)[1] / 2))


def _quantised(data: Quantised) -> Array:
    """Half a step, or a whole one at the ends, where a quantiser may clip; and what storing the scale loses."""
    format = data.format
    (low, high), (unit, spacing) = format.level_range, roundoff(DType(format.scale))
    levels, steps = (
        data.levels(),
        1 if format.encoding.affine else format.encoding.steps[data.unpacked_codes()],
    )
    scales = np.abs(data.scales.astype(np.float32))
    offsets = np.abs(np.asarray(data.zeros, np.float32)) if format.zero == "offset" else 0
    stored = (high - low) * (2 * unit * scales + spacing) + unit * offsets
    clipped = 2 if format.encoding.scales else 1  # a scale of few bits leaves more beyond the ends
    scales, stored = data.spread(scales), data.spread(stored)
    return np.asarray(
        np.where((levels == low) | (levels == high), scales * clipped, scales / 2) * steps + stored
    )
