"""Finds a good design in a space that is too large to list, by SciPy's differential evolution.

Two facts make estimates go further. A design's area needs none, and less of a resource is never faster.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from npusim.explore.pareto import resources
from npusim.explore.space import Axes, Design, is_number
from npusim.ir import Array

_POPULATION, _GENERATIONS = (
    16,
    8,
)  # short runs from fresh points escape a poor corner sooner than one long run
_ROUNDS, _DRAWS = 8, 24  # of designs at the edge of the best one's cost, after each run
_IDLE_RUNS = 5  # that find nothing new to estimate, after which the space is taken as exhausted

_Point = tuple[int, ...]


class Score(NamedTuple):
    """Less is better, and the first comes first."""

    miss: float
    """How far a design is from its goals."""
    cost: float
    too_slow: float
    """The part of `miss` that a design with fewer resources would have too."""


class _Spent(Exception):
    pass


class Search:
    """Asks for the `scores` of at most `budget` designs, several at a time. `least_cost` needs no estimate."""

    def __init__(
        self,
        axes: Axes,
        scores: Callable[[Sequence[Design]], Sequence[Score]],
        least_cost: Callable[[Design], float],
        budget: int,
        seed: int,
    ) -> None:
        signs = resources(axes)
        # A point holds the place of each key's value, and a resource's values run from cheap to dear.
        self._axes = {
            key: sorted(each, reverse=signs.get(key, 1) < 0) if all(map(is_number, each)) else each
            for key, each in axes.items()
        }
        self._ordered, self._sizes = np.array([key in signs for key in axes]), list(map(len, axes.values()))
        self._scores, self._budget, self._rng = scores, budget, np.random.default_rng(seed)
        self._floor = cache(lambda point: least_cost(self._design(point)))
        self._known: dict[_Point, Score] = {}
        self._slow = np.zeros((0, len(axes) + 1))  # points that are too slow, each with its miss
        self._best = inf  # the least cost that meets the goals

    def run(self) -> None:
        from scipy.optimize import differential_evolution

        bounds, idle = [(0, size - 1) for size in self._sizes], 0
        with suppress(_Spent):
            while idle < _IDLE_RUNS and len(self._known) < prod(self._sizes):
                before, start = (
                    len(self._known),
                    self._rng.integers(0, self._sizes, (_POPULATION, len(bounds))),
                )
                if self._best == inf:  # the dearest design meets the goals if any does
                    start[0] = np.subtract(self._sizes, 1)
                differential_evolution(
                    self._ranks, bounds, strategy="rand1bin", maxiter=_GENERATIONS, init=start, tol=0, polish=False,
                    integrality=[True] * len(bounds), vectorized=True, updating="deferred", rng=self._rng,
                )  # fmt: skip
                for _ in range(_ROUNDS):
                    edge = dict.fromkeys(self._at_the_edge() for _ in range(_DRAWS))
                    self._estimate(list(filter(self._is_open, edge))[: _POPULATION // 2])
                idle = idle + 1 if len(self._known) == before else 0

    def _ranks(self, population: Array) -> Array:
        """One number for each point. A near miss may outrank a dear design, since the best lies between them."""
        points = list(map(tuple, population.T.astype(int).tolist()))
        self._estimate(list(filter(self._is_open, dict.fromkeys(points))))
        scores = [
            self._known.get(point) or (self._least_miss(point), self._floor(point) or inf) for point in points
        ]
        return np.array([min(np.log(cost) + 2 * miss, 1e6) for miss, cost, *_ in scores])

    def _at_the_edge(self) -> _Point:
        """A variant of the best point that is cheaper, and has no room for more of any resource."""
        best = min(self._known, key=self._known.__getitem__)
        kept = self._rng.random(len(best)) < 0.5
        point = np.where(kept, best, self._rng.integers(0, self._sizes))
        for step in (-1, 1) if self._best < inf and self._floor(best) else ():
            axes = np.flatnonzero(self._ordered).tolist()
            while axes and (step > 0 or self._floor(tuple(point.tolist())) >= self._best):
                axis, moved = axes[self._rng.integers(len(axes))], point.copy()
                moved[axis] += step
                inside = 0 <= moved[axis] < self._sizes[axis]
                if inside and (step < 0 or self._floor(tuple(moved.tolist())) < self._best):
                    point = moved
                else:
                    axes.remove(axis)
        return tuple(point.tolist())

    def _design(self, point: _Point) -> Design:
        return {key: values[index] for (key, values), index in zip(self._axes.items(), point)}

    def _least_miss(self, point: _Point) -> float:
        places = self._slow[:, :-1]
        above = np.where(self._ordered, places >= point, places == point).all(axis=1)
        return float(self._slow[above, -1].max(initial=0))

    def _is_open(self, point: _Point) -> bool:
        """Whether only an estimate can tell if a point beats the best."""
        return point not in self._known and self._floor(point) < self._best and not self._least_miss(point)

    def _estimate(self, points: list[_Point]) -> None:
        points = points[: self._budget - len(self._known)]
        for point, score in zip(points, self._scores(list(map(self._design, points)))):
            self._known[point] = score
            self._best = self._best if score.miss else min(self._best, score.cost)
            if score.too_slow:
                self._slow = np.vstack([self._slow, (*point, score.too_slow)])
        if len(self._known) >= self._budget:
            raise _Spent
