"""How far one step of float arithmetic may stray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from npusim.ir import F32, Array, DType, Op
from npusim.ir.traits import ulps
from npusim.ops.bounds.interval import Bound, Enclosure
from npusim.ops.reference import round_to


@cache
def roundoff(dtype: DType) -> tuple[float, float]:
    """The relative error of rounding to a float type, and the spacing of its subnormal numbers."""
    info = ml_dtypes.finfo(dtype.numpy)
    return float(info.eps) / 2, float(info.smallest_subnormal)


UNIT, SPACING = roundoff(F32)


def stretched(bound: Bound, relative: Any, absolute: float = 0.0) -> Bound:
    """Each end moved outward by a part of its own size. Infinite ends stay."""
    low = bound.low * (1 - np.copysign(relative, bound.low)) - absolute
    return Bound(low, bound.high * (1 + np.copysign(relative, bound.high)) + absolute)


@dataclass(frozen=True)
class Arithmetic:
    """With `typed`, results round and overflow as their dtypes do. Without, numbers are real and each op,
    even a long sum, may be off by one f32 rounding: the room in which algebra may move a result.

    `rescales` is how often an online softmax may multiply its running sums by a further exponential.
    """

    typed: bool
    rescales: int = 0

    def rounded(self, bound: Bound, dtype: DType) -> Bound:
        """Rounding is monotonic, so the ends round as the values between them do."""
        if self.typed:
            ends = [round_to(end, F32) for end in bound.ends]
            ends = ends if dtype is F32 else [round_to(end, dtype) for end in ends]
            return Bound(ends[0], ends[-1])
        # A result that f32 holds exactly has nothing to round, and keeps its side of a comparison.
        held = (bound.low == bound.high) & (bound.low == round_to(bound.low, F32))
        return bound if held.all() else stretched(bound, np.where(held, 0, UNIT))

    def approximated(self, op: Op, bound: Bound, argument: Bound) -> Bound:
        """The result of an elementary function, before it is rounded."""
        lost = ulps(op) if self.typed else 0
        # Float64 rounds too: tanh(20) is not exactly 1, although it looks so.
        relative: Any = 2 * UNIT * lost or 2.0**-52
        if op.kind == "exp" and self.rescales:
            # exp(s - m) is made as exp(s - m1) * exp(m1 - m2) * ... Each factor is an exp and a product, and
            # the differences, which add up to s - m, round apart from it. Past 104 the result underflows.
            size = np.minimum(np.nan_to_num(np.abs(argument.low)), 104)
            relative = relative + self.rescales * (relative + UNIT) + 2 * UNIT * size
        return stretched(bound, relative, (1 + self.rescales) * lost * SPACING)

    def growth(self, steps: Any, acc: DType) -> Any:
        """The relative error of a term that passes through this many roundings."""
        if not self.typed:
            return UNIT
        # Rounding to a half type goes through f32.
        unit = UNIT if acc is F32 else roundoff(acc)[0] + 2 * UNIT
        return np.expm1((steps + 4 * self.rescales) * unit)

    def summed(self, value: Array, size: Array, spread: Any, steps: Any, acc: DType) -> Bound:
        """A sum taken in any order. `size` is the sum of its finite terms' magnitudes, `spread` how far its
        operands' own bounds can move it, and `steps` the most roundings that one term passes through."""
        size = size + spread
        error = spread + self.growth(steps, acc) * size
        if not self.typed:
            return Bound.around(value, error)
        # A product may underflow. In f32, it may be that of two scales, which a sum of codes then magnifies.
        floor = SPACING / UNIT if acc is F32 else roundoff(acc)[1]
        error = error + np.where(size > 0, steps * floor, 0)
        bound, greatest = Bound.around(value, error), acc.range[1]
        if np.any(size + error > greatest):
            # A partial sum is at most the sum of the terms of one sign.
            rises, falls = (~((size + sign * value) / 2 + error <= greatest) for sign in (1, -1))
            settled = np.isfinite(value)
            bound = Bound(
                np.where(falls & settled, -np.inf, bound.low), np.where(rises & settled, np.inf, bound.high)
            ).unless(~settled & (size + error > greatest))
        return self.rounded(bound, acc)


DEVICE = Arithmetic(typed=True)
ALGEBRA = Arithmetic(typed=False)

BoundRule = Callable[[Op, Sequence[Enclosure], Arithmetic], Enclosure | Sequence[Enclosure]]
"""Gives the bound of an op's result, or of each of several, from those of its operands."""
