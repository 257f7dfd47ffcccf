"""The values of some keys that best explain measured times, from few runs of the simulator.

A time is close to a sum of terms, each in proportion to one key (a cost) or to its inverse (a rate).
Each round schedules anew, and finds those terms by turning one key at a time under the fixed schedules.
SciPy then solves that simple model for some steps, and each is kept if the simulator agrees that it is better.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from npusim.ir import Array

Simulator = Callable[[Array, bool], Array]
"""From values of the keys to each row's predicted over measured time. True asks for new schedules."""

ROUNDS = 3
_STEPS = 4  # in each round
_PROBE = 0.85  # downwards, since some keys may not pass 1
_REACH = np.log(10)  # the longest step of one round
_NOISE = 0.03  # larger errors count in proportion and not by their squares, so outliers do not rule
_PULL = 0.01  # towards the last values, so that a key that the data leaves open stays where it is
_SETTLED = 0.1  # a round that gains a smaller share is the last
_NEAR = np.log(1.15)  # and so is one that moves no key further


class Fit(NamedTuple):
    values: Array
    spreads: Array
    """One standard error of each value's logarithm. It is infinite if the key changes no prediction."""
    partners: list[int | None]
    """For each key, another whose effect on these rows is nearly the same."""


def fit(
    simulate: Simulator,
    weights: Array,
    start: Array,
    limits: tuple[Array, Array],
    done: Callable[[int], None],
) -> Fit:
    """`weights` has each row's share of the error that is minimised."""

    def loss(ratios: Array) -> float:
        return float(weights @ (np.hypot(ratios - 1, _NOISE) - _NOISE))

    values = start
    for count in range(ROUNDS):
        model = _Model(simulate, values, simulate(values, True))
        first, before = values, loss(model.ratios)
        for _ in range(_STEPS):
            step, last = model.best_step(weights, np.log(limits / values)), loss(model.ratios)
            for share in (1, 0.3):
                if loss(found := simulate(trial := values * np.exp(share * step), False)) < last:
                    values = trial
                    model.move(share * step, found)
                    break
            if loss(model.ratios) > (1 - _SETTLED / _STEPS) * last:
                break
        done(count + 1)
        moved = abs(np.log(values / first)).max()
        # A key far from its value gains little at first.
        if moved < _NEAR or (loss(model.ratios) > (1 - _SETTLED) * before and moved < 1):
            break
    return Fit(values, *model.certainty())


class _Model:
    """Predicted over measured time near some values of the keys."""

    def __init__(self, simulate: Simulator, values: Array, ratios: Array) -> None:
        self.ratios = ratios
        probes = values * np.where(np.eye(len(values)), _PROBE, 1)
        changes = np.stack([simulate(probe, False) - ratios for probe in probes], axis=1)
        self.powers = np.where(changes.sum(axis=0) > 0, -1, 1)
        self.terms = changes / (_PROBE**self.powers - 1)

    def move(self, step: Array, ratios: Array) -> None:
        """Follows a step without new probes."""
        self.ratios, self.terms = ratios, self.terms * np.exp(self.powers * step)

    def best_step(self, weights: Array, limits: Array) -> Array:
        """The logarithm of the factor for each key."""

        def residuals(step: Array) -> Array:
            errors = self.ratios + self.terms @ (np.exp(self.powers * step) - 1) - 1
            softened = errors / np.sqrt(np.hypot(errors, _NOISE) + _NOISE)
            return np.concatenate([softened * np.sqrt(weights), _PULL * step])

        bounds = np.clip(limits[0], -_REACH, -1e-12), np.clip(limits[1], 1e-12, _REACH)
        # From a bound, the solver would creep.
        step: Array = least_squares(
            residuals, np.clip(0, bounds[0] + 0.01, bounds[1] - 0.01), bounds=bounds
        ).x
        return np.where(self.terms.any(axis=0), np.clip(step, *limits), 0)

    def certainty(self) -> tuple[Array, list[int | None]]:
        slopes = self.terms / np.maximum(self.ratios, 1e-9)[:, None]
        noise = max(_NOISE, float(np.median(abs(self.ratios - 1))))
        covariance = np.linalg.inv(slopes.T @ slopes / noise**2 + 1e-4 * np.eye(len(self.powers)))
        spreads = np.sqrt(covariance.diagonal())
        correlation = abs(covariance) / np.outer(spreads, spreads) - np.eye(len(spreads))
        partners = [int(row.argmax()) if row.max() > 0.9 else None for row in correlation]
        return np.where(slopes.any(axis=0), spreads, np.inf), partners
