"""The rows of a sweep, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import msgspec

from npusim.display import Displayed
from npusim.explore.effects import Effect, effects
from npusim.explore.goals import Goal
from npusim.explore.pareto import Objectives, by_chip, front, resources
from npusim.explore.rows import Row, outcome_columns
from npusim.explore.space import MODEL, Axes, Design, chip_key
from npusim.explore.store import FORMAT
from npusim.explore.suite import Suite


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Displayed):
    """There is a row for each design and model, in the order of the values."""

    suite: Suite
    axes: Axes
    rows: Sequence[Row]
    objectives: Objectives
    """The columns of the Pareto front, with 1 where less is better and -1 where more is."""
    goals: Sequence[Goal]
    resumed: int
    """How many rows were taken from the file."""
    searched: bool
    """Whether the rows are only those that a search tried."""
    asked: bool
    """Whether the user chose the objectives."""

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.designs)} designs over {', '.join(self.axes)}>"

    @cached_property
    def designs(self) -> dict[tuple[str, ...], list[Row]]:
        """The rows of each design."""
        return by_chip(self.rows)

    @property
    def front(self) -> list[Row]:
        return [row for row in self.rows if row.pareto]

    def meets_goals(self, row: Row) -> bool:
        """Whether a row's design runs every model within its goals."""
        rows = self.designs[chip_key(row.design)]
        return all(each.runs and all(goal.met_by(each) for goal in self.goals) for each in rows)

    @property
    def failure(self) -> str | None:
        """Why the sweep has no answer, if it has none."""
        if not any(all(row.runs for row in rows) for rows in self.designs.values()):
            return f"No design can run {'every' if MODEL in self.axes else 'the'} model."
        which = "that the search tried " if self.searched else ""
        return None if any(map(self.meets_goals, self.rows)) else f"No design {which}meets the goal."

    @cached_property
    def smallest(self) -> list[Row]:
        """The designs that meet every goal, when none with less of the swept resources does."""
        return front(list(filter(self.meets_goals, self.rows)), resources(self.axes))

    @property
    def cost(self) -> Objectives:
        """What makes one design cheaper than another, in order."""
        return (
            self.objectives
            if self.asked
            else {"area_mm2": 1, "joules": 1, **resources(self.axes), "seconds": 1}
        )

    @cached_property
    def meeting(self) -> list[list[Row]]:
        """The rows of the designs that meet every goal, cheapest first. Time on the host is not free."""

        def cost(rows: list[Row]) -> list[float]:
            columns = (
                ({row[name] for row in rows} - {None}, sign)
                for name, sign in {"host_ops": 1, **self.cost}.items()
            )
            return [sign * sum(values) if values else inf for values, sign in columns]

        return sorted((rows for rows in self.designs.values() if self.meets_goals(rows[0])), key=cost)

    @property
    def best(self) -> list[Row]:
        """A row for each model on the cheapest design that meets every goal. Empty without one, or without goals."""
        return self.meeting[0] if self.goals and self.meeting else []

    @cached_property
    def effects(self) -> list[Effect]:
        """A search leaves too few designs that differ in one key alone to tell."""
        return [] if self.searched else effects(self.axes, self.rows, self.suite)

    def records(self) -> list[dict[str, Any]]:
        """The rows as plain dictionaries, such as `pandas.DataFrame` takes."""
        columns = [*self.axes, "pareto", *outcome_columns(self.suite.checkpoint)]
        return [{column: row[column] for column in columns} for row in self.rows]

    def to_dict(self) -> dict[str, Any]:
        """The sweep as `--json` prints it."""
        return {
            "format": FORMAT,
            "objectives": {name: "min" if sign > 0 else "max" for name, sign in self.objectives.items()},
            "goals": list(map(str, self.goals)),
            "best": _summary(self.best) if self.best else None,
            "smallest": [row.design for row in self.smallest] if self.goals else None,
            "effects": msgspec.to_builtins(self.effects),
            "rows": self.records(),
        }


def _summary(rows: Sequence[Row]) -> Design:
    values = {key: value for key, value in rows[0].design.items() if key != MODEL}
    watts = max((row["watts"] for row in rows if row["watts"] is not None), default=None)
    return {"design": values, "area_mm2": rows[0]["area_mm2"], "watts": watts}
