"""`sweep`: many designs, for one model or several."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from math import inf
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.explore.evaluate import check_lowers, evaluate, lowering_key
from npusim.explore.goals import Goal, checked_column, parse_goal
from npusim.explore.pareto import default_objectives, marked, numeric_keys
from npusim.explore.results import Sweep
from npusim.explore.rows import Row, figure_columns
from npusim.explore.search import Score, Search
from npusim.explore.space import MODEL, Axes, Design, designs, key_of, read_axes
from npusim.explore.store import Store
from npusim.explore.suite import Models, Suite
from npusim.explore.workers import Workers, workers
from npusim.ir import require
from npusim.timing.silicon import area

BATCH = 8  # designs in one task: enough to outweigh sending it, and few enough to lose in an interruption
_SPEEDS = {"seconds": 1, "first_token_seconds": 1, "tokens_per_second": -1}


def sweep(
    model: Models,
    vary: Mapping[str, Any],
    output: str | Path | None = None,
    *,
    goals: Sequence[str] = (),
    minimise: Sequence[str] = (),
    maximise: Sequence[str] = (),
    budget: int | None = None,
    seed: int = 0,
    restart: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Sweep:
    """Estimates models for every combination of the values in `vary`, or searches among them within a `budget`.

    Rows go to the CSV file `output` as they come, and those that it already holds are kept unless
    `restart` is set. `options` hold for all designs: those of `npusim.compile`, `shapes`, and for a
    checkpoint `prompt_tokens`, `new_tokens`, `batch` and `kv_cache`.
    """
    require(budget is None or budget > 0, "--budget is a number of designs, from 1")
    axes = read_axes(vary)
    suite = Suite.of(model, axes, options)
    columns = {name: numeric_keys(axes) + figure_columns(x.checkpoint) for name, x in suite.setups.items()}
    every = [column for each in columns.values() for column in each]
    wanted = [parse_goal(goal, columns) for goal in ([goals] if isinstance(goals, str) else goals)]
    objectives = {checked_column(name, every, "--minimise"): 1 for name in minimise}
    objectives |= {checked_column(name, every, "--maximise"): -1 for name in maximise}
    keys = {MODEL: list(suite.setups), **axes} if len(suite.setups) > 1 else axes
    store = Store(Path(output), keys, suite.checkpoint, suite.identity) if output else None

    grid = [row for design in (_ends(axes) if budget else designs(axes)) for row in suite.rows_of(design)]
    stored = store.designs(keys) if store and budget and not restart else grid
    found = store.read(stored) if store and not restart else {}
    for (
        setup
    ) in suite.setups.values():  # also when all is resumed, since loading tells which files are inputs
        check_lowers(setup, [design for design in grid if suite[design] is setup])
    with ExitStack() as stack:
        pool = cache(lambda tasks: stack.enter_context(workers(jobs, scheduler, tasks)))
        total = budget * len(suite.setups) if budget else len(grid)
        estimator = _Estimator(
            suite, store, partial(pool, -(-total // BATCH)), lambda done: progress(done, total)
        )
        estimator.rows.update({key_of(stored[at]): Row(stored[at], figures) for at, figures in found.items()})
        if budget:
            cost = next(iter(objectives.items()), None) or _default_cost(suite, grid[0], wanted)
            scores = partial(_scores, estimator, wanted, cost)
            Search(axes, scores, partial(_least_cost, suite, cost), budget, seed).run()
        else:
            estimator.estimate(grid)

    places = {key: {value: at for at, value in enumerate(values)} for key, values in keys.items()}
    order = [*axes, MODEL] if MODEL in keys else list(axes)
    rows = sorted(estimator.rows.values(), key=lambda row: [places[key][row[key]] for key in order])
    objectives = objectives or default_objectives(suite, axes, rows, wanted)
    rows = marked(rows, objectives)
    if store:
        store.write(rows, marked=True)
    return Sweep(
        suite,
        keys,
        rows,
        objectives,
        wanted,
        len(found),
        searched=bool(budget),
        asked=bool(minimise or maximise),
    )


class _Estimator:
    """Estimates each design once, and adds its row to the file."""

    def __init__(
        self, suite: Suite, store: Store | None, pool: Callable[[], Workers], progress: Callable[[int], None]
    ) -> None:
        self.suite, self._store, self._pool, self._progress = suite, store, pool, progress
        self.rows: dict[tuple[str, ...], Row] = {}
        self._started = False

    def estimate(self, wanted: Sequence[Design], batch: int = BATCH) -> list[Row]:
        # Designs that may share a lowering go next to each other.
        left = [at for at, design in enumerate(wanted) if key_of(design) not in self.rows]
        left.sort(key=lambda at: lowering_key(self.suite[wanted[at]], wanted[at]))
        if left:
            if self._store and not self._started:
                self._store.write(self.rows.values(), marked=False)
            self._started = True
            self._progress(len(self.rows))
            tasks = [
                {at: wanted[at] for at in left[start : start + batch]} for start in range(0, len(left), batch)
            ]
            for outcomes in self._pool()(partial(evaluate, self.suite), tasks):
                self._add([Row(wanted[at], figures) for at, figures in outcomes.items()])
        return [self.rows[key_of(design)] for design in wanted]

    def _add(self, rows: list[Row]) -> None:
        self.rows.update({key_of(row.design): row for row in rows})
        if self._store:
            self._store.append(rows)
        self._progress(len(self.rows))


def _ends(axes: Axes) -> list[Design]:
    """A few designs that hold every value between them, to check a space that is not listed."""
    count = max(map(len, axes.values()))
    return [{key: values[-1 - at % len(values)] for key, values in axes.items()} for at in range(count)]


def _default_cost(suite: Suite, design: Design, goals: Sequence[Goal]) -> tuple[str, int]:
    """With goals a search looks for the least area, and without for the least time."""
    if not goals:
        return "seconds", 1
    if _area(suite, design) is None:
        raise NpusimError("the target has no area to minimise; state silicon.node_nm, or give --minimise")
    return "area_mm2", 1


def _area(suite: Suite, design: Design) -> float | None:
    try:
        return sum(area(suite[design].target(design)).values()) or None
    except NpusimError:
        return 0  # its estimate says what is wrong with it


def _least_cost(suite: Suite, cost: tuple[str, int], design: Design) -> float:
    return (_area(suite, design) or 0) * len(suite.setups) if cost == ("area_mm2", 1) else 0


def _scores(
    estimator: _Estimator, goals: Sequence[Goal], cost: tuple[str, int], chosen: Sequence[Design]
) -> list[Score]:
    groups = list(map(estimator.suite.rows_of, chosen))
    estimator.estimate([design for group in groups for design in group], batch=2)
    (column, sign), scores = cost, []
    for rows in map(estimator.estimate, groups):
        if not all(row.runs for row in rows):
            scores.append(Score(inf, inf, 0))
            continue
        misses = {goal: sum(map(goal.miss, rows)) for goal in goals}
        too_slow = sum(miss for goal, miss in misses.items() if _SPEEDS.get(goal.column) == goal.sign)
        total = sum(row[column] or 0 for row in rows)
        scores.append(Score(sum(misses.values()), total**sign if total else inf, too_slow))
    return scores
