"""Which designs are worth building."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.explore.rows import Row
from npusim.explore.space import Axes, is_number, is_target_key
from npusim.target import parse_value

Objectives = Mapping[str, int]
"""Columns, with 1 where less is better and -1 where more is."""

# The dear way to go is up for a size, a count or a rate, and down for a delay or an energy.
_MORE_COSTS = re.compile(
    r"cores|clock_hz|.*(\.bytes|_per_second|_per_cycle|\.(rows|columns|arrays|channels))"
)
_RATES = "matrix.rate."
_LESS_COSTS = re.compile(r".*_cycles|vector\.cycles\..*|energy\..*")
_GOAL = re.compile(r"(?P<column>[\w.]+)(?P<relation>[<>]=?)(?P<limit>.+)")
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Goal:
    column: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.column} {self.relation} {self.limit:g}"

    def met_by(self, row: Row) -> bool:
        return row[self.column] is not None and _RELATIONS[self.relation](row[self.column], self.limit)


def parse_goal(text: str, columns: Sequence[str]) -> Goal:
    parts = _GOAL.fullmatch(text.replace(" ", ""))
    if not parts or not is_number(limit := parse_value(parts["limit"])):
        raise NpusimError(f"--goal {text}: expected a column and a limit, in quotes, as in 'seconds<=0.01'")
    return Goal(checked_column(parts["column"], columns, "--goal"), parts["relation"], limit)


def checked_column(name: str, columns: Sequence[str], option: str) -> str:
    if name not in columns:
        raise NpusimError(
            f"{option}: '{name}' is no column of numbers in this sweep; {suggest(name, columns)}"
        )
    return name


def numeric_keys(axes: Axes) -> list[str]:
    return [key for key, values in axes.items() if all(map(is_number, values))]


def resources(axes: Axes) -> dict[str, int]:
    """The swept keys that cost silicon, as objectives. Others, such as the dataflow, are free to choose."""
    keys = list(filter(is_target_key, numeric_keys(axes)))
    more = {key: 1 for key in keys if _MORE_COSTS.fullmatch(key) or key.startswith(_RATES)}
    return more | {key: -1 for key in keys if _LESS_COSTS.fullmatch(key)}


def job_keys(keys: Iterable[str], objectives: Objectives) -> list[str]:
    """The keys whose values do not compete with each other."""
    return [key for key in keys if not is_target_key(key) and key not in objectives]


def front(rows: Sequence[Row], objectives: Objectives, among: Iterable[int]) -> list[int]:
    """Of some rows, those that no other equals in every objective and beats in one.

    Only rows that do the same job compete: an int4 model is not a better int8 model, nor is a
    short prompt a faster long one, nor an op left to the host a free one.
    """
    rivals = defaultdict(list)
    for index in among:
        row = rows[index]
        job = [row[key] for key in job_keys(row.design, objectives)]
        if all(row[column] is not None for column in objectives):
            rivals[repr(job), row.outcome.host_ops].append(index)
    kept = []
    for group in rivals.values():
        costs = [[sign * rows[index][column] for column, sign in objectives.items()] for index in group]
        kept += [group[position] for position in undominated(costs)]
    return sorted(kept)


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
