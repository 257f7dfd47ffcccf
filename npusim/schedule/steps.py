"""The last choices, step by step: a loop nest, addresses for its buffers, and how early it starts.

The forecast ranks the nests for the space and the head start that the step really has, and events decide
among the best. A nest is also charged for what it costs the next step's early weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from npusim.schedule.allocation import Holes, Span, common, fit, largest, without
from npusim.schedule.forecast import with_head_start
from npusim.schedule.paths import Wish
from npusim.schedule.plans import LoopNest
from npusim.schedule.search import Search
from npusim.target.memories import constant_memory
from npusim.tiles import Routine
from npusim.tiles.tasks import Task
from npusim.timing.clock import RESOURCES
from npusim.timing.events import Lead, StepTime

_GOOD_ENOUGH = 0.99  # stop timing when no forecast is below this share of the best time
_MAX_TIMED = 8
_TIMED_IN_ALL = 100  # which the distinct steps of a program share by their weight in it
# A small product has few tiles, whose ragged ends the forecast misses. More of its nests are timed.
_SMALL_ELEMENTS = 1 << 16
_SMALL_MAX_TIMED = 48
_SMALL_ERROR = 0.15


class HeadStart(NamedTuple):
    """A time at which some of a step's queues could start, and the space that is clear from then on."""

    steps: int
    lead: Lead
    holes: Holes


class Opening(NamedTuple):
    """What a step finds."""

    holes: Holes
    prefetches: tuple[HeadStart, ...]
    """The earliest first."""
    overlap: HeadStart | None
    accumulator: Holes
    """What the step before leaves alone there."""
    next_holes: Holes
    next_wish: Wish
    share: float = 1
    """Of the whole program's time, with the steps that are like it."""


class Placed(NamedTuple):
    routine: Routine
    addresses: Mapping[str, int]
    prefetch: int
    overlap: bool
    holes: Holes
    """What it leaves of the scratchpad."""
    accumulator: Holes
    time: StepTime


def best_step(search: Search, task: Task, opening: Opening) -> Placed | None:
    """None if no nest fits."""
    prospects, tax, numbers = search.ranking(task)
    launch, wish, space = search.model.launch(), opening.next_wish, sum(b - a for a, b in opening.holes)
    ahead = np.zeros(len(tax))
    for start in reversed(opening.prefetches):
        ahead[(prospects.early <= largest(start.holes)) & (prospects.early > 0)] = start.lead.longest + launch
    cycles, spare = with_head_start(prospects, ahead)
    scores = cycles + np.where(
        prospects.bytes + wish.bytes > space, wish.gain, np.maximum(wish.lead - spare, 0)
    )
    if overlap := opening.overlap:
        gain = np.minimum(_overlap_gain(search, overlap.lead), cycles)
        scores -= gain * (prospects.bytes <= largest(overlap.holes))
    scores[prospects.bytes > space] = inf
    taxed = scores + tax

    pipeline, dma = task.pipeline, search.target.dma
    small = (
        pipeline.tiling.matrix_ops and sum(x.type.size for x in pipeline.values.values()) <= _SMALL_ELEMENTS
    )
    limit, error = (_SMALL_MAX_TIMED, _SMALL_ERROR) if small else (_MAX_TIMED, 0)
    limit = min(limit, ceil(opening.share * _TIMED_IN_ALL))
    overhead = launch + dma.load_latency_cycles + dma.store_latency_cycles
    best, least, seen = None, inf, set()
    while len(taxed) and taxed[row := int(taxed.argmin())] < inf:
        if best and (scores[row] - error * (scores[row] - overhead) >= _GOOD_ENOUGH * least or limit <= 0):
            break
        taxed[row], nest = inf, search.nest(numbers[row])
        if nest in seen:
            continue
        seen.add(nest)
        if (placed := _placed(search, task, nest, opening)) is None:  # the holes are too scattered
            taxed[prospects.bytes > max(0.95 * prospects.bytes[row], largest(opening.holes))] = inf
            continue
        score, limit = placed.time.cycles + _harm(search, placed, opening), limit - 1
        if score < least:
            best, least = placed, score
    return best


def _overlap_gain(search: Search, lead: Lead) -> int:
    """How much sooner a step's engines can begin."""
    free = min(lead.free[RESOURCES.index(stage.queue)] for stage in search.model.pipeline.stages.values())
    return min(lead.step, free + search.model.launch())


def _harm(search: Search, placed: Placed, opening: Opening) -> float:
    """The cycles that the next step loses of what it was planned to gain."""
    wish, bus = opening.next_wish, RESOURCES.index(constant_memory(search.target))
    if largest(common(placed.holes, opening.next_holes)) < wish.bytes:
        return wish.gain
    idle = min((idle for resource, idle in placed.time.idle if resource == bus), default=inf)
    return max(
        0, wish.lead - (idle if search.target.policy.prefetch_ops > 1 else min(idle, placed.time.cycles))
    )


def _placed(search: Search, task: Task, nest: LoopNest, opening: Opening) -> Placed | None:
    """The nest with the earliest start for which its buffers find space."""
    routine, target = search.routine(task, nest), search.target
    inside = [name for name, buffer in routine.buffers.items() if buffer.memory == "scratchpad"]
    weights = [name for name in inside if name in task.storage and task.storage[name].constant]
    others = sorted({*inside} - {*weights}, key=lambda name: (-routine.buffers[name].bytes, name))
    sums = [name for name in routine.buffers if name not in inside]
    early, whole = _bytes(routine, weights), ((0, target.accumulator.bytes),)
    starts = [start for start in opening.prefetches if weights and early <= largest(start.holes)]
    for overlap, start in product(dict.fromkeys([opening.overlap, None]), [*starts[:1], None]):
        holes = overlap.holes if overlap else opening.holes
        held = fit(_bytes(routine, sums), opening.accumulator if overlap else whole, False)
        groups = [(weights, start.holes if start else holes), *(([name], holes) for name in others)]
        layouts = list(_layouts(routine, groups))
        if held is None or not layouts:
            continue
        spans = max(layouts, key=lambda spans: _outlook(spans, opening))
        addresses = dict.fromkeys(routine.buffers, 0)
        for names, (address, _) in zip([*(names for names, _ in groups), sums], [*spans, held]):
            for name in names:
                addresses[name], address = address, address + routine.buffers[name].bytes
        lead = Lead(start.lead.fetch if start else None, *(overlap.lead[1:] if overlap else ()))
        time = search.timer(task, nest).time(lead)
        left = without(opening.holes, spans), without(whole, [held])
        return Placed(routine, addresses, start.steps if start else 0, bool(overlap), *left, time)
    return None


def _layouts(routine: Routine, groups: Sequence[tuple[Sequence[str], Holes]]) -> Iterator[list[Span]]:
    """A span for each group of buffers within its own holes, with the first and the rest at either end."""
    for rest_high, first_high in product((False, True), repeat=2):
        spans: list[Span] = []
        for names, holes in groups:
            if not (
                span := fit(_bytes(routine, names), without(holes, spans), rest_high if spans else first_high)
            ):
                break
            spans.append(span)
        else:
            yield spans


def _outlook(spans: Sequence[Span], opening: Opening) -> tuple[int, ...]:
    """The space that later steps will have for early weights: first what the next wishes, then from long ago."""
    soon, oldest = (
        largest(without(common(holes, opening.next_holes), spans))
        for holes in (opening.holes, opening.prefetches[0].holes if len(opening.prefetches) > 1 else ())
    )
    return soon >= opening.next_wish.bytes, oldest, soon


def _bytes(routine: Routine, names: Sequence[str]) -> int:
    return sum(routine.buffers[name].bytes for name in names)
