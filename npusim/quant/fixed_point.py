"""Real numbers as integer hardware holds them: scales with zero points, and multipliers with shifts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

MAX_SHIFT = 62
TABLE_FRACTION = 7
"""The bits of a 16-bit code that lie between two entries of its table."""


def multiplier_and_shift(real: ArrayLike, bits: int = 32) -> tuple[Array, Array]:
    """The i32 multipliers and i8 shifts for which `multiplier / 2**shift` is nearest to `real`.

    A multiplier uses all of its `bits`, the sign included, and rounds half away from zero as TFLite's does.
    What is too small for the longest shift becomes 0, and what is too large for the shortest saturates.
    """
    one = 2.0 ** (bits - 1)
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    size = np.floor(np.abs(fraction) * one + 0.5)
    carried = size == one
    size, shift = np.where(carried, one / 2, size), bits - 1 - exponent - carried
    size = np.where(shift > MAX_SHIFT, 0, np.where(shift < 1, one - 1, size))
    shift = np.where(shift > MAX_SHIFT, bits - 1, np.maximum(shift, 1))
    return np.copysign(size, fraction).astype(np.int32), shift.astype(np.int8)


def scale_of(low: Array, high: Array, codes: tuple[int, int], symmetric: bool) -> Array:
    """The least f32 scale at which the codes cover a range and 0. A range of nothing but 0 is taken as 0 to 1."""
    low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
    high = np.where(low == high, 1, high)
    least, greatest = codes
    scale = np.maximum(low / least, high / greatest) if symmetric else (high - low) / (greatest - least)
    return np.asarray(np.maximum(scale, np.finfo(np.float32).tiny), np.float32)


def zero_point_of(low: Array, scale: Array, codes: tuple[int, int]) -> Array:
    """The code of 0 in a range that starts at `low`."""
    return np.asarray(np.clip(codes[0] - np.rint(np.minimum(low, 0) / scale), *codes))
