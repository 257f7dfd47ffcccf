"""How much each swept key matters, and why one does not."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from npusim.explore.pareto import lines_along, numeric_keys
from npusim.explore.reasons import why_idle
from npusim.explore.rows import Row
from npusim.explore.space import MODEL, Axes
from npusim.explore.suite import Suite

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


def effects(axes: Axes, rows: Sequence[Row], suite: Suite) -> list[Effect]:
    """The effect of each key that has several values."""
    if not any(row.runs for row in rows):
        return []
    return [
        _effect(key, axes, rows, suite) for key, values in axes.items() if len(values) > 1 and key != MODEL
    ]


def speed_columns(suite: Suite) -> list[str]:
    each = (
        ("tokens_per_second", "first_token_seconds") if x.checkpoint else ["seconds"]
        for x in suite.setups.values()
    )
    return list(dict.fromkeys(column for columns in each for column in columns))


def _effect(key: str, axes: Axes, rows: Sequence[Row], suite: Suite) -> Effect:
    speeds = speed_columns(suite)
    lines = lines_along(key, rows)
    ratios = {column: _spread(lines, column) for column in speeds}

    def within(some: _Lines, limit: float) -> bool:
        one_status = all(len({row.outcome.status for row in line}) == 1 for line in some)
        return one_status and all(_spread(some, column) <= limit for column in speeds)

    def tails(value: float) -> _Lines:
        return [[row for row in line if row[key] >= value] for line in lines]

    if within(lines, 1):
        return Effect(key, ratios, True, reason=why_idle(key, lines, suite))
    starts = sorted(axes[key])[:-1] if key in numeric_keys(axes) else []
    first = bisect_left(starts, True, key=lambda value: within(tails(value), FLAT))
    if first < len(starts) and any(row.runs and row[key] >= starts[first] for row in rows):
        return Effect(key, ratios, False, starts[first], why_idle(key, tails(starts[first]), suite))
    return Effect(key, ratios, False)


def _spread(lines: _Lines, column: str) -> float:
    series = ([row[column] for row in line if row[column]] for line in lines)
    return float(max((max(values) / min(values) for values in series if values), default=1))
