"""The steps of a program, one after another."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.ir import resolve_extents
from npusim.tiles import Step, TileProgram
from npusim.tiles.tasks import Task
from npusim.timing.costs import Costs
from npusim.timing.counts import macs
from npusim.timing.events import StepTime, Timer


class Timed(NamedTuple):
    """One step of one run."""

    timer: Timer
    lead: int
    """How long before the step its fetch queue may start."""
    macs: int

    @property
    def outcome(self) -> StepTime:
        return self.timer.outcome(self.lead)


class Timeline:
    """Times a program for any extents. What two steps or two runs have in common is timed once."""

    def __init__(self, program: TileProgram) -> None:
        self.program = program
        self._costs: dict[Task, Costs] = {}
        self._timers: dict[Hashable, Timer] = {}

    def run(self, extents: Mapping[str, int] | None = None) -> Iterator[Timed]:
        valid = resolve_extents(self.program.graph, extents)
        padded = self.program.padded(valid)
        known: dict[Hashable, tuple[Timer, int]] = {}
        slack = 0
        for step in self.program.steps:
            try:
                key = step.task, step.routine
                if key not in known:
                    timer = self._timer(step, padded)
                    known[key] = timer, sum(macs(op, valid) for op in timer.costs.matrix_ops)
                timer, count = known[key]
                timed = Timed(timer, slack if step.prefetch else 0, count)
                slack = timed.outcome.slack
            except NpusimError as error:
                raise NpusimError(f"cannot time {step.op!r}: {error}") from None
            yield timed

    def _timer(self, step: Step, extents: Mapping[str, int]) -> Timer:
        if step.task not in self._costs:
            self._costs[step.task] = Costs(step.task, self.program.target)
        key = step.task, step.routine, *map(extents.get, step.task.pipeline.tiling.graph.extents)
        if key not in self._timers:
            self._timers[key] = Timer(self._costs[step.task], step.routine, extents)
        return self._timers[key]
