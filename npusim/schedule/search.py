"""Choosing a plan: a forecast ranks all candidates, and events decide among the best."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple

import numpy as np

from npusim.schedule.candidates import candidates, grains, orders
from npusim.schedule.forecast import Forecast, Variant
from npusim.schedule.plans import LoopNest, Pin, Tiled
from npusim.schedule.routines import build_routine, needs
from npusim.target import Target
from npusim.tiles import Routine
from npusim.tiles.program import Memory
from npusim.tiles.stages import Pipeline
from npusim.timing.costs import Costs
from npusim.timing.events import Timer

_GOOD_ENOUGH = 0.99  # stop timing when no forecast is below this share of the best time
_MAX_TIMED = 8
# A small product has few tiles, whose ragged ends the forecast misses. More of its plans are timed.
_SMALL_ELEMENTS = 1 << 16
_SMALL_MAX_TIMED = 48
_SMALL_ERROR = 0.15
_TILE_TAX = 0.0006  # for each doubling of the tiles: of two equal plans, take the shorter program
_ROOMY = 8  # a memory that holds so many array-sized tiles has no use for smaller ones


class Choice(NamedTuple):
    routine: Routine
    cycles: int


def cramped(pipeline: Pipeline, target: Target) -> bool:
    """Whether memory may force tiles that are too small to keep the engines busy."""
    dims = pipeline.tiling.dims
    array_sized = {
        name: min(size, int(dims[name].size)) for name, size in grains(pipeline.tiling, target).items()
    }
    least = needs(pipeline, array_sized, target)
    return any(_ROOMY * need > getattr(target, memory).bytes for memory, need in least.items())


class Search:
    """The plans for one task. It can be asked for the best one within any budget."""

    def __init__(self, costs: Costs, pin: Pin) -> None:
        self.costs, self.target = costs, costs.target
        tiling = costs.pipeline.tiling
        self.sizes = {name: int(dim.size) for name, dim in tiling.dims.items()}
        self.table = candidates(tiling, pin, self.target, cramped(costs.pipeline, self.target))
        allowed = [2, 1] if self.target.policy.double_buffers else [1]
        forecast, buffers = Forecast(costs, self.table), [pin.buffers] if pin.buffers else allowed
        self.variants = [
            variant
            for order in orders(tiling, pin, self.target)
            for variant in forecast.variants(order, buffers)
        ]
        self.tax = 1 + _TILE_TAX * sum(
            np.log2(size / self.table.steps[dim]) for dim, size in self.sizes.items()
        )
        elements = sum(value.type.size for value in costs.pipeline.values.values())
        small = bool(tiling.matrix_ops) and elements <= _SMALL_ELEMENTS
        self.max_timed = _SMALL_MAX_TIMED if small else _MAX_TIMED
        self.error = _SMALL_ERROR if small else 0.0
        dma = self.target.dma
        self.overhead = costs.launch + dma.load_latency_cycles + dma.store_latency_cycles
        self.routines: dict[LoopNest, Routine] = {}
        self.timed: dict[LoopNest, Choice] = {}

    def best(self, budget: int) -> Choice | None:
        """None if nothing fits `budget` bytes of scratchpad."""
        best = None
        limits: dict[Memory, int] = {"scratchpad": budget, "accumulator": self.target.accumulator.bytes}
        # The forecast only guesses at a plan's bytes. Its routine decides whether it fits.
        fitting = (
            (forecast, plan)
            for forecast, plan in self._ranked(limits)
            if all(self._routine(plan).bytes_in(memory) <= size for memory, size in limits.items())
        )
        for count, (forecast, plan) in enumerate(fitting):
            hoped = forecast - self.error * (forecast - self.overhead)
            if best and (hoped >= _GOOD_ENOUGH * best.cycles or count >= self.max_timed):
                break
            choice = self.time(plan)
            if not best or choice.cycles < best.cycles:
                best = choice
        return best

    def time(self, plan: LoopNest) -> Choice:
        if plan not in self.timed:
            routine = self._routine(plan)
            self.timed[plan] = Choice(
                routine, Timer(self.costs, routine, self.costs.pipeline.capacities).outcome().cycles
            )
        return self.timed[plan]

    def _routine(self, plan: LoopNest) -> Routine:
        if plan not in self.routines:
            self.routines[plan] = build_routine(self.costs.task, plan, self.target)
        return self.routines[plan]

    def _ranked(self, limits: Mapping[Memory, int]) -> Iterator[tuple[float, LoopNest]]:
        scores = np.stack([variant.cycles for variant in self.variants])
        for score, variant in zip(scores, self.variants):
            for memory, need in variant.needs.items():
                score[np.broadcast_to(need > limits[memory], score.shape)] = inf
        taxed, seen = (scores * self.tax).ravel(), set()
        while taxed[index := int(taxed.argmin())] < inf:
            taxed[index] = inf
            which, row = divmod(index, scores.shape[1])
            if (plan := self._plan(self.variants[which], row)) not in seen:
                seen.add(plan)
                yield scores[which, row], plan

    def _plan(self, variant: Variant, row: int) -> LoopNest:
        steps, cores = self.table
        tiling = [Tiled(dim, int(steps[dim][row]), int(cores[dim][row])) for dim in variant.order]
        # A loop that each core passes through once goes outside, so that it repeats no load.
        once = [cut for cut in tiling if cut.step < self.sizes[cut.dim] <= cut.step * cut.cores]
        repeated = [cut for cut in tiling if cut.step * cut.cores < self.sizes[cut.dim]]
        return LoopNest((*sorted(once), *repeated), variant.buffers if repeated else 1)
