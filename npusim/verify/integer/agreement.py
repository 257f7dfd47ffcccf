"""Whether a tensor of the lowering agrees with the source's, to within the rounding of its codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npusim.ir import Array
from npusim.verify.budgets import Budget
from npusim.verify.findings import Finding
from npusim.verify.links import Link
from npusim.verify.measure import relative_error, rms, scale_of, worst_place

_FLOAT_ERROR = 2.0**-14  # of f32 arithmetic and of a 16-bit multiplier, as a part of the largest value
_TWICE_ROUNDED = 0.26  # codes: what rounding twice adds to half a code
_ONE_SIDED, _LEAST_SAMPLE = 0.15, 64  # truncation leaves a quarter of the codes further off than that


@dataclass(frozen=True, eq=False)
class Agreement:
    """Both tensors have the lowering's layout, and count in codes if `step` is given."""

    got: Array
    want: Array
    budget: Array
    step: Array | None

    @staticmethod
    def of(data: Array, want: Array, link: Link, budget: Budget, codes: bool) -> "Agreement":
        want = link.as_lowered(want, data.shape)
        if not codes:
            return Agreement(data, want, budget.allowed(want) if budget != Budget() else np.zeros(()), None)
        step = np.abs(link.params.scale) if link.params else np.ones(())
        allowed = budget.allowed(want, step) / step if budget != Budget() else np.zeros(())
        return Agreement(data, link.params.steps(want) if link.params else want, allowed, step)

    @cached_property
    def _rounding(self) -> float:
        if self.step is None:
            return _FLOAT_ERROR * scale_of(self.want) if self.want.dtype.kind == "f" else 0.0
        return 0.5 + _FLOAT_ERROR * float(np.ptp(self.got)) if self.got.size else 0.0

    @cached_property
    def excess(self) -> Array:
        """The error beyond one rounding and the budget. What the source leaves undefined is free."""
        with np.errstate(invalid="ignore"):
            excess = np.asarray(np.abs(np.subtract(self.got, self.want, dtype=float)))
            if not np.isfinite(excess).all():
                free = np.isnan(self.want) | (self.got == self.want)
                excess = np.where(free, 0, np.nan_to_num(excess, nan=np.inf, posinf=np.inf))
        return np.asarray(np.maximum(excess - (self._rounding + self.budget), 0))

    @cached_property
    def worst(self) -> float:
        return float(self.excess.max(initial=0))

    @property
    def _lopsided(self) -> bool:
        """Whether many codes are off in one direction, as truncation or a wrong zero point leaves them."""
        if self.worst <= _TWICE_ROUNDED:
            return False
        off = self.excess > _TWICE_ROUNDED
        drift = np.abs(np.sign(self.got[off] - self.want[off]).sum())
        return bool(self.got.size >= _LEAST_SAMPLE and drift > _ONE_SIDED * self.got.size)

    @property
    def holds(self) -> bool:
        """Fixed-point arithmetic rounds more than once, so a code may be one further off than the nearest."""
        return not self.worst if self.step is None else self.worst <= 1 and not self._lopsided

    def holds_within(self, moves: Sequence[Array]) -> bool:
        """Whether the error is no more than what inner roundings were seen to do to the result."""
        noise = np.nan_to_num(np.stack(moves), posinf=0)
        peak = 3 * np.abs(noise).max(initial=0) + (self.step is not None)
        return self.worst <= peak and (rms(self.excess) <= 2 * rms(noise) or self.holds)

    @property
    def is_sparse(self) -> bool:
        """Whether most codes agree, so that these are surely the same tensor."""
        informative = np.count_nonzero(self.got != np.median(self.got))
        return bool(np.count_nonzero(self.excess > 1) < informative / 4)

    def finding(self) -> Finding:
        at = worst_place(self.excess)
        count = np.count_nonzero(
            self.excess > (0 if self.step is None else min(_TWICE_ROUNDED, self.worst / 2))
        )
        noun, style = ("values", ".8g") if self.step is None else ("codes", ".6g")
        reason = (
            f"{count:,} of {self.got.size:,} {noun} differ by more than rounding explains: "
            f"{list(at)} is {self.got[at]:{style}} and should be {self.want[at]:{style}}"
        )
        needed = self.worst + float(self.budget.max())
        return Finding(reason, relative_error(self.got, self.want), needed=needed)
