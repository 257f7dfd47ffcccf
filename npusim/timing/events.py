"""Timing one routine. Its cores go through its loops in step, so one event stands for a command on them all."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from math import prod
from typing import NamedTuple

from npusim.ir import Value
from npusim.target.memories import constant_memory
from npusim.tiles import QUEUES, Command, Loop, Routine
from npusim.tiles.tasks import Task
from npusim.timing.clock import RESOURCES, TICK, Clock, Event, Repeat, causes_of, cycles_of, unfolded
from npusim.timing.costs import ENGINE_USAGE, Boxes, CommandCost, CostModel
from npusim.timing.engines import ShapeOf
from npusim.timing.rounds import Rounds, Team

_MAX_AHEAD = 32  # fetches that may pass the loads before them


class Lead(NamedTuple):
    """A step's head start, in cycles before the steps ahead of it have all finished."""

    fetch: int | None = None
    """When its `fetch` queue may start, without waiting for the launch."""
    step: int = 0
    """When it is launched."""
    free: tuple[int, ...] = (0,) * len(RESOURCES)
    """When earlier steps have done with each resource."""

    @property
    def longest(self) -> int:
        return max(self.step, self.fetch or 0)


NO_LEAD = Lead()


class StepTime(NamedTuple):
    cycles: int
    """How much later than the steps ahead of it a step finishes."""
    causes: dict[str, int]
    """The cycles, by what the critical path spends them on."""
    idle: tuple[tuple[int, int], ...]
    """Each resource that it uses, and for how long before the end it has done with it."""


def make_event(command: Command, cost: CommandCost, tokens: Sequence[str]) -> Event:
    cause = "dma" if cost.dma >= cost.work else "vector" if cost.vector > cost.matrix else "matrix"
    waits, signals = (tuple(map(tokens.index, names)) for names in (command.waits, command.signals))
    times = cost.latency * TICK["latency"], cost.gap * TICK["latency"], cost.work * TICK[cause]
    lender, loan = None, 0
    if cost.borrows:
        resource, cycles = cost.borrows
        lender, loan = RESOURCES.index(resource), cycles * TICK[resource if resource in TICK else "dma"]
    holds = tuple(map(RESOURCES.index, cost.holds))
    return Event(QUEUES.index(cost.queue), waits, signals, *times, holds, lender, loan, command)


class Timer:
    """One routine for one task, with the extents that the chip works on."""

    def __init__(self, model: CostModel, task: Task, routine: Routine, extents: Mapping[str, int]) -> None:
        self.model, self.task, self.routine, self.extents = model, task, routine, extents
        self.launch = model.launch(task.op.host)
        self.tally: Counter[tuple[Command, CommandCost]] = Counter()
        """How often each command runs at each cost."""
        self._rounds = Rounds(task.pipeline.tiling, routine, extents)
        self._costed: dict[Hashable, tuple[CommandCost, Event]] = {}
        self._times: dict[Lead, StepTime] = {}
        self.events = self._events(routine.body, [Team({}, {}, {})], routine.cores, 1)

    def clock(self, lead: Lead) -> Clock:
        """A clock that is at 0 when the first of the queues may start."""
        origin = lead.longest
        gates = [origin - lead.step + self.launch] * len(QUEUES)
        free = [origin - since for since in lead.free]
        free[: len(QUEUES)] = map(max, free, gates)
        if lead.fetch is not None:
            gates[0] = free[0] = free[RESOURCES.index(constant_memory(self.model.target))] = (
                origin - lead.fetch
            )
        gates, free = ([cycles * TICK["launch"] for cycles in times] for times in (gates, free))
        clock = Clock(list(self.routine.tokens.values()), gates, free)
        if lead.fetch is not None:
            clock.fetch_ahead(self._first_fetches, gates[1])
        return clock

    @cached_property
    def _first_fetches(self) -> list[Event]:
        """Those that find a free slot without waiting for any other queue."""
        tokens, found = Counter(dict(enumerate(self.routine.tokens.values()))), []
        for event in islice(unfolded(self.events, lambda event: event.queue == 0), _MAX_AHEAD):
            tokens.subtract(event.waits)
            if any(tokens[token] < 0 for token in event.waits):
                break
            found.append(event)
        return found

    def time(self, lead: Lead = NO_LEAD) -> StepTime:
        if lead not in self._times:
            clock = self.clock(lead)
            clock.run(self.events)
            end, early = max(*clock.done, lead.longest * TICK["launch"]), lead.longest
            causes = causes_of(end)
            for cause in ("launch", "latency", "dma", "vector", "matrix"):
                # What the critical path did during earlier steps belongs to them.
                before = min(early, causes[cause])
                causes[cause], early = causes[cause] - before, early - before
            idle = tuple((index, cycles_of(end) - cycles_of(clock.done[index])) for index in self._used)
            self._times[lead] = StepTime(cycles_of(end) - lead.longest, causes, idle)
        return self._times[lead]

    @cached_property
    def _used(self) -> list[int]:
        return sorted({RESOURCES.index(name) for _, cost in self.tally for name, _ in cost.demands()})

    @cached_property
    def usage(self) -> Counter[str]:
        """The busy cycles of each engine's busiest unit, and by `MEMORY_bytes` the traffic of all cores."""
        usage: Counter[str] = Counter()
        moving: Counter[str] = Counter()
        for (_, cost), times in self.tally.items():
            for part in ENGINE_USAGE:
                usage[part] += times * getattr(cost, part)
            moving[cost.queue] += times * cost.dma
            for memory, size in cost.traffic:
                usage[f"{memory}_bytes"] += times * size
                moving[memory] += times * min(cost.work, cost.dma) * self.model.memories[memory].has_bus
        usage["dma"] = max(moving.values(), default=0)
        return usage

    def _events(
        self, body: Sequence[Command | Loop], teams: Sequence[Team], copies: int, times: int
    ) -> list[Event | Repeat]:
        """`copies` cores do the same for each tile here, since only loops further in tell them apart."""
        events: list[Event | Repeat] = []
        for item in body:
            if isinstance(item, Command):
                cost, event = self._command(item, teams, copies)
                self.tally[item, cost] += times
                events.append(event)
                continue
            for repeats, working in self._rounds.of(item, teams):
                inner = self._events(item.body, working, max(1, copies // item.cores), times * repeats)
                if len(inner) == 1 and isinstance(inner[0], Repeat):  # one long loop folds better than a nest
                    events.append(Repeat(repeats * inner[0].times, inner[0].body))
                else:
                    events += inner if repeats == 1 else [Repeat(repeats, inner)]
        return events

    def _command(self, command: Command, teams: Sequence[Team], copies: int) -> tuple[CommandCost, Event]:
        dims = command.dims(self.task.pipeline)
        kinds: dict[Hashable, tuple[Team, int, int]] = {}  # by look: a team, its distinct tiles and its cores
        seen = set()
        for team in teams if dims or command.verb != "sync" else ():
            look, place = tuple(map(team.looks.get, dims)), tuple(map(team.ranges.get, dims))
            _, distinct, cores = kinds.get(look, (team, 0, 0))
            distinct += prod(team.cores.get(dim, 1) for dim in dims) * (place not in seen)
            kinds[look] = team, distinct, cores + copies * prod(team.cores.values())
            seen.add(place)
        key = command, *((look, distinct, cores) for look, (_, distinct, cores) in kinds.items())
        if key not in self._costed:
            cost = self.cost(
                command, [(self._shapes(team), tiles, cores) for team, tiles, cores in kinds.values()]
            )
            self._costed[key] = cost, make_event(command, cost, list(self.routine.tokens))
        return self._costed[key]

    def cost(self, command: Command, tiles: Sequence[tuple[ShapeOf, int, int]]) -> CommandCost:
        """A command on several cores. `tiles` has shapes, how many distinct tiles have them, and on how many cores."""
        pipeline, (verb, subject, *_) = self.task.pipeline, command
        if verb == "sync":
            return CommandCost(subject)
        if verb == "stream":
            return self.model.stream(self.task, tiles[0][0])
        if verb != "run":
            value = pipeline.values[subject]
            boxes = [Boxes(shape_of(value), distinct, cores) for shape_of, distinct, cores in tiles]
            return self.model.transfer(verb, value, self.task.storage[subject], boxes, command.multicast)
        runs = [(self.model.run(pipeline.stages[subject], shape_of), cores) for shape_of, _, cores in tiles]
        return max((run for run, _ in runs), key=lambda run: run.work)._replace(
            vector_bytes=sum(run.vector_bytes * cores for run, cores in runs),
            buffer_bytes=sum(run.buffer_bytes * cores for run, cores in runs),
        )

    def _shapes(self, team: Team) -> ShapeOf:
        shapes: dict[Value, list[int]] = {}

        def shape_of(value: Value) -> list[int]:
            if value not in shapes:
                shapes[value] = list(
                    map(len, self.task.pipeline.tiling.box(value, team.ranges, self.extents))
                )
            return shapes[value]

        return shape_of
