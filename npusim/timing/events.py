"""Timing one routine: its loops become runs of equal iterations, and its commands events."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.ir import Value
from npusim.limits import MAX_UNLIKE_TILES
from npusim.ops.tiling import SUMMED, Ranges, valid_size
from npusim.tiles import QUEUES, Command, Loop, Routine
from npusim.timing.clock import PORT, TICK, Clock, Event, Repeat, causes_of, cycles_of
from npusim.timing.costs import Cost, Costs

_DMA_QUEUES = QUEUES[:3]


class Usage(NamedTuple):
    """The busy cycles of each engine's busiest unit, and the bytes of all cores together."""

    matrix: int
    vector: int
    dma: int
    dram_bytes: int
    onchip_bytes: int
    vector_bytes: float
    buffer_bytes: int


class StepTime(NamedTuple):
    cycles: int
    causes: dict[str, int]
    """The cycles, by what the critical path spends them on."""
    slack: int
    """For how long before the end no core has fetched or used DRAM."""


class Core(NamedTuple):
    """What some of the cores do, all alike."""

    copies: int
    events: Sequence[Event | Repeat]
    tally: Counter[tuple[Command, Cost]]
    """How often each command runs at each cost."""


def make_event(command: Command, queue: str, cost: Cost, tokens: Sequence[str]) -> Event:
    cause = "dma" if cost.dma >= cost.work else "vector" if cost.vector > cost.matrix else "matrix"
    work = cost.work * TICK[cause]
    lender, loan = None, 0
    if queue == "store" and cost.port:
        # A store is issued long before its tile is ready, and must not hold up the loads behind it.
        lender, loan = PORT, work
    elif queue != "vector" and cost.vector:
        lender, loan = QUEUES.index("vector"), cost.vector * TICK["vector"]
    waits, signals = (tuple(map(tokens.index, names)) for names in (command.waits, command.signals))
    latency, gap = cost.latency * TICK["latency"], cost.gap * TICK["latency"]
    holds_port = bool(cost.port) and queue != "store"
    return Event(QUEUES.index(queue), waits, signals, latency, gap, work, holds_port, lender, loan, command)


class Timer:
    """One routine for one task, with the extents that the chip works on."""

    def __init__(self, costs: Costs, routine: Routine, extents: Mapping[str, int]) -> None:
        self.costs, self.routine, self.extents = costs, routine, extents
        self.tiling = costs.pipeline.tiling
        self.launch = costs.launch
        self._costed: dict[Hashable, tuple[Cost, Event]] = {}
        self._outcomes: dict[int, StepTime] = {}
        self._windows = {
            dim: {
                (axis, valid_size(size, extents))
                for value, axes in self.tiling.axes.items()
                for size, axis in zip(value.shape, axes)
                if axis and axis.dim == dim
            }
            for dim in self.tiling.dims
        }
        loops = [item for item in routine.walk() if isinstance(item, Loop)]
        self._banded = self.tiling.band_dim if any(loop.dim == SUMMED for loop in loops) else None
        self.cores = list(self._distinct_cores())

    def clock(self, lead: int) -> Clock:
        """A clock at 0 when the fetch queue may start, which is `lead` cycles before the step does."""
        return Clock(list(self.routine.tokens.values()), (lead + self.launch) * TICK["launch"], bool(lead))

    def outcome(self, lead: int = 0) -> StepTime:
        if lead not in self._outcomes:
            clocks = [self.clock(lead) for _ in self.cores]
            for clock, core in zip(clocks, self.cores):
                clock.run(core.events)
            end = max(max(clock.done) for clock in clocks)
            fetched = max(max(clock.done[0], clock.done[PORT]) for clock in clocks)
            causes, early = causes_of(end), lead
            for cause in ("launch", "latency", "dma", "vector", "matrix"):
                # What the critical path did before the step began belongs to the step before.
                before = min(early, causes[cause])
                causes[cause], early = causes[cause] - before, early - before
            cycles = cycles_of(end) - lead
            self._outcomes[lead] = StepTime(cycles, causes, min(cycles, cycles_of(end) - cycles_of(fetched)))
        return self._outcomes[lead]

    @cached_property
    def usage(self) -> Usage:
        busy, totals = [], []
        for core in self.cores:
            queues: Counter[str] = Counter()
            scaled = [Cost()]
            for (command, cost), times in core.tally.items():
                queues[command.queue(self.costs.pipeline)] += cost.dma * times
                scaled.append(Cost(*(times * part for part in cost)))
            total = Cost(*map(sum, zip(*scaled)))
            busy.append(
                (total.matrix, total.vector, max(total.port, *(queues[name] for name in _DMA_QUEUES)))
            )
            moved = total.dram_bytes, total.onchip_bytes, total.vector_bytes, total.buffer_bytes
            totals.append([core.copies * part for part in moved])
        return Usage(*map(max, zip(*busy)), *map(sum, zip(*totals)))

    def _distinct_cores(self) -> Iterator[Core]:
        alike: dict[Hashable, list[int]] = {}
        for core in range(self.routine.cores):
            alike.setdefault(self._share(self.routine.body, core), []).append(core)
        for cores in alike.values():
            tally: Counter[tuple[Command, Cost]] = Counter()
            yield Core(len(cores), self._events(self.routine.body, {}, {}, cores[0], 1, tally), tally)

    def _share(self, body: Sequence[Command | Loop], core: int) -> Hashable:
        """All that sets one core's work apart from another's."""
        shares: list[Hashable] = []
        for loop in (item for item in body if isinstance(item, Loop)):
            if loop.cores > 1 and loop.dim == self._banded:
                shares.append(core % loop.cores)
            elif loop.cores > 1:
                shares.append(tuple((times, self._look(loop, x)) for times, x in self._runs(loop, {}, core)))
            shares.append(self._share(loop.body, core // loop.cores))
        return tuple(shares)

    def _events(
        self,
        body: Sequence[Command | Loop],
        ranges: Ranges,
        looks: Mapping[str, Hashable],
        core: int,
        times: int,
        tally: Counter[tuple[Command, Cost]],
    ) -> list[Event | Repeat]:
        events: list[Event | Repeat] = []
        for item in body:
            if isinstance(item, Command):
                cost, event = self._cost(item, ranges, looks)
                tally[item, cost] += times
                events.append(event)
                continue
            for repeats, tile in self._runs(item, ranges, core):
                inside = {**ranges, item.dim: tile}, {**looks, item.dim: self._look(item, tile)}
                inner = self._events(item.body, *inside, core // item.cores, times * repeats, tally)
                if len(inner) == 1 and isinstance(inner[0], Repeat):  # one long loop folds better than a nest
                    events.append(Repeat(repeats * inner[0].times, inner[0].body))
                else:
                    events += inner if repeats == 1 else [Repeat(repeats, inner)]
        return events

    def _cost(self, command: Command, ranges: Ranges, looks: Mapping[str, Hashable]) -> tuple[Cost, Event]:
        pipeline = self.costs.pipeline
        key = command, *map(looks.get, command.dims(pipeline))
        if key not in self._costed:
            shapes: dict[Value, list[int]] = {}

            def shape_of(value: Value) -> list[int]:
                if value not in shapes:
                    shapes[value] = list(map(len, self.tiling.box(value, ranges, self.extents)))
                return shapes[value]

            cost = self.costs.cost(command, shape_of, self.routine.cores)
            event = make_event(command, command.queue(pipeline), cost, list(self.routine.tokens))
            self._costed[key] = cost, event
        return self._costed[key]

    def _look(self, loop: Loop, tile: range) -> Hashable:
        """What the cost of a tile depends on."""
        covers = ((axis.cover(tile), size) for axis, size in self._windows[loop.dim])
        return tuple(max(0, min(cover.stop, size) - max(cover.start, 0)) for cover, size in covers)

    def _runs(self, loop: Loop, ranges: Ranges, core: int) -> list[tuple[int, range]]:
        """A core's tiles as (count, first tile). Only those at an edge differ from the rest."""
        starts = loop.starts(self.tiling, ranges, self.extents, core)

        def tile(index: int) -> range:
            return loop.tile(starts[index], self.tiling, self.extents)

        def at_edge(index: int) -> bool:
            part = tile(index)
            covers = ((axis.cover(part), size) for axis, size in self._windows[loop.dim])
            clipped = any(cover.start < 0 or cover.stop > size for cover, size in covers)
            return clipped or len(part) < loop.step or loop.dim == self._banded

        first, stop = 0, len(starts)
        while first < stop and at_edge(first) and first <= MAX_UNLIKE_TILES:
            first += 1
        while first < stop and at_edge(stop - 1) and len(starts) - stop <= MAX_UNLIKE_TILES:
            stop -= 1
        if first + len(starts) - stop > MAX_UNLIKE_TILES:
            raise NpusimError(f"the loop over {loop.dim} has more than {MAX_UNLIKE_TILES:,} unlike tiles")
        middle = [(stop - first, tile(first))] if first < stop else []
        head, tail = (
            [(1, tile(index)) for index in edge] for edge in (range(first), range(stop, len(starts)))
        )
        return head + middle + tail
