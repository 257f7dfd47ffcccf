"""`sweep`: many designs of one model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from npusim.display import Displayed
from npusim.explore.effects import Effect, effects
from npusim.explore.evaluate import check_lowers, evaluate, lowering_key
from npusim.explore.pareto import Goal, checked_column, front, numeric_keys, parse_goal, resources
from npusim.explore.rows import Figures, Row, figure_columns, outcome_columns
from npusim.explore.setup import Setup
from npusim.explore.space import Axes, Design, designs, read_axes
from npusim.explore.store import FORMAT, Store
from npusim.explore.workers import completed
from npusim.ir import Graph

BATCH = 8  # designs in one task: enough to outweigh sending it, and few enough to lose in an interruption


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Displayed):
    """The rows of a sweep, in the order of its values, and what follows from them."""

    setup: Setup
    axes: Axes
    rows: Sequence[Row]
    objectives: Mapping[str, int]
    """The columns of the Pareto front, with 1 where less is better and -1 where more is."""
    goals: Sequence[Goal]
    resumed: int
    """How many rows were taken from the file."""

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.rows)} designs over {', '.join(self.axes)}>"

    @property
    def front(self) -> list[Row]:
        return [row for row in self.rows if row.pareto]

    def meets_goals(self, row: Row) -> bool:
        return row.runs and all(goal.met_by(row) for goal in self.goals)

    @property
    def failure(self) -> str | None:
        """Why the sweep has no answer, if it has none."""
        if not any(row.runs for row in self.rows):
            return "No design can run the model."
        return None if any(map(self.meets_goals, self.rows)) else "No design meets the goal."

    @cached_property
    def smallest(self) -> list[Row]:
        """The designs that meet every goal, when none with less of the swept resources does."""
        meeting = [index for index, row in enumerate(self.rows) if self.meets_goals(row)]
        return [self.rows[index] for index in front(self.rows, resources(self.axes), meeting)]

    @cached_property
    def effects(self) -> list[Effect]:
        return effects(self.axes, self.rows, self.setup)

    def records(self) -> list[dict[str, Any]]:
        """The rows as plain dictionaries, such as `pandas.DataFrame` takes."""
        columns = [*self.axes, "pareto", *outcome_columns(self.setup.checkpoint)]
        return [{column: row[column] for column in columns} for row in self.rows]

    def to_dict(self) -> dict[str, Any]:
        """The sweep as `--json` prints it."""
        return {
            "format": FORMAT,
            "objectives": {name: "min" if sign > 0 else "max" for name, sign in self.objectives.items()},
            "goals": list(map(str, self.goals)),
            "smallest": [row.design for row in self.smallest] if self.goals else None,
            "effects": msgspec.to_builtins(self.effects),
            "rows": self.records(),
        }


def sweep(
    model: str | Path | Graph,
    vary: Mapping[str, Any],
    output: str | Path | None = None,
    *,
    goals: Sequence[str] = (),
    minimise: Sequence[str] = (),
    maximise: Sequence[str] = (),
    restart: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Sweep:
    """Estimates a model for every combination of the values in `vary`.

    Rows go to the CSV file `output` as they come, and those that it already holds are kept unless
    `restart` is set. `options` hold for all designs: those of `npusim.compile`, `shapes`, and for a
    checkpoint `prompt_tokens`, `new_tokens`, `batch` and `kv_cache`.
    """
    axes = read_axes(vary)
    setup = Setup.of(model, axes, options)
    columns = numeric_keys(axes) + figure_columns(setup.checkpoint)
    wanted = [parse_goal(goal, columns) for goal in goals]
    objectives = {checked_column(name, columns, "--minimise"): 1 for name in minimise}
    objectives |= {checked_column(name, columns, "--maximise"): -1 for name in maximise}
    speed = {"tokens_per_second": -1} if setup.checkpoint else {"seconds": 1}
    objectives = objectives or speed | resources(axes)
    grid = designs(axes)

    store = Store(Path(output), axes, setup.checkpoint, setup.identity) if output else None
    outcomes = store.read(grid) if store and not restart else {}
    resumed = len(outcomes)
    check_lowers(setup, grid)  # also when all is resumed, since loading tells which files are inputs
    if batches := _batches(setup, grid, outcomes):
        if store:
            store.write((Row(grid[index], outcome) for index, outcome in outcomes.items()), marked=False)
        progress(resumed, len(grid))
        with closing(completed(partial(evaluate, setup), batches, jobs, scheduler)) as results:
            for batch in results:
                outcomes |= batch
                if store:
                    store.append(Row(grid[index], outcome) for index, outcome in batch.items())
                progress(len(outcomes), len(grid))

    rows = [Row(design, outcomes[index]) for index, design in enumerate(grid)]
    for index in front(rows, objectives, (index for index, row in enumerate(rows) if row.runs)):
        rows[index] = msgspec.structs.replace(rows[index], pareto=True)
    if store:
        store.write(rows, marked=True)
    return Sweep(setup, axes, rows, objectives, wanted, resumed)


def _batches(setup: Setup, grid: Sequence[Design], done: Mapping[int, Figures]) -> list[dict[int, Design]]:
    """What is left to do, with designs that may share a lowering next to each other."""
    left = sorted(
        (index for index in range(len(grid)) if index not in done),
        key=lambda index: lowering_key(setup, grid[index]),
    )
    return [{i: grid[i] for i in left[start : start + BATCH]} for start in range(0, len(left), BATCH)]
