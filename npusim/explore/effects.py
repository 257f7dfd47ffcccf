"""How much each swept key matters, and why one does not."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from npusim.explore.pareto import numeric_keys
from npusim.explore.reasons import why_idle
from npusim.explore.rows import Row
from npusim.explore.setup import Setup
from npusim.explore.space import Axes, spelled

FLAT = 1.01  # a ratio of times up to this is no gain

_Lines = Sequence[Sequence[Row]]
"""Rows in groups that differ in one key alone."""


@dataclass(frozen=True)
class Effect:
    key: str
    ratios: dict[str, float]
    """The most that this key alone changes each measure of speed: the largest over the smallest."""
    idle: bool
    """Whether it changed neither a speed nor a status, whatever the other keys were."""
    flat_from: float | None = None
    """The value from which higher ones change no speed by more than 1%, if there is one."""
    reason: str = ""
    """Why it is idle, or flat."""


def effects(axes: Axes, rows: Sequence[Row], setup: Setup) -> list[Effect]:
    """The effect of each key that has several values."""
    if not any(row.runs for row in rows):
        return []
    return [_effect(key, axes, rows, setup) for key, values in axes.items() if len(values) > 1]


def _effect(key: str, axes: Axes, rows: Sequence[Row], setup: Setup) -> Effect:
    speeds = ("tokens_per_second", "first_token_seconds") if setup.checkpoint else ("seconds",)
    lines = _lines(key, rows)
    ratios = {column: _spread(lines, column) for column in speeds}

    def within(some: _Lines, limit: float) -> bool:
        one_status = all(len({row.outcome.status for row in line}) == 1 for line in some)
        return one_status and all(_spread(some, column) <= limit for column in speeds)

    def tails(value: float) -> _Lines:
        return [[row for row in line if row[key] >= value] for line in lines]

    if within(lines, 1):
        return Effect(key, ratios, True, reason=why_idle(key, lines, setup))
    starts = sorted(axes[key])[:-1] if key in numeric_keys(axes) else []
    first = bisect_left(starts, True, key=lambda value: within(tails(value), FLAT))
    if first < len(starts) and any(row.runs and row[key] >= starts[first] for row in rows):
        return Effect(key, ratios, False, starts[first], why_idle(key, tails(starts[first]), setup))
    return Effect(key, ratios, False)


def _lines(key: str, rows: Sequence[Row]) -> _Lines:
    lines = defaultdict(list)
    for row in rows:
        lines[tuple(spelled(value) for other, value in row.design.items() if other != key)].append(row)
    return list(lines.values())


def _spread(lines: _Lines, column: str) -> float:
    series = ([row[column] for row in line if row[column]] for line in lines)
    return float(max((max(values) / min(values) for values in series if values), default=1))
