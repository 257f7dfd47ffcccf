"""A timeline of bounded size, in the JSON trace format that Perfetto opens."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from math import inf, nextafter
from typing import Any

from npusim.tiles import QUEUES, Command, TileProgram
from npusim.timing.clock import cycles_of, unfolded
from npusim.timing.timeline import Timed, Timeline

FORMAT = 1
MAX_SLICES = 20_000

_TRACKS = ("ops", *QUEUES)

_Slice = tuple[str, str, int, int]  # track, name, first cycle, end


def trace(
    program: TileProgram, extents: Mapping[str, int] | None = None, max_slices: int = MAX_SLICES
) -> dict[str, Any]:
    """One track of ops, and one for each queue, which shows the slowest core.

    Steps share `max_slices` evenly. The instructions that a step has no room for become one slice
    on each queue, and if the steps themselves are too many, neighbours are drawn as one.
    """
    steps, timings = program.steps, list(Timeline(program).run(extents))
    starts = [0, *accumulate(timed.time.cycles for timed in timings)]
    merged = max(1, -(-len(steps) // max_slices))
    quota = max_slices // max(1, len(steps)) - len(_TRACKS) - 1
    slices: list[_Slice] = []
    for index in range(0, len(steps), merged):
        stop = min(index + merged, len(steps))
        name = steps[index].op.name + f" and {stop - index - 1} more" * (stop - index > 1)
        slices.append(("ops", name, starts[index], starts[stop]))
        if quota >= 0:
            slices += _instructions(timings[index], starts[index], quota)

    nanoseconds = 1e9 / program.target.clock_hz
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "tid": tid, "name": "thread_name", "args": {"name": name}}
        for tid, name in enumerate(_TRACKS)
    ]
    events.append({"ph": "M", "pid": 0, "name": "process_name", "args": {"name": program.target.name}})
    for track, name, start, end in slices:
        # Perfetto rounds `ts` and `dur` apart, and drops a slice that then overlaps its neighbour.
        first, last = round(start * nanoseconds), round(end * nanoseconds)
        times = {"ts": _microseconds(first), "dur": _microseconds(last - first)}
        where = {"ph": "X", "pid": 0, "tid": _TRACKS.index(track), "cat": track, "name": name}
        events.append(where | times | {"args": {"start": start, "cycles": end - start}})
    about = {"format": FORMAT, "clock_hz": program.target.clock_hz, "cycles": starts[-1]}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _microseconds(nanoseconds: int) -> float:
    """A number that gives these nanoseconds back, whether its reader rounds or truncates."""
    value = nanoseconds / 1000
    return value if value * 1000 >= nanoseconds else nextafter(value, inf)


def _instructions(timed: Timed, start: int, quota: int) -> Iterator[_Slice]:
    events, origin = timed.timer.events, start - timed.lead.longest
    clock, whole = timed.timer.clock(timed.lead), timed.timer.clock(timed.lead)
    if clock.fetched:
        until = origin + cycles_of(clock.done[0])
        yield "fetch", "fetch ahead", until - cycles_of(sum(clock.fetched)), until
    for event in islice(unfolded(events), quota):
        begin, end = map(cycles_of, clock.issue(event))
        if end > begin:
            yield QUEUES[event.queue], str(Command(*event.command[:2])), origin + begin, origin + end
    whole.run(events)
    drawn = sum(1 for _ in islice(unfolded(events), quota + 1)) <= quota
    for queue, shown, done in zip(QUEUES, map(cycles_of, clock.done), map(cycles_of, whole.done)):
        if done > shown and not drawn:
            yield queue, "further instructions and waits", origin + shown, origin + done
