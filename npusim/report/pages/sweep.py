"""The page of `sweep`, and its plot as a picture."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.explore import Row, Sweep
from npusim.explore.evaluate import estimate
from npusim.explore.goals import Goal
from npusim.explore.pareto import numeric_keys
from npusim.explore.setup import Setup
from npusim.explore.space import MODEL, is_target_key
from npusim.files import replacing
from npusim.report import sweeps
from npusim.report.about import About, merged, options, shapes
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, Notes, PageSection, Spec, notes_of, render_page
from npusim.report.summary import Fact
from npusim.spelling import as_options

MAX_CHARTS = 5
MAX_DESIGNS = 2000  # in a table or a chart; the CSV file has them all
MAX_TICKS = 12
PICTURES = (".png", ".svg")


def sweep_page(sweep: Sweep, title: str, file: str = "") -> str:
    """`file` names the CSV file that has every row."""
    models = _by_model(sweep)
    described = merged({name: _about(sweep, sweep.suite.setups[name], rows) for name, rows in models.items()})
    tables = [sweeps.best_table(sweep, MAX_DESIGNS)] if sweep.goals else []
    best = [Fact("Best design", *sweeps.best_design(sweep))] if sweep.best else []
    section = PageSection(
        "",
        sweeps.sweep_facts(sweep) + best,
        sweeps.sweep_warnings(sweep),
        [
            chart
            for name, rows in models.items()
            for chart in _charts(sweep, rows, f"{name}: " * (len(models) > 1))
        ],
        [*tables, sweeps.design_table(sweep, MAX_DESIGNS)],
        [
            Notes("What each key does", [sweeps.describe(effect) for effect in sweep.effects]),
            Notes("Left out", sweeps.refusals(sweep)),
        ],
        notes_of(described | {"Every row": [file] if file else []}),
    )
    return render_page(title, f"over {', '.join(key for key in sweep.axes if key != MODEL)}", [section])


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in PICTURES:
        raise NpusimError(f"{path}: end the name of a plot with {' or '.join(PICTURES)}")


def save_plot(sweep: Sweep, path: str | Path) -> None:
    """Writes the first chart of the page as PNG or SVG."""
    import vl_convert

    check_picture(path := Path(path))
    rows = next(filter(None, _by_model(sweep).values()), [])
    spec = _chart(sweep, rows, _plotted_keys(sweep)[0], sweeps.measure(sweep, rows), 300)
    spec |= {"width": 720, "background": "white", "padding": 12}
    with replacing(path) as draft:
        if path.suffix.lower() == ".png":
            draft.write_bytes(vl_convert.vegalite_to_png(spec, scale=1.25))
        else:
            draft.write_text(vl_convert.vegalite_to_svg(spec), encoding="utf-8")


def _by_model(sweep: Sweep) -> dict[str, list[Row]]:
    """The rows that run, the best first."""
    running = [row for row in sweep.rows if row.runs]
    return {
        name: sweeps.ranked(sweep, [row for row in running if sweep.suite[row.design] is setup])
        for name, setup in sweep.suite.setups.items()
    }


def _about(sweep: Sweep, setup: Setup, rows: Sequence[Row]) -> About:
    lines = {
        "Model": ["a graph" if setup.inline else Path(setup.model).name],
        "Target": [", ".join(target.name for target in setup.targets.values())],
        "Options": options(as_options({"set": setup.settings, **setup.options, **setup.values})),
    }
    if not rows:
        return lines
    # A row keeps only figures, so one design is estimated again for the rest.
    row = next((row for row in rows if row in sweep.best), rows[0])
    reports, request = estimate(setup, row.design)
    if request:
        work = request.workload
        lines["Request"] = [
            f"{work.prompt_tokens:,} prompt and {work.new_tokens:,} new tokens, batch {work.batch:,}"
        ]
    else:
        lines["Inputs"] = shapes(reports[0].inputs)
    lines["Padding"] = [line for report in reports for line in report.padding]
    lines["Accuracy"] = list(dict.fromkeys(report.calibration for report in reports if report.cycles))
    varied = [key for key in sweep.axes if key != MODEL and not is_target_key(key)]
    if varied:
        values = ", ".join(f"{key} = {sweeps.show(key, row[key])}" for key in varied)
        lines["Described at"] = [values]
    return lines


def _charts(sweep: Sweep, rows: Sequence[Row], prefix: str) -> list[Chart]:
    """One measure over each key and over area, and then whatever other column a goal limits."""
    column = sweeps.measure(sweep, rows)
    limited = [goal.column for goal in sweep.goals if any(map(goal.holds_for, rows))]
    keys = [*_plotted_keys(sweep)[:MAX_CHARTS], *(name for name in limited if name in sweep.axes)]
    keys += ["area_mm2"] * (column != "area_mm2" and len({row["area_mm2"] for row in rows} - {None}) > 1)
    pairs = [(key, column) for key in keys] + [(keys[0], name) for name in limited if name not in keys]
    pairs = [pair for pair in dict.fromkeys(pairs) if any(row[pair[1]] is not None for row in rows)]
    caption = "Solid points are on the front. Lines join the best designs."
    caption += " Diamonds meet every goal." * bool(sweep.goals)
    return [
        Chart(
            prefix + (f"{name} by {key}" if index else "Pareto front"),
            "" if index else caption,
            _chart(sweep, rows, key, name, 250 if half else 330),
            half,
        )
        for index, (key, name) in enumerate(pairs)
        # The first has a row to itself, unless that would leave the last alone.
        for half in [index > 0 or len(pairs) % 2 == 0]
    ]


def _plotted_keys(sweep: Sweep) -> list[str]:
    """The keys that matter, in the user's order, but numbers before words."""
    numeric, idle = numeric_keys(sweep.axes), [effect.key for effect in sweep.effects if effect.idle]
    swept = [key for key in sweep.axes if key != MODEL]
    keys = [key for key in swept if key not in idle and len(sweep.axes[key]) > 1] or swept[:1]
    return sorted(keys, key=lambda key: key not in numeric)


def _chart(sweep: Sweep, rows: Sequence[Row], key: str, column: str, height: int) -> Spec:
    series = next(
        (k for k in _plotted_keys(sweep) if k != key and len(sweep.axes[k]) <= len(vega.SERIES)), None
    )
    goals = [goal for goal in sweep.goals if any(map(goal.holds_for, rows))]
    sign = next((goal.sign for goal in goals if goal.column == column), 0)
    rows = [row for row in rows if row[column] is not None and (key in sweep.axes or row[key] is not None)]
    rows.sort(key=lambda row: sign * row[column])
    if key in sweep.axes:
        placed, x = _across(key, sweep.axes[key], key in numeric_keys(sweep.axes))
    else:
        placed, x = True, vega.number("x", key, **_measured(key, [row[key] for row in rows]))
    shown = list(dict.fromkeys([*sweep.axes, key, column, "bound"]))

    points, best = [], dict[tuple[Any, str], Spec]()
    for row in rows:
        place = row[key] if placed else sweeps.show(key, row[key])
        point = {"x": place, "y": row[column], "series": sweeps.show(series, row[series]) if series else ""}
        if key in sweep.axes:
            best.setdefault((place, point["series"]), point)
        # Vega-Lite reads a dot in a field's name as nesting, so the fields are numbered.
        texts = {f"c{index}": sweeps.show_beside(goals, name, row[name]) for index, name in enumerate(shown)}
        points.append(
            point | texts | {"front": row.pareto, "met": bool(sweep.goals) and sweep.meets_goals(row)}
        )
    points = sorted(points, key=lambda point: not point["front"])[:MAX_DESIGNS][::-1]

    y = vega.number("y", column, **_measured(column, [row[column] for row in rows]))
    colour: Spec = {"value": vega.BLUE}
    if series:
        domain = [sweeps.show(series, value) for value in sweep.axes[series]]
        legend = {"symbolOpacity": 1, "orient": "right", "titleOrient": "top", "titleLimit": 0}
        colour = vega.category("series", series, scale={"domain": domain}, legend=legend)
        if series in numeric_keys(sweep.axes):
            ramp = {"scheme": {"name": "viridis", "extent": [0.15, 0.9]}}
            colour |= {"type": "ordinal", "scale": {"domain": domain} | ramp}
    return vega.chart(
        height,
        *_limits([goal for goal in goals if goal.column == column], y, x=6, dy=-8),
        *_limits([goal for goal in goals if goal.column == key and placed], x, y=6, dy=8, angle=90),
        vega.layer(
            best.values(), {"type": "line", "strokeWidth": 1.5, "opacity": 0.7}, x=x, y=y, color=colour
        ),
        vega.layer(
            points,
            {"type": "point", "filled": True},
            x=x,
            y=y,
            color=colour,
            shape={"condition": {"test": "datum.met", "value": "diamond"}, "value": "circle"},
            size={"condition": {"test": "datum.front", "value": 80}, "value": 36},
            opacity={"condition": {"test": "datum.front", "value": 1}, "value": 0.3},
            tooltip=[vega.category(f"c{index}", name) for index, name in enumerate(shown)],
        ),
    )


def _limits(goals: Sequence[Goal], axis: Spec, **label: int) -> list[Spec]:
    """A dashed line across an axis for each goal, and its words."""
    channel = axis["field"]
    rows = [{channel: goal.limit, "goal": sweeps.goal_text(replace(goal, models=()))} for goal in goals]
    return [
        vega.layer(rows, {"type": "rule", "color": vega.RED, "strokeDash": [5, 4]}, **{channel: axis}),
        vega.layer(
            rows, {"type": "text", "align": "left", **label}, **{channel: axis}, text=vega.category("goal")
        ),
    ]


def _across(key: str, values: Sequence[Any], numeric: bool) -> tuple[bool, Spec]:
    """Whether a key's values can be placed by their size, and their axis."""
    if not numeric or max(values) == float("inf"):
        order = [sweeps.show(key, value) for value in (sorted(values) if numeric else values)]
        return False, vega.category("x", key, sort=order, axis={"labelAngle": 0, "labelOverlap": True})
    ticks = sorted(values)[:: -(-len(values) // MAX_TICKS)]
    doubling = len(ticks) > 2 and ticks[0] > 0 and ticks[-1] - ticks[-2] > 2 * (ticks[1] - ticks[0])
    scale: Spec = {"nice": False, "padding": 16, **({"type": "log"} if doubling else {"zero": False})}
    return True, vega.number("x", key, scale=scale, axis=vega.ticks({t: sweeps.show(key, t) for t in ticks}))


def _measured(column: str, values: Sequence[float]) -> Spec:
    if values and 0 < 20 * min(values) < max(values):
        return vega.logarithmic(min(values), max(values), lambda value: sweeps.show(column, value))
    unit = "s" if column.endswith("seconds") else "J" if "joules" in column else ""
    return {"axis": vega.prefixed(unit), "scale": {"zero": False, "padding": 12}}
