"""The loop nests of one pipeline: a forecast ranks them all, and events time those that are asked for."""

from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from npusim.ir import Array
from npusim.schedule.candidates import Effort, candidates, grains, orders
from npusim.schedule.forecast import Forecast, Option, Prospects
from npusim.schedule.plans import LoopNest, Pin, Tiled
from npusim.schedule.routines import build_routine, needs
from npusim.target import Target
from npusim.target.memories import memories
from npusim.tiles import Routine
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task
from npusim.timing.costs import CostModel
from npusim.timing.events import Timer

_TILE_TAX = 0.0006  # for each doubling of the tiles: of two equal nests, take the shorter program
_BUS_TAX = 0.004  # and the one that moves less
_ROOMY = 8  # a memory that holds so many array-sized tiles has no use for smaller ones
_SLOWER = 1 + np.array([0.001, 0.01, 0.03, 0.08, 0.2, 0.5, 1.5, 6, inf])


class Ranking(NamedTuple):
    """The nests of a task that fit an empty scratchpad."""

    prospects: Prospects
    tax: Array
    """Cycles that only break ties."""
    numbers: Array
    """What `Search.nest` knows each by."""


def cramped(pipeline: Pipeline, target: Target) -> bool:
    """Whether memory may force tiles that are too small to keep the engines busy."""
    dims = pipeline.tiling.dims
    array_sized = {
        name: min(size, int(dims[name].size)) for name, size in grains(pipeline.tiling, target).items()
    }
    least = needs(pipeline, array_sized, target)
    return any(_ROOMY * need > memories(target)[memory].bytes for memory, need in least.items())


class Search:
    def __init__(self, model: CostModel, pin: Pin, effort: Effort) -> None:
        self.model, self.target, tiling = model, model.target, model.pipeline.tiling
        self.sizes = {name: int(dim.size) for name, dim in tiling.dims.items()}
        self.table = candidates(model, pin, effort, cramped(model.pipeline, self.target))
        self.orders = orders(tiling, pin, self.target)
        self.buffers = [pin.buffers] if pin.buffers else [2, 1] if self.target.policy.double_buffers else [1]
        self.forecast = Forecast(model, self.table, self.orders, self.buffers)
        self._doublings = sum(np.log2(size / self.table.steps[dim]) for dim, size in self.sizes.items())
        self.ranking, self.shortlist = cache(self._ranking), cache(self._shortlist)
        self.routine, self.timer = cache(self._routine), cache(self._timer)

    def nest(self, number: int) -> LoopNest:
        buffers, order, row = np.unravel_index(number, self.forecast.shape)
        steps, cores = self.table
        loops = [Tiled(dim, int(steps[dim][row]), int(cores[dim][row])) for dim in self.orders[order]]
        # A loop that each core passes through once goes outside, so that it repeats no load.
        once = [loop for loop in loops if loop.step < self.sizes[loop.dim] <= loop.step * loop.cores]
        repeated = [loop for loop in loops if loop.step * loop.cores < self.sizes[loop.dim]]
        return LoopNest((*sorted(once), *repeated), self.buffers[buffers] if repeated else 1)

    def _ranking(self, task: Task) -> Ranking:
        prospects = self.forecast.of(task)
        numbers = np.flatnonzero((prospects.bytes <= self.target.scratchpad.bytes) & (prospects.cold < inf))
        prospects = prospects.take(numbers)
        doublings = np.broadcast_to(self._doublings, self.table.rows)[numbers % self.table.rows]
        return Ranking(prospects, _TILE_TAX * doublings * prospects.warm + _BUS_TAX * prospects.busy, numbers)

    def _shortlist(self, task: Task) -> list[Option]:
        """A few nests that stand for all: for each of several times, the one that needs the least memory."""
        prospects, tax, _ = self.ranking(task)
        if not len(tax):
            return []
        prospects = prospects._replace(cold=prospects.cold + tax, warm=prospects.warm + tax)
        scores = [prospects.cold]
        if self.target.dma.prefetch and prospects.early.any():
            scores += [
                prospects.warm,
                np.maximum(prospects.warm, prospects.busy),
            ]  # after idle steps, and after like ones
        rising, rows = np.argsort(prospects.bytes, kind="stable"), set[int]()
        for score in scores:
            best = np.minimum.accumulate(score[rising])
            rows.update(rising[np.searchsorted(-best, -(best[-1] + 1) * _SLOWER)].tolist())
        return list(
            zip(
                *(
                    column.tolist()
                    for column in prospects.take(np.array(sorted(rows, key=lambda row: prospects.warm[row])))
                )
            )
        )

    def _routine(self, task: Task, nest: LoopNest) -> Routine:
        return build_routine(task, nest, self.target)

    def _timer(self, task: Task, nest: LoopNest) -> Timer:
        return Timer(self.model, task, self.routine(task, nest), task.pipeline.capacities)
