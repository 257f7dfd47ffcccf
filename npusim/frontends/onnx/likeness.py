"""What can be proved of a float32 tensor that stands in for a float64 one, whatever the model's inputs are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, log1p, log2

import ml_dtypes
import numpy as np

from npusim.ir import BF16, F16, F32, I64, Array, DType
from npusim.ops.reference import round_to

_ROUNDING = 2.0**-24 * (1 + 2.0**-20)  # one in each of the two types
_LEAST_NORMAL, _GREATEST = -126, 127  # powers of two between which float32 rounds no worse than that


@dataclass(frozen=True)
class Likeness:
    error: float
    """Bounds `|log(ours / theirs)|`, which products and powers add up exactly. It is inf if nothing does."""
    nearest: bool
    """Whether ours is just what a cast of theirs to float32 gives."""
    low: float
    high: float
    """Every finite magnitude but 0 lies between these powers of two."""
    signed: bool

    @property
    def exact(self) -> bool:
        return not self.error

    def casts_to(self, dtype: DType) -> bool:
        """Whether a cast gives the same as one of theirs, or in a half type at worst the next number."""
        if dtype in (F16, BF16):
            return self.nearest or self.error <= log1p(float(ml_dtypes.finfo(dtype.numpy).eps) / 2)
        return self.nearest if dtype is F32 else self.exact


def of_dtype(dtype: DType) -> Likeness:
    """Any tensor of this type, once it is cast."""
    least, greatest = dtype.range
    smallest = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal) if dtype.is_float else 1
    error = 0 if dtype.is_float or dtype.bits <= 16 else _ROUNDING
    # An i64 may round twice on its way through float64.
    return Likeness(error, dtype is not I64, log2(smallest), log2(greatest + 1), least < 0)


def of_values(values: Array) -> Likeness:
    powers = np.log2(np.abs(values[np.isfinite(values) & (values != 0)]))
    low, high = (float(powers.min()), float(powers.max())) if powers.size else (0, 0)
    same = Likeness(0, True, low, high, bool((values < 0).any()))
    return same if np.array_equal(round_to(values, F32), values, equal_nan=True) else _rounded(same)


def _rounded(real: Likeness, times: int = 1) -> Likeness:
    """What becomes of a result in real arithmetic when it is computed with this many roundings."""
    in_range = real.low >= _LEAST_NORMAL and real.high <= _GREATEST
    error = real.error + times * _ROUNDING if in_range else inf
    # float64 has over twice the digits, so one + - * / or sqrt rounds through it as it does directly.
    return replace(real, error=error, nearest=real.exact and times == 1)


def chosen(parts: Sequence[Likeness]) -> Likeness:
    """Elements picked from several tensors. Rounding keeps their order, so it may be by size."""
    return Likeness(
        max(x.error for x in parts),
        all(x.nearest for x in parts),
        min(x.low for x in parts),
        max(x.high for x in parts),
        any(x.signed for x in parts),
    )


def negated(x: Likeness) -> Likeness:
    return replace(x, signed=True)


def magnitude(x: Likeness) -> Likeness:
    return replace(x, signed=False)


def total(terms: Likeness, count: int) -> Likeness:
    """A sum in any order."""
    if count < 2:
        return terms
    real = replace(terms, high=terms.high + log2(count))
    if terms.signed:  # what is left after cancelling may be one last digit, or nothing but earlier errors
        real = replace(real, low=terms.low - 24, error=0 if terms.exact and count == 2 else inf)
    return _rounded(real, count - 1)


def mean(terms: Likeness, count: int) -> Likeness:
    return quotient(total(terms, count), of_values(np.array(float(count))))


def product(x: Likeness, y: Likeness) -> Likeness:
    return _rounded(Likeness(x.error + y.error, False, x.low + y.low, x.high + y.high, x.signed or y.signed))


def quotient(x: Likeness, y: Likeness) -> Likeness:
    return product(x, _raised(y, -1))


def square(x: Likeness) -> Likeness:
    return magnitude(product(x, x))


def root(x: Likeness) -> Likeness:
    return _rounded(_raised(x, 0.5))


def reciprocal(x: Likeness) -> Likeness:
    return _rounded(_raised(x, -1))


def power(x: Likeness, exponent: float) -> Likeness:
    """`pow` may be off by a whole last place, which is two roundings."""
    return _rounded(_raised(x, exponent), 2)


def _raised(x: Likeness, exponent: float) -> Likeness:
    low, high = sorted((x.low * exponent, x.high * exponent))
    error = x.error * abs(exponent) if x.error < inf else inf
    return Likeness(error, False, low, high, x.signed and exponent % 2 == 1)
