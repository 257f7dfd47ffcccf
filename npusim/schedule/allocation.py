"""Addresses in on-chip memories, for tensors that stay there and for the buffers of each step."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from npusim.ir import Value
from npusim.target import Target
from npusim.target.memories import memories
from npusim.tiles import Place, allocated_bytes
from npusim.tiles.tensors import TensorLayouts

Span = tuple[int, int]
Holes = tuple[Span, ...]
"""The free spans of a memory, rising."""


def without(holes: Holes, taken: Iterable[Span]) -> Holes:
    gaps, end = [], 0
    for start, stop in sorted(taken):
        if start < stop:
            gaps.append((end, start))
            end = max(end, stop)
    return common(holes, (*gaps, (end, holes[-1][1]))) if holes else ()


def common(these: Holes, those: Holes) -> Holes:
    overlaps = ((max(a, c), min(b, d)) for a, b in these for c, d in those)
    return tuple((low, high) for low, high in overlaps if low < high)


def largest(holes: Holes) -> int:
    return max((high - low for low, high in holes), default=0)


def fit(size: int, holes: Holes, high_end: bool) -> Span | None:
    """A span at one end of the smallest hole that has space for it."""
    fitting = [
        (high - low, -low if high_end else low, low, high) for low, high in holes if high - low >= size
    ]
    if not fitting:
        return None if size else (0, 0)
    *_, low, high = min(fitting)
    return (high - size, high) if high_end else (low, low + size)


def place_tensors(
    tensors: TensorLayouts, resident: Mapping[Value, str], least_bytes: Sequence[int], target: Target
) -> tuple[dict[Value, Place], list[Holes]]:
    """Where each tensor lies, and the holes that they leave in the scratchpad during each step.

    `resident` is in the order of birth. A tensor that finds no hole, or would leave a step none of its
    `least_bytes`, goes to DRAM after all.
    """
    sizes = {name: memory.bytes for name, memory in memories(target).items()}
    holes: list[Holes] = [((0, sizes["scratchpad"]),)] * len(tensors.working)
    allocation: dict[Value, Place] = {}
    recent: list[Value] = []
    for tensor, memory in resident.items():
        life, size = tensors.lifetimes[tensor], allocated_bytes(tensor, memory, target)
        recent = [x for x in recent if tensors.lifetimes[x].stop >= life.start]
        others = {
            allocation[x][1:]: tensors.lifetimes[x].stop for x in recent if allocation[x].memory == memory
        }
        live = {span: death for span, death in others.items() if death > life.start}
        # An op can overlap the one before only if its result keeps clear of what that one still reads.
        avoided = [others, live] if target.policy.overlap_ops else [live]
        for span in (span for taken in avoided for span in _spans(size, taken, sizes[memory], life.stop)):
            if memory == "scratchpad":
                left = {free: without(free, [span]) for free in {*holes[life.start : life.stop]}}
                if any(largest(left[holes[step]]) < least_bytes[step] for step in life):
                    continue
                holes[life.start : life.stop] = [left[holes[step]] for step in life]
            allocation[tensor] = Place(memory, *span)
            recent.append(tensor)
            break
    return allocation, holes


def _spans(size: int, deaths: Mapping[Span, int], top: int, death: int) -> list[Span]:
    """The places for a tensor, the best first: beside one that outlives it, so that no hole opens between them."""
    neighbours = {0: inf, top: inf} | {
        edge: when for span, when in deaths.items() for edge in span if 0 < edge < top
    }
    ranked = [
        (-min(neighbours[edge], death), high - low, -neighbours[edge], -edge, span)
        for low, high in without(((0, top),), deaths)
        for edge, span in ((low, (low, low + size)), (high, (high - size, high)))
        if high - low >= size
    ]
    return [span for *_, span in sorted(ranked)]
