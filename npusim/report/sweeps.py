"""What a sweep found, in words and tables."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from rich.console import Console

from npusim.explore import Effect, Row, Sweep
from npusim.explore.effects import speed_columns
from npusim.explore.goals import Goal
from npusim.explore.pareto import job_keys
from npusim.explore.space import MODEL, is_number
from npusim.report import units
from npusim.report.summary import MAX_NAMES, Fact
from npusim.report.tables import Cell, Table
from npusim.report.terminal import MAX_ROWS, plain, print_facts, print_notes, print_table
from npusim.spelling import spelled

CHEAPEST = 5  # designs that are listed of those that meet the goals
_DIGITS = range(3, 18)

_UNITS: dict[str, Callable[[float, int], str]] = {  # by the end of a column's name
    "bytes_per_second": units.bandwidth,
    "bytes": units.size,
    "hz": units.frequency,
    "seconds": units.duration,
    "joules": units.energy,
    "joules_per_token": units.energy,
    "tokens_per_second": lambda rate, digits: f"{rate:,.{digits - 1}f}",
    "macs": units.count,
    "mm2": units.area,
    "watts": units.power,
}


def print_sweep(sweep: Sweep, console: Console, title: str) -> None:
    """Prints the best designs, the totals, and what each key did."""
    console.print(plain(title, "bold"))
    table = best_table(sweep, MAX_ROWS)
    if table.rows:
        console.print(plain(f"{table.title}. {table.caption}"))
        print_table(table, console)
    print_facts(sweep_facts(sweep), console)
    print_notes("Keys", [describe(effect) for effect in sweep.effects if not effect.idle], console)
    print_notes("Left out", refusals(sweep), console)
    for warning in sweep_warnings(sweep):
        console.print(plain(warning, "bold yellow"))
    if sweep.best:
        price, values = best_design(sweep)
        console.print(plain(f"Best design: {values}." + f" It takes about {price}." * bool(price), "bold"))


def show(column: str, value: Any, digits: int = 3) -> str:
    """A value with the unit of its column."""
    if not is_number(value):
        return spelled(value)
    unit = next((unit for ending, unit in _UNITS.items() if column.endswith(ending)), None)
    if unit and abs(value) < 1e30:
        return unit(value, digits)
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits + 1}g}"


def show_beside(goals: Sequence[Goal], column: str, value: Any) -> str:
    """With as many digits as it takes to tell on which side of each limit a value lies."""
    limits = [goal.limit for goal in goals if goal.column == column and goal.limit != value]
    apart = (n for n in _DIGITS if all(show(column, value, n) != show(column, x, n) for x in limits))
    return show(column, value, next(apart, _DIGITS[-1]))


def measure(sweep: Sweep, rows: Sequence[Row]) -> str:
    """The column that these rows are ranked and plotted by."""
    columns = [*(goal.column for goal in sweep.goals if any(map(goal.holds_for, rows))), *sweep.objectives]
    filled = (
        name for name in columns if name not in sweep.axes and any(row[name] is not None for row in rows)
    )
    return next(filled, "seconds")


def ranked(sweep: Sweep, rows: Sequence[Row]) -> list[Row]:
    """Best first."""
    column = measure(sweep, rows)
    sign = sweep.objectives.get(column, -1 if column == "tokens_per_second" else 1)
    return sorted(rows, key=lambda row: (not row.runs, row[column] is None, sign * (row[column] or 0)))


def sweep_facts(sweep: Sweep) -> list[Fact]:
    counts = Counter(row.outcome.status for row in sweep.rows)
    detail = ", ".join(f"{number:,} {status}" for status, number in counts.most_common())
    if len(sweep.suite.setups) > 1:
        detail = f"a row for each model, {detail}"
    if sweep.resumed:
        detail += f"; {sweep.resumed:,} taken from the file"
    if sweep.searched:
        count = prod(len(values) for key, values in sweep.axes.items() if key != MODEL)
        detail = f"tried of {count:,}: {detail}"
    found = [Fact("Designs", f"{len(sweep.designs):,}", detail)]
    apart = " and ".join(job_keys(sweep.axes, sweep.objectives))
    detail = f"of {', '.join(sweep.objectives)}" + (f"; for each value of {apart}" if apart else "")
    found.append(Fact("On the front", f"{len(sweep.front) // len(sweep.suite.setups):,}", detail))
    if sweep.goals:
        found.append(Fact("Meet the goal", f"{len(sweep.meeting):,}", _goals(sweep)))
    if rates := [row["tokens_per_second"] for row in sweep.rows if row.runs and row["tokens_per_second"]]:
        found.append(Fact("Fastest", f"{max(rates):,.2f} tokens/s", f"the slowest gives {min(rates):,.2f}"))
    elif times := [row["seconds"] for row in sweep.rows if row.runs]:
        slowest = f"the slowest takes {units.duration(max(times))}"
        found.append(Fact("Fastest", units.duration(min(times)), slowest))
    return found


def sweep_warnings(sweep: Sweep) -> list[str]:
    found = [describe(effect) for effect in sweep.effects if effect.idle]
    if any(row.outcome.status == "incomplete" for row in sweep.rows):
        found.append("Incomplete designs leave ops to the host, whose time is not counted.")
    if sweep.failure:
        found.append(sweep.failure)
    return found


def describe(effect: Effect) -> str:
    if effect.idle:
        return f"{effect.key} changed nothing: {effect.reason}."
    ratios = [f"{column} by up to {ratio:,.2f}x" for column, ratio in effect.ratios.items() if ratio > 1]
    if not ratios:
        return f"{effect.key} decides only whether a design runs."
    text = f"{effect.key} changes {' and '.join(ratios)}."
    if effect.flat_from is not None:
        text += f" From {show(effect.key, effect.flat_from)} up the difference is under 1%: {effect.reason}."
    return text


def refusals(sweep: Sweep) -> list[str]:
    """The commonest reasons for which designs do not run."""
    reasons = Counter(row.outcome.reason for row in sweep.rows if not row.runs).most_common(MAX_NAMES)
    return [f"{units.plural(number, 'design')}: {reason}" for reason, number in reasons]


def best_design(sweep: Sweep) -> tuple[str, str]:
    """Its area and power, if the target has an area, and its values."""
    best = sweep.to_dict()["best"]
    values = ", ".join(f"{key} = {show(key, value)}" for key, value in best["design"].items())
    if best["area_mm2"] is None:
        return "", values
    return f"{units.area(best['area_mm2'])} and {units.power(best['watts'] or 0)}", values


def best_table(sweep: Sweep, limit: int) -> Table:
    columns = _columns(sweep)
    if sweep.goals:
        title, rows = f"Designs with {_goals(sweep)}", [row for rows in sweep.meeting for row in rows]
        column = next(
            name for name in sweep.cost if any(row[name] for row in sweep.rows) or name == "seconds"
        )
        caption = f"The cheapest come first, by {column}."
        return Table(
            title,
            caption,
            columns,
            [_cells(sweep, row, columns) for row in rows[: min(limit, CHEAPEST * len(sweep.suite.setups))]],
        )
    rows, caption = ranked(sweep, sweep.front), "No other design is as good in every way."
    if len(rows) > limit:
        caption += f" These {limit} of {len(rows):,} are spread evenly from its best to its worst."
        rows = [rows[i * (len(rows) - 1) // (limit - 1)] for i in range(limit)]
    return Table("Pareto front", caption, columns, [_cells(sweep, row, columns) for row in rows])


def design_table(sweep: Sweep, limit: int) -> Table:
    rows = sorted(ranked(sweep, sweep.rows), key=lambda row: (not sweep.meets_goals(row), not row.pareto))[
        :limit
    ]
    caption = "" if len(rows) == len(sweep.rows) else f"The best {limit:,} of {len(sweep.rows):,} rows."
    columns = _columns(sweep)
    headings, cells = (
        [*columns, "status"],
        [[*_cells(sweep, row, columns), _status(row)] for row in rows],
    )
    if not sweep.goals:
        return Table("All designs", caption, headings, cells)
    cells = [[_outcome(sweep, row), *others] for row, others in zip(rows, cells)]
    return Table("All designs", caption, ["goals", *headings], cells, {"Meeting the goals only": "good"})


def _outcome(sweep: Sweep, row: Row) -> Cell:
    if sweep.meets_goals(row):
        return Cell("met, best" if row in sweep.best else "met", tone="good")
    if not row.runs:
        return Cell("does not run", tone="bad")
    if not (missed := [goal.column for goal in sweep.goals if not goal.met_by(row)]):
        return Cell("another model misses", tone="bad")
    return Cell(f"misses {units.plural(len(missed), 'goal') if missed[1:] else missed[0]}", tone="bad")


def goal_text(goal: Goal) -> str:
    texts = (show(goal.column, goal.limit, digits) for digits in _DIGITS)
    exact = next(text for text in texts if _trimmed(text) == _trimmed(show(goal.column, goal.limit, 12)))
    return f"{goal.scope}{goal.column} {goal.relation} {exact}"


def _trimmed(text: str) -> str:
    return re.sub(r"\.0+\b|(?<=\.)(\d*?)0+\b", r"\1", text)


def _goals(sweep: Sweep) -> str:
    return " and ".join(map(goal_text, sweep.goals))


def _columns(sweep: Sweep) -> list[str]:
    speed = speed_columns(sweep.suite) + ["cycles"] * (not sweep.suite.checkpoint)
    speed += [name for name in ("area_mm2", "watts") if any(row[name] for row in sweep.rows)]
    asked = [*sweep.objectives, *(goal.column for goal in sweep.goals)]
    return list(dict.fromkeys([*sweep.axes, *speed, *asked, "bound"]))


def _cells(sweep: Sweep, row: Row, columns: Sequence[str]) -> list[Cell]:
    cells, goals = [], [goal for goal in sweep.goals if goal.holds_for(row)]
    for column in columns:
        value = row[column]
        text = "" if value is None and column not in row.design else show_beside(goals, column, value)
        cells.append(Cell(text, value if is_number(value) else None, tone=text if column == "bound" else ""))
    return cells


def _status(row: Row) -> Cell:
    status = row.outcome.status + (", on the front" if row.pareto else "")
    if row.outcome.reason:
        return Cell(status, details=[row.outcome.reason])
    return Cell(status, tone="front" if row.pareto else "")
