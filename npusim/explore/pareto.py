"""Which designs are worth building."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from npusim.explore.goals import Goal
from npusim.explore.rows import Row
from npusim.explore.space import MODEL, Axes, chip_key, is_number, is_target_key, key_of
from npusim.explore.suite import Suite

Objectives = Mapping[str, int]
"""Columns, with 1 where less is better and -1 where more is."""

# The dear way to go is up for a size, a count or a rate, and down for a delay or an energy.
_MORE_COSTS = re.compile(
    r"cores|clock_hz|.*(\.bytes|_per_second|_per_cycle|\.(rows|columns|arrays|channels))"
)
_RATES = "matrix.rate."
_LESS_COSTS = re.compile(r".*_cycles|vector\.cycles\..*|energy\..*")
# What the estimate of area counts, or like the clock pays for in energy.
_PRICED = re.compile(
    r"cores|clock_hz|(scratchpad|accumulator|shared)\.bytes|matrix\.(rows|columns|arrays|rate\..*)"
    r"|vector\.bytes_per_cycle|energy\..*"
)


def numeric_keys(axes: Axes) -> list[str]:
    return [key for key, values in axes.items() if all(map(is_number, values))]


def resources(axes: Axes) -> dict[str, int]:
    """The swept keys that cost silicon, as objectives. Others, such as the dataflow, are free to choose."""
    keys = list(filter(is_target_key, numeric_keys(axes)))
    more = {key: 1 for key in keys if _MORE_COSTS.fullmatch(key) or key.startswith(_RATES)}
    return more | {key: -1 for key in keys if _LESS_COSTS.fullmatch(key)}


def default_objectives(
    suite: Suite, axes: Axes, rows: Sequence[Row], goals: Sequence[Goal]
) -> dict[str, int]:
    """Speed against area and energy, whatever a goal names, and the swept resources that neither accounts for."""
    speeds = {
        ("tokens_per_second", -1) if x.checkpoint else ("seconds", 1): None for x in suite.setups.values()
    }
    prices = {name: 1 for name in ("area_mm2", "joules") if any(row[name] for row in rows)}
    unpriced = {
        key: sign
        for key, sign in resources(axes).items()
        if "area_mm2" not in prices or not (_PRICED.fullmatch(key) or _moves_area(key, rows))
    }
    return dict(list(speeds)) | prices | unpriced | {goal.column: goal.sign for goal in goals}


def _moves_area(key: str, rows: Sequence[Row]) -> bool:
    return any(len({row["area_mm2"] for row in line} - {None}) > 1 for line in lines_along(key, rows))


def lines_along(key: str, rows: Iterable[Row]) -> list[list[Row]]:
    """Rows in groups that differ in one key alone."""
    lines = defaultdict(list)
    for row in rows:
        lines[key_of({other: value for other, value in row.design.items() if other != key})].append(row)
    return list(lines.values())


def by_chip(rows: Iterable[Row]) -> dict[tuple[str, ...], list[Row]]:
    """The rows of each design: one for each model."""
    return {chip_key(line[0].design): line for line in lines_along(MODEL, rows)}


def job_keys(keys: Iterable[str], objectives: Objectives) -> list[str]:
    """The keys whose values do not compete with each other."""
    return [key for key in keys if not is_target_key(key) and key not in (*objectives, MODEL)]


def front(rows: Sequence[Row], objectives: Objectives) -> list[Row]:
    """The rows of the designs that no other equals in every objective and beats in one, over all models.

    Only designs that do the same job compete: an int4 model is not a better int8 model, nor is a
    short prompt a faster long one, nor an op left to the host a free one.
    """
    rivals = defaultdict(list)
    for key, group in by_chip(rows).items():
        values = [row[column] and sign * row[column] for row in group for column, sign in objectives.items()]
        costs = [value for value in values if value is not None]
        if all(row.runs for row in group) and (costs or not objectives):
            job = [group[0][name] for name in job_keys(group[0].design, objectives)]
            kind = [row.outcome.host_ops for row in group], [value is None for value in values]
            rivals[repr((job, kind))].append((key, costs))
    kept = {group[at][0] for group in rivals.values() for at in undominated([costs for _, costs in group])}
    return [row for row in rows if chip_key(row.design) in kept]


def marked(rows: Sequence[Row], objectives: Objectives) -> list[Row]:
    chosen = set(map(id, front(rows, objectives)))
    return [replace(row, pareto=id(row) in chosen) for row in rows]


def undominated(costs: Sequence[Sequence[float]]) -> list[int]:
    # In sorted order, whatever beats a point comes before it.
    order = np.array(sorted(range(len(costs)), key=lambda index: tuple(costs[index])))
    points, kept = np.array(costs, dtype=float)[order], []
    while len(order):
        same = (points == points[0]).all(axis=1)
        kept += order[same].tolist()
        unbeaten = (points < points[0]).any(axis=1)
        order, points = order[unbeaten], points[unbeaten]
    return kept
