"""A search through the steps of a program, over the ways to keep its live tensors and to tile each op."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import inf
from typing import NamedTuple

from npusim.schedule.forecast import Option, with_head_start
from npusim.schedule.plans import Pin
from npusim.target import Target
from npusim.target.memories import constant_memory, memories, resident_limits

_MAX_RESIDENT = 64  # tensors at a time, which keeps placing them linear in the size of the graph
_MAX_WAYS = 8  # of keeping the live tensors
_MAX_PATHS = 4  # to each of those


class Wish(NamedTuple):
    """What a step is planned to gain by fetching its weights early."""

    bytes: float = 0
    """The space that they need during the step before."""
    lead: float = 0
    """How long the bus must be idle for them."""
    gain: float = 0


class Kept(NamedTuple):
    slot: int
    """A number that no other live tensor has. Repeated layers reuse theirs."""
    memory: str
    bytes: int


class Fork(NamedTuple):
    """All that sets one step's choices apart from another's."""

    task: Hashable
    pin: Pin
    slots: tuple[int | None, ...]
    """For each operand and result."""
    born: tuple[tuple[Kept | None, ...], ...]
    """For each new tensor, the ways to keep it."""
    dying: tuple[int, ...]
    settled: tuple[int, ...]
    """Tensors so old that all paths must now keep them as the quickest does."""


class Trail(NamedTuple):
    """Where a path through the steps so far has led."""

    cycles: float
    """Behind the quickest."""
    idle: float
    """How long the bus for weights has been idle."""
    unused: float
    """Bytes that the last step left alone."""
    kept: tuple[Kept, ...]


class Turn(NamedTuple):
    """The last step of a path."""

    before: int
    """The path that it continues."""
    born: tuple[Kept | None, ...]
    wish: Wish
    cycles: float


Options = Callable[[tuple[str | None, ...]], tuple[Sequence[Option], float]]
"""The ways to run an op, and its launch time, if its operands and results are in these on-chip memories."""

_Arrival = tuple[Trail, Turn]


class Pathfinder:
    def __init__(self, target: Target) -> None:
        self.target, self.limits, self.memories = target, resident_limits(target), memories(target)
        bus = self.memories[constant_memory(target)]
        self.fill_rate = min(bus.core_rate, bus.bus_rate / target.cores)

    def extend(
        self, trails: Sequence[Trail], fork: Fork, options: Options
    ) -> tuple[tuple[Trail, ...], list[Turn]]:
        """The paths that are worth following after one more step, the quickest first."""
        options = cache(options)
        # If no path leaves the step enough space, allocation will send a tensor to DRAM after all.
        found = self._continued(trails, fork, options, False) or self._continued(trails, fork, options, True)
        for group in found.values():
            group.sort(key=lambda arrival: (arrival[0].cycles, -arrival[0].idle))
        ranked = sorted(found, key=lambda kept: (found[kept][0][0].cycles, -len(kept)))
        old = [[x for x in kept if x.slot in fork.settled] for kept in ranked]
        ranked = [kept for kept, settled in zip(ranked, old) if settled == old[0]][:_MAX_WAYS]
        arrivals = [arrival for kept in ranked for arrival in self._hopeful(found[kept])]
        quickest = arrivals[0][0].cycles
        return (
            tuple(Trail(round(x.cycles - quickest), round(x.idle), x.unused, x.kept) for x, _ in arrivals),
            [turn for _, turn in arrivals],
        )

    def _continued(
        self, trails: Sequence[Trail], fork: Fork, options: Options, evicting: bool
    ) -> dict[tuple[Kept, ...], list[_Arrival]]:
        ways: dict[tuple[Kept, ...], dict[int, Trail]] = defaultdict(dict)
        for index, trail in enumerate(trails):
            ways[trail.kept][index] = trail
        # Many results of one op are kept alike, or their combinations would have no end.
        alike = (tuple(choices[end] for choices in fork.born) for end in (0, -1))
        births = list(product(*fork.born) if len(fork.born) < 3 else alike)
        found: dict[tuple[Kept, ...], list[_Arrival]] = defaultdict(list)
        for (kept, before), born in product(ways.items(), births):
            live = (*kept, *filter(None, born))
            if evicting or self._allowed(live, born, fork.pin):
                held: dict[int | None, str] = {x.slot: x.memory for x in live}
                taken = 0 if evicting else sum(x.bytes for x in live if x.memory == "scratchpad")
                after = tuple(sorted(x for x in live if x.slot not in fork.dying))
                ahead = options(tuple(map(held.get, fork.slots))), self.target.scratchpad.bytes - taken
                for state, index, wish, cycles in self._arrivals(before, fork.pin, *ahead):
                    found[after].append((Trail(*state, after), Turn(index, born, wish, cycles)))
        return found

    def _allowed(self, live: Sequence[Kept], born: Sequence[Kept | None], pin: Pin) -> bool:
        for memory in {new.memory for new in born if new}:
            limit = self.memories[memory].bytes if pin.resident else self.limits[memory]
            if sum(x.bytes for x in live if x.memory == memory) > limit:
                return False
        return bool(pin.resident) or not any(born) or len(live) <= _MAX_RESIDENT

    def _arrivals(
        self, before: Mapping[int, Trail], pin: Pin, ways: tuple[Sequence[Option], float], space: int
    ) -> Iterator[tuple[tuple[float, float, float], int, Wish, float]]:
        """Each way to run an op in `space` bytes, after the path that suits it best."""
        (options, launch), quickest = ways, inf
        prefetch = self.target.dma.prefetch and pin.prefetch is not False
        for option in options:
            size, early, cold, warm, busy, spare = option
            total = inf
            for number, (so_far, since, unused, _) in before.items() if size <= space else ():
                if so_far + warm < total and so_far + warm - spare - launch <= quickest:
                    times = with_head_start(option, since + launch if prefetch and 0 < early <= unused else 0)
                    if so_far + times[0] < total:
                        (cycles, idle), total, index, idle_before = times, so_far + times[0], number, since
            if total == inf:
                continue
            # The bus may stay idle through several steps, and then fill what they leave alone. The oldest of
            # them drops out of reach.
            carried = min(
                idle_before * (1 - 1 / self.target.policy.prefetch_ops), (space - size) / self.fill_rate
            )
            idle = min(idle + idle_before * (busy == 0), cycles + carried)
            quickest, gain = min(quickest, total), cold - cycles
            if total - idle - launch <= quickest:
                wish = Wish(early, max(0, gain - launch), gain) if gain else Wish()
                yield (total, idle, space - size), index, wish, cycles

    def _hopeful(self, arrivals: Sequence[_Arrival]) -> list[_Arrival]:
        """Of the paths to one way of keeping tensors, those that the next step's early weights could make the best."""
        hopeful: list[_Arrival] = []
        for trail, turn in arrivals:
            hope = trail.cycles - trail.idle
            beaten = (x.unused >= trail.unused and x.cycles - x.idle <= hope for x, _ in hopeful)
            if hope - self.target.op_cycles <= arrivals[0][0].cycles and not any(beaten):
                hopeful.append((trail, turn))
        return hopeful[: _MAX_PATHS - 1] + hopeful[_MAX_PATHS - 1 :][-1:]
