"""The page of `diff`."""

from collections.abc import Mapping

from npusim.explore import Diff
from npusim.report.about import About, about, merged, options
from npusim.report.diffs import (
    DiffRow,
    changed_rows,
    diff_facts,
    diff_notes,
    diff_table,
    diff_warnings,
    measured,
)
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, PageSection, notes_of, render_page
from npusim.timing import Report

MAX_BARS = 14
MAX_POINTS = 1000


def diff_page(diffs: Mapping[str, Diff], before: str, after: str) -> str:
    """The page of each phase's diff, between the files of these names."""
    sections = []
    for phase, diff in diffs.items():
        rows = sorted(changed_rows(diff), key=lambda row: -abs(row.whole.delay))
        moved = [row for row in rows if row.whole.delay][:MAX_BARS]
        sections.append(
            PageSection(
                phase.capitalize() if len(diffs) > 1 else "",
                diff_facts(diff),
                diff_warnings(diff),
                [_changes(moved), _progress(diff)] if moved else [],
                [diff_table(rows)],
                notes_of(diff_notes(diff)),
                notes_of(merged({"before": _side(diff.before, before), "after": _side(diff.after, after)})),
            )
        )
    return render_page(after, f"against {before}", sections)


def _side(report: Report, file: str) -> About:
    return {"File": [file], **about(report), "Options": options(report.options) or ["none"]}


def _changes(rows: list[DiffRow]) -> Chart:
    bars = []
    for row in rows:
        unit, before, after = measured(row.whole)
        direction = "slower" if after > before else "faster"
        bars.append({"name": row.name, "op": row.op, unit: after - before, "is": direction})
    layer = vega.layer(
        bars,
        {"type": "bar", "height": {"band": 0.72}},
        x=vega.number(unit, f"change in {unit}", axis=vega.prefixed(sign="+")),
        y=vega.names("name"),
        color=vega.colours("is", {"faster": vega.GREEN, "slower": vega.RED}, ["faster", "slower"]),
        tooltip=[*vega.tooltip("name", "op"), vega.number(unit, unit, format="+,")],
    )
    return Chart("Largest changes", "Summed over all layers.", vega.chart(260, layer), half=True)


def _progress(diff: Diff) -> Chart:
    stride = -(-len(diff.matches) // MAX_POINTS)
    points, unit = [], measured(diff.matches[0])[0]
    for index, side in enumerate(("before", "after")):
        total = 0.0
        points.append({"side": side, "ops": 0, unit: 0})
        for done, match in enumerate(diff.matches, 1):
            total += measured(match)[1:][index]
            if done % stride == 0 or done == len(diff.matches):
                points.append({"side": side, "ops": done, unit: total})
    lines = vega.layer(
        points,
        {"type": "line"},
        x=vega.number("ops", "ops done", axis={"tickMinStep": 1, "grid": False}, scale={"nice": False}),
        y=vega.number(unit, f"{unit} so far", axis=vega.prefixed()),
        color=vega.colours("side", {"before": vega.GREY, "after": vega.BLUE}, ["before", "after"]),
    )
    return Chart("Through the model", "Where the two part.", vega.chart(260, lines), half=True)
