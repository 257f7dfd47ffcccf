"""The page of `sweep`, and its plot as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.explore import Sweep
from npusim.explore.pareto import numeric_keys
from npusim.files import replacing
from npusim.report import sweeps
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, Notes, PageSection, Spec, render_page

MAX_CHARTS = 5
MAX_DESIGNS = 2000  # in a table or a chart; the CSV file has them all
MAX_TICKS = 12
PICTURES = (".png", ".svg")


def sweep_page(sweep: Sweep, title: str) -> str:
    keys = _plotted_keys(sweep)[:MAX_CHARTS]
    charts = [
        # The first has a row to itself, unless that would leave the last alone.
        Chart(
            f"{sweeps.measure(sweep)} by {key}" if index else "Pareto front",
            "" if index else "Solid points are on the front. Lines join the best designs.",
            _chart(sweep, key, 250 if half else 330),
            half,
        )
        for index, key in enumerate(keys)
        for half in [index > 0 or len(keys) % 2 == 0]
    ]
    if not any(row.runs and row[sweeps.measure(sweep)] is not None for row in sweep.rows):
        charts = []
    tables = [sweeps.best_table(sweep, MAX_DESIGNS)] if sweep.goals else []
    section = PageSection(
        "",
        sweeps.sweep_facts(sweep),
        sweeps.sweep_warnings(sweep),
        charts,
        [*tables, sweeps.design_table(sweep, MAX_DESIGNS)],
        [
            Notes("What each key does", [sweeps.describe(effect) for effect in sweep.effects]),
            Notes("Left out", sweeps.refusals(sweep)),
        ],
    )
    return render_page(title, f"over {', '.join(sweep.axes)}", [section])


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in PICTURES:
        raise NpusimError(f"{path}: end the name of a plot with {' or '.join(PICTURES)}")


def save_plot(sweep: Sweep, path: str | Path) -> None:
    """Writes the first chart of the page as PNG or SVG."""
    import vl_convert

    check_picture(path := Path(path))
    spec = _chart(sweep, _plotted_keys(sweep)[0], 300) | {"width": 720, "background": "white", "padding": 12}
    with replacing(path) as draft:
        if path.suffix.lower() == ".png":
            draft.write_bytes(vl_convert.vegalite_to_png(spec, scale=1.25))
        else:
            draft.write_text(vl_convert.vegalite_to_svg(spec), encoding="utf-8")


def _plotted_keys(sweep: Sweep) -> list[str]:
    """The keys that matter, in the user's order, but numbers before words."""
    numeric = numeric_keys(sweep.axes)
    keys = [effect.key for effect in sweep.effects if not effect.idle] or list(sweep.axes)[:1]
    return sorted(keys, key=lambda key: key not in numeric)


def _chart(sweep: Sweep, key: str, height: int) -> Spec:
    column = sweeps.measure(sweep)
    series = next(
        (k for k in _plotted_keys(sweep) if k != key and len(sweep.axes[k]) <= len(vega.SERIES)), None
    )
    rows = [row for row in sweeps.ranked(sweep, sweep.rows) if row.runs and row[column] is not None]
    placed, x = _across(key, sweep.axes[key], key in numeric_keys(sweep.axes))
    shown = [*sweep.axes, column, "bound"]

    points, best = [], dict[tuple[Any, str], Spec]()
    for row in rows:
        place = row[key] if placed else sweeps.show(key, row[key])
        point = {"x": place, "y": row[column], "series": sweeps.show(series, row[series]) if series else ""}
        best.setdefault((place, point["series"]), point)
        # Vega-Lite reads a dot in a field's name as nesting, so the fields are numbered.
        texts = {f"c{index}": sweeps.show(name, row[name]) for index, name in enumerate(shown)}
        points.append(point | texts | {"front": row.pareto})
    points = sorted(points, key=lambda point: not point["front"])[:MAX_DESIGNS][::-1]

    limits = [goal for goal in sweep.goals if goal.column == column]
    y = vega.number("y", column, **_measured(column, [row[column] for row in rows]))
    colour: Spec = {"value": vega.BLUE}
    if series:
        domain = [sweeps.show(series, value) for value in sweep.axes[series]]
        legend = {"symbolOpacity": 1, "orient": "right", "titleOrient": "top", "titleLimit": 0}
        colour = vega.category("series", series, scale={"domain": domain}, legend=legend)
        if series in numeric_keys(sweep.axes):
            ramp = {"scheme": {"name": "viridis", "extent": [0.15, 0.9]}}
            colour |= {"type": "ordinal", "scale": {"domain": domain} | ramp}
    goals = [{"y": goal.limit, "goal": str(goal)} for goal in limits]
    label = {"type": "text", "align": "left", "x": 6, "dy": -8, "color": vega.RED}
    return vega.chart(
        height,
        vega.layer(goals, {"type": "rule", "color": vega.RED, "strokeDash": [5, 4]}, y=y),
        vega.layer(goals, label, y=y, text=vega.category("goal")),
        vega.layer(
            best.values(), {"type": "line", "strokeWidth": 1.5, "opacity": 0.7}, x=x, y=y, color=colour
        ),
        vega.layer(
            points,
            {"type": "circle"},
            x=x,
            y=y,
            color=colour,
            size={"condition": {"test": "datum.front", "value": 60}, "value": 26},
            opacity={"condition": {"test": "datum.front", "value": 1}, "value": 0.25},
            tooltip=[vega.category(f"c{index}", name) for index, name in enumerate(shown)],
        ),
    )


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
