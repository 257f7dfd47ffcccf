"""Two reports side by side, op by op."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npusim.errors import NpusimError
from npusim.timing import OpReport, Report

FORMAT = 1
OP_FIGURES = ("cycles", "matrix_cycles", "vector_cycles", "dma_cycles", "macs", "dram_bytes", "weight_bytes")
TOTALS = ("cycles", "seconds", "macs", "dram_bytes", "weight_bytes", "joules")

_Place = tuple[int, int]  # which of the two reports, and the index of an op in it


@dataclass(frozen=True)
class OpMatch:
    """Ops that stand for the same nodes. A side has several where the other fuses them, or none."""

    before: Sequence[OpReport]
    after: Sequence[OpReport]
    periods: tuple[float, float]
    """The seconds of one cycle, before and after."""

    @property
    def name(self) -> str:
        return max(self.after or self.before, key=lambda op: op.cycles).name

    def totals(self, figure: str = "cycles") -> tuple[int, int]:
        return sum(getattr(op, figure) for op in self.before), sum(getattr(op, figure) for op in self.after)

    @property
    def change(self) -> int:
        before, after = self.totals()
        return after - before

    @property
    def seconds(self) -> tuple[float, float]:
        before, after = self.totals()
        return before * self.periods[0], after * self.periods[1]

    @property
    def delay(self) -> float:
        """The change in time. Unlike that in cycles, it tells slower from faster whatever the clocks."""
        before, after = self.seconds
        return after - before

    @property
    def status(self) -> str:
        if not (self.before and self.after):
            return "added" if self.after else "removed"
        same_ops = [op.op for op in self.before] == [op.op for op in self.after]
        same_work = all(a == b for a, b in map(self.totals, OP_FIGURES))
        return "same" if same_ops and same_work and not self.delay else "changed"

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status,
            "ops": _pair([op.name for op in self.before], [op.name for op in self.after]),
            "sources": list(dict.fromkeys(s for op in (*self.before, *self.after) for s in op.sources)),
            "seconds": _pair(*self.seconds),
            **{figure: _pair(*self.totals(figure)) for figure in OP_FIGURES},
        }


@dataclass(frozen=True)
class Diff:
    """Every op of both reports is in exactly one match, so the changes add up to that of the total."""

    before: Report
    after: Report
    matches: Sequence[OpMatch]

    def to_dict(self) -> dict[str, Any]:
        names = ("target", *TOTALS)
        totals = {name: _pair(getattr(self.before, name), getattr(self.after, name)) for name in names}
        return {"format": FORMAT, **totals, "ops": [match.to_dict() for match in self.matches]}


def diff(before: Report, after: Report) -> Diff:
    """Matches ops that are the same, then ops that share source nodes, then what is left by name."""
    sides = (before.ops, after.ops)
    left = {(side, index): op for side, ops in enumerate(sides) for index, op in enumerate(ops)}
    groups = _pairs(left, lambda op: (op.name, op.op, frozenset(op.sources)))
    groups += _sharing_sources(left)
    groups += _pairs(left, lambda op: op.name)
    groups += [[place] for place in left]
    groups.sort(key=lambda group: max(group)[1] / len(sides[max(group)[0]]))
    matches = []
    for group in groups:
        old, new = ([ops[index] for s, index in sorted(group) if s == side] for side, ops in enumerate(sides))
        matches.append(OpMatch(old, new, (_period(before), _period(after))))
    return Diff(before, after, matches)


def _period(report: Report) -> float:
    return 1 / report.clock_hz if report.clock_hz else float(f"{report.seconds / max(report.cycles, 1):.12g}")


def diff_phases(before: Mapping[str, Report], after: Mapping[str, Report]) -> dict[str, Diff]:
    """The diff of each phase of two files from `load_reports`."""
    if before.keys() != after.keys():
        first, second = (" and ".join(side).replace("report", "one report") for side in (before, after))
        raise NpusimError(f"the first file holds {first}, and the second {second}; give two of one kind")
    return {phase: diff(before[phase], after[phase]) for phase in before}


def _pair(before: object, after: object) -> dict[str, object]:
    return {"before": before, "after": after}


def _pairs(left: dict[_Place, OpReport], key: Callable[[OpReport], Hashable]) -> list[list[_Place]]:
    """Takes out of `left` the ops of either side that have equal keys, one to one."""
    waiting: dict[Hashable, deque[_Place]] = defaultdict(deque)
    pairs = []
    for place, op in list(left.items()):
        if place[0] == 0:
            waiting[key(op)].append(place)
        elif partners := waiting[key(op)]:
            pairs.append([partners.popleft(), place])
    _remove(left, pairs)
    return pairs


def _sharing_sources(left: dict[_Place, OpReport]) -> list[list[_Place]]:
    """Takes out of `left` each set of ops that is linked by source nodes which both sides name."""
    named_by = defaultdict(list)
    for place, op in left.items():
        for source in op.sources:
            named_by[source].append(place)
    links = {source: places for source, places in named_by.items() if places[0][0] != places[-1][0]}

    def linked(places: list[_Place]) -> Iterator[_Place]:
        while places:
            yield (place := places.pop())
            for source in left[place].sources:
                places += links.pop(source, ())

    groups = []
    while links:
        groups.append(list(set(linked(links.popitem()[1]))))
    _remove(left, groups)
    return groups


def _remove(left: dict[_Place, OpReport], groups: Iterable[list[_Place]]) -> None:
    for group in groups:
        for place in group:
            del left[place]
