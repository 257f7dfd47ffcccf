"""Gives each buffer an offset in the arena, reusing the memory of those that are no longer needed."""

from bisect import bisect
from collections.abc import Iterable
from heapq import heappop, heappush

from npusim.kernels.memory import ALIGNMENT
from npusim.runtime.planning.arguments import Allocation

_HOLES_TRIED = 32  # Keeps planning linear however fragmented the arena becomes.


def allocate(buffers: Iterable[Allocation]) -> tuple[dict[Allocation, int], int]:
    """The offsets, and the size of the arena. Low offsets go first, since they are likely to be in cache."""
    offsets: dict[Allocation, int] = {}
    holes: list[tuple[int, int]] = []  # Start and end, in order. All above `top` is free too.
    live: list[tuple[int, int, int]] = []  # Last step, start and end.
    top = peak = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        while live and live[0][0] < buffer.first:
            _release(holes, *heappop(live)[1:])
        if holes and holes[-1][1] == top:
            top = holes.pop()[0]
        size = buffer.size // ALIGNMENT * ALIGNMENT + ALIGNMENT
        for index, (start, end) in enumerate(holes[:_HOLES_TRIED]):
            if end - start >= size:
                holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                break
        else:
            start, top = top, top + size
            peak = max(peak, top)
        offsets[buffer] = start
        heappush(live, (buffer.last, start, start + size))
    return offsets, peak


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect(holes, (start, end))
    if index < len(holes) and holes[index][0] == end:
        end = holes.pop(index)[1]
    if index and holes[index - 1][1] == start:
        index -= 1
        start = holes.pop(index)[0]
    holes.insert(index, (start, end))
