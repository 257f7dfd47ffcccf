"""How much each swept key matters, and why one does not."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npusim.explore.pareto import numeric_keys
from npusim.explore.reasons import why_idle
from npusim.explore.rows import Row
from npusim.explore.setup import Setup
from npusim.explore.space import Axes, spelled

FLAT = 1.01  # a ratio of times below this is no gain

_TIMES = ("seconds", "first_token_seconds", "tokens_per_second")


@dataclass(frozen=True)
class Effect:
    key: str
    ratio: float
    """The most that this key alone changes a time: the slowest over the fastest."""
    idle: bool
    """Whether it changed neither a time nor a status, whatever the other keys were."""
    flat_from: Any = None
    """The value from which higher ones change no time by 1%, if there is one."""
    reason: str = ""
    """Why it is idle, or flat."""


def effects(axes: Axes, rows: Sequence[Row], setup: Setup) -> list[Effect]:
    """The effect of each key that has several values."""
    if not any(row.runs for row in rows):
        return []
    return [_effect(key, axes, rows, setup) for key, values in axes.items() if len(values) > 1]


def _effect(key: str, axes: Axes, rows: Sequence[Row], setup: Setup) -> Effect:
    lines = _lines(key, rows)
    ratio = max(map(_spread, lines))
    if ratio == 1 and all(map(_one_status, lines)):
        return Effect(key, ratio, True, reason=why_idle(key, lines, setup))

    def tails(value: float) -> list[list[Row]]:
        return [[row for row in line if row[key] >= value] for line in lines]

    def flat(value: float) -> bool:
        return all(_one_status(tail) and _spread(tail) < FLAT for tail in tails(value))

    starts = sorted(axes[key])[:-1] if key in numeric_keys(axes) else []
    for value in starts[bisect_left(starts, True, key=flat) :][:1]:
        if any(row.runs and row[key] >= value for row in rows):
            return Effect(key, ratio, False, value, why_idle(key, tails(value), setup))
    return Effect(key, ratio, False)


def _lines(key: str, rows: Sequence[Row]) -> list[list[Row]]:
    """The rows in groups that differ in this key alone."""
    lines = defaultdict(list)
    for row in rows:
        lines[tuple(spelled(value) for other, value in row.design.items() if other != key)].append(row)
    return list(lines.values())


def _one_status(line: Sequence[Row]) -> bool:
    return len({row.outcome.status for row in line}) == 1


def _spread(line: Sequence[Row]) -> float:
    series = ([row[column] for row in line if row[column]] for column in _TIMES)
    return float(max((max(times) / min(times) for times in series if times), default=1))
