"""Tensors of intervals, in the widened form of the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from npusim.ir import Array, Data, DType
from npusim.ops.reference import widen
from npusim.quant import Quantised


def real(data: Data) -> Array:
    """The numbers that a tensor stands for, widened."""
    wide = widen(data)
    return wide.dequantise() if isinstance(wide, Quantised) else np.asarray(wide)


@dataclass(frozen=True, eq=False)
class Bound:
    """Each element lies from `low` to `high`. NaN at both ends means NaN, and -inf to inf allows NaN too."""

    low: Array
    high: Array

    @staticmethod
    def exactly(values: Any) -> "Bound":
        values = np.asarray(values)
        return Bound(values, values)

    @staticmethod
    def around(middle: Array, radius: Any) -> "Bound":
        """A value that is not finite stays as it is, unless the radius is not finite either."""
        with np.errstate(invalid="ignore", over="ignore"):
            return Bound(middle - radius, middle + radius).unless(~np.isfinite(radius))

    @staticmethod
    def hull(candidates: Sequence[Array]) -> "Bound":
        if len(candidates) == 1:
            return Bound.exactly(candidates[0])
        bound = Bound(reduce(np.minimum, candidates), reduce(np.maximum, candidates))
        if bound.low.dtype.kind != "f" or not np.isnan(bound.low).any():
            return bound
        return bound.unless(np.isnan(bound.low) & ~np.isnan(reduce(np.fmin, candidates)))

    @property
    def exact(self) -> bool:
        return self.low is self.high

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.exact else (self.low, self.high)

    @property
    def uncertain(self) -> Array:
        return np.asarray(self.low < self.high)

    @property
    def unknown(self) -> Array:
        """Where the value may be anything, NaN included."""
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    @property
    def middle(self) -> Array:
        return self.low if self.exact else self.low / 2 + self.high / 2

    @property
    def radius(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where(self.uncertain, self.high / 2 - self.low / 2, 0.0)

    def unless(self, lost: Any, dtype: DType | None = None) -> "Bound":
        """The same, but with nothing known where `lost` holds. Only integers and bools need their dtype."""
        if not np.any(lost):
            return self
        least, greatest = (-np.inf, np.inf) if dtype is None or dtype.is_float else dtype.range
        return Bound(np.where(lost, least, self.low), np.where(lost, greatest, self.high))

    def misses(self, other: "Bound") -> Array:
        """Where no value lies in both."""
        apart = (self.high < other.low) | (other.high < self.low)
        if self.low.dtype.kind != "f":
            return np.asarray(apart)
        return np.asarray(
            apart | (np.isnan(self.low) != np.isnan(other.low)) & ~self.unknown & ~other.unknown
        )


# A quantised tensor whose codes are uncertain is a Bound on the numbers that it stands for.
Enclosure = Bound | Quantised


def as_bound(enclosure: Enclosure | Data) -> Bound:
    return enclosure if isinstance(enclosure, Bound) else Bound.exactly(real(enclosure))


def as_enclosure(data: Data | Bound) -> Enclosure:
    return data if isinstance(data, Bound | Quantised) else Bound.exactly(widen(data))
