"""The events of one step, with loops skipped over exactly once they reach a steady state.

A time here is one integer with several fields. The top field counts cycles, and the lower ones
say how many of those the critical path spent on each cause. Sums add all fields at once, and
comparisons look at cycles first, so the breakdown of the final time comes for free.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.limits import MAX_EVENTS
from npusim.tiles import QUEUES, Command

CAUSES = ("matrix", "vector", "dma", "latency", "launch")
RESOURCES = (*QUEUES, "dram", "flash", "shared")
"""What instructions wait their turn for: the queues, and the bus of each memory that all cores use."""

_BITS = 96
_TOP = _BITS * len(CAUSES)
TICK = {cause: (1 << _TOP) + (1 << _BITS * index) for index, cause in enumerate(CAUSES)}
"""One cycle of each cause."""

_PERIODS = (1, 2, 3, 4, 6)  # in iterations; a loop with n slots to a buffer may repeat only after n


def cycles_of(time: int) -> int:
    return time >> _TOP


def causes_of(time: int) -> dict[str, int]:
    return {cause: (time >> _BITS * index) & ((1 << _BITS) - 1) for index, cause in enumerate(CAUSES)}


class Event(NamedTuple):
    """One instruction, costed."""

    queue: int
    waits: tuple[int, ...]
    signals: tuple[int, ...]
    latency: int
    """From its last token to the start of its work."""
    gap: int
    """From the end of the work before it in the queue to the start of its own."""
    work: int
    holds: tuple[int, ...]
    """Further resources that it waits for and occupies."""
    lender: int | None
    """A resource from which it takes `loan`, in whatever gaps that resource has left."""
    loan: int
    command: Command


class Repeat(NamedTuple):
    times: int
    body: "Sequence[Event | Repeat]"


def unfolded(
    body: Sequence[Event | Repeat], wanted: Callable[[Event], bool] = lambda event: True
) -> Iterator[Event]:
    """The wanted events, in the order of their issue."""
    for item in body:
        if isinstance(item, Event):
            yield from [item] * wanted(item)
        elif next(unfolded(item.body, wanted), None):
            for _ in range(item.times):
                yield from unfolded(item.body, wanted)


class Clock:
    """When each resource is next free, and when each token was sent."""

    def __init__(self, tokens: Sequence[int], gates: Sequence[int], free: Sequence[int]) -> None:
        """Each queue may start at its gate. `free` has a time for each resource."""
        self.gates, self.done = gates, list(free)
        self.tokens = [deque([0] * count) for count in tokens]
        self.events = 0
        self.fetched: deque[int] = deque()
        """For each of the next events of the `fetch` queue, the work that it has done ahead of its turn."""

    def fetch_ahead(self, events: Iterable[Event], until: int) -> None:
        """Give the first fetches the bus until the other queues start.

        Otherwise they would wait in program order behind a load that cannot begin yet.
        """
        for event in events:
            free = max(self.done[resource] for resource in (0, *event.holds))
            begin = max(self.gates[0] + event.latency, self.done[0] + event.gap, free)
            if (cycles := min(cycles_of(event.work), cycles_of(until) - cycles_of(begin))) <= 0:
                break
            self.fetched.append(cycles * TICK["dma"])
            for resource in (0, *event.holds):
                self.done[resource] = begin + self.fetched[-1]

    def run(self, body: Sequence[Event | Repeat]) -> None:
        for item in body:
            if isinstance(item, Repeat):
                self.repeat(item)
            else:
                self.issue(item)

    def issue(self, event: Event) -> tuple[int, int]:
        """Advance by one instruction, and return when its work begins and ends."""
        queue, waits, signals, latency, gap, work, holds, lender, loan, command = event
        done = self.done
        ready = self.gates[queue]
        if self.fetched and not queue:
            work, gap = work - self.fetched.popleft(), 0
        for token in waits:
            if not self.tokens[token]:
                raise NpusimError(f"deadlock: `{command}` waits for a token that nothing before it sends")
            ready = max(ready, self.tokens[token].popleft())
        begin = max(ready + latency, done[queue] + gap)
        for resource in holds:
            begin = max(begin, done[resource])
        end = begin + work
        for resource in holds:
            done[resource] = end
        if lender is not None:
            done[lender] += loan
            end = max(end, done[lender])
        done[queue] = end
        for token in signals:
            self.tokens[token].append(end)
        return begin, end

    def repeat(self, loop: Repeat) -> None:
        left = loop.times
        history = [self._state()] if left > 3 else []
        while left:
            self._iterate(loop, 1)
            left -= 1
            if history and left > 1:
                history = [*history[-2 * _PERIODS[-1] :], self._state()]
                if skipped := self._skip(loop, history, left):
                    left -= skipped
                    history = [self._state()]

    def _skip(self, loop: Repeat, history: list[list[int]], left: int) -> int:
        """Leap over iterations if the state moves in a straight line, and return their number.

        A loop body only adds and takes maxima, so it is convex in the state. If it agrees with a
        line at two neighbouring points and at a far one, it agrees everywhere between them.
        """
        now = history[-1]
        for period in _PERIODS:
            if len(history) <= 2 * period:
                break
            first, second = history[-1 - 2 * period], history[-1 - period]
            if not len(first) == len(second) == len(now):
                continue
            stride = [new - old for new, old in zip(now, second)]
            if stride != [new - old for new, old in zip(second, first)]:
                continue
            leaps = left // period
            while leaps > 1:
                self._restore([time + (leaps - 1) * step for time, step in zip(now, stride)])
                self._iterate(loop, period)
                if self._state() == [time + leaps * step for time, step in zip(now, stride)]:
                    return leaps * period
                leaps //= 2  # another queue takes the lead on the way there
            self._restore(now)
            break
        return 0

    def _iterate(self, loop: Repeat, times: int) -> None:
        self.events += times * (len(loop.body) or 1)
        if self.events > MAX_EVENTS:
            raise NpusimError(
                f"its loops do not settle within {MAX_EVENTS:,} events; "
                "check that each loop waits for a token as often as it signals it"
            )
        for _ in range(times):
            self.run(loop.body)

    def _state(self) -> list[int]:
        return self.done + [time for token in (*self.tokens, self.fetched) for time in token]

    def _restore(self, state: list[int]) -> None:
        times = iter(state)
        self.done = [next(times) for _ in self.done]
        self.tokens = [deque([next(times) for _ in token]) for token in self.tokens]
