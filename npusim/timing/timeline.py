"""The steps of a program, one after another."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.ir import resolve_extents
from npusim.ops.routing import expected_blocks, routed_views
from npusim.target import Target
from npusim.target.memories import constant_memory
from npusim.tiles import Step, TileProgram
from npusim.tiles.stages import Pipeline
from npusim.timing.clock import RESOURCES
from npusim.timing.costs import CostModel
from npusim.timing.counts import macs
from npusim.timing.events import NO_LEAD, Lead, StepTime, Timer


class Timed(NamedTuple):
    """One step of one run."""

    timer: Timer
    lead: Lead
    macs: int

    @property
    def time(self) -> StepTime:
        return self.timer.time(self.lead)


class Progress:
    """How far the steps so far have come, and so what head start the next one can have."""

    def __init__(self, target: Target) -> None:
        self._finished = [0]
        self._free = [0] * len(RESOURCES)
        self._weight_bus = RESOURCES.index(constant_memory(target))

    def lead(self, prefetch: int, overlap: bool) -> Lead:
        finished, free = self._finished, self._free
        if len(finished) == 1 or not (prefetch or overlap):
            return NO_LEAD
        now, lead = finished[-1], NO_LEAD
        if overlap:
            lead = Lead(None, now - finished[-2], tuple(now - max(time, finished[-2]) for time in free))
        if prefetch:
            allowed = finished[max(0, len(finished) - 1 - prefetch)]
            lead = Lead(now - max(allowed, free[0], free[self._weight_bus]), *lead[1:])
        return lead

    def advance(self, time: StepTime) -> None:
        self._finished.append(now := self._finished[-1] + time.cycles)
        for resource, idle in time.idle:
            self._free[resource] = max(self._free[resource], now - idle)


class Timeline:
    """Times a program for any extents. What two steps or two runs have in common is timed once."""

    def __init__(self, program: TileProgram) -> None:
        self.program, self._routed = program, routed_views(program.graph)
        self._models: dict[Pipeline, CostModel] = {}
        self._timers: dict[Hashable, Timer] = {}

    def run(self, extents: Mapping[str, int] | None = None) -> Iterator[Timed]:
        valid = resolve_extents(self.program.graph, extents)
        padded, progress = self.program.padded(valid), Progress(self.program.target)
        valid |= expected_blocks(self._routed, valid, whole=False)
        padded |= expected_blocks(self._routed, padded, whole=True)
        known: dict[Hashable, tuple[Timer, int]] = {}
        useful = self.program.split.useful
        for step in self.program.steps:
            try:
                key = step.task, step.routine
                if (found := known.get(key)) is None:
                    count = int(sum(macs(op, valid) for op in step.task.products))
                    found = known[key] = self._timer(step, padded), count
                timer, count = found
                if step.op in useful:
                    count = int(count * useful[step.op])
                timed = Timed(timer, progress.lead(step.prefetch, step.overlap), count)
                progress.advance(timed.time)
            except NpusimError as error:
                raise NpusimError(f"cannot time {step.op!r}: {error}") from None
            yield timed

    def _timer(self, step: Step, extents: Mapping[str, int]) -> Timer:
        pipeline = step.task.pipeline
        if pipeline not in self._models:
            self._models[pipeline] = CostModel(pipeline, self.program.target)
        key = step.task, step.routine, *map(extents.get, pipeline.capacities)
        if key not in self._timers:
            self._timers[key] = Timer(self._models[pipeline], step.task, step.routine, extents)
        return self._timers[key]
