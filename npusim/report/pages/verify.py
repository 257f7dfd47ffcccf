"""The page of `verify`."""

from collections.abc import Sequence
from math import isfinite

from npusim.report.about import About
from npusim.report.folding import pattern
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, PageSection, Spec, notes_of, render_page
from npusim.report.summary import Fact
from npusim.report.tables import Cell, Table
from npusim.report.units import plural
from npusim.report.verdicts import error_text, fault_line, fault_notes, headline, is_ruined, verdict_notes
from npusim.verify import Loss, Verdict

MAX_OPS = 2000  # in a chart or a table; `--json` has them all
MAX_LOSSES = 10

_KINDS = {"so far": vega.BLUE, "inf or NaN": vega.AMBER, "the fault": vega.RED}


def verify_page(verdict: Verdict, title: str, about: About | None = None) -> str:
    """`about` says what was checked, which a verdict does not know."""
    top = PageSection(
        facts=_facts(verdict),
        about=notes_of({"Target": [verdict.target], **(about or {})}),
        tone="good" if verdict.ok else "bad",
        warnings=[headline(verdict)] if verdict.ok and (verdict.overflow or is_ruined(verdict)) else [],
    )
    faults = [
        PageSection(
            warnings=[fault_line(fault)],
            notes=notes_of(fault_notes(fault)),
            tone="bad",
        )
        for fault in verdict.faults
    ]
    charts = [chart for chart in (_accumulated(verdict), _declared(verdict)) if chart]
    notes = notes_of(verdict_notes(verdict))
    details = PageSection(charts=charts, tables=[_table(verdict)], notes=notes)
    return render_page(title, f"checked on {verdict.target}", [top, *faults, details])


def _facts(verdict: Verdict) -> list[Fact]:
    fault = verdict.fault
    found = [
        Fact("Verdict", "Failed", f"in {fault.stage}") if fault else Fact("Verdict", "OK", "no fault found")
    ]
    checked = sum(stage.changed for stage in verdict.stages)
    found.append(
        Fact(
            "Checked", f"{checked:,}", f"regions and kernel calls, in {plural(len(verdict.stages), 'stage')}"
        )
    )
    if verdict.outputs:
        name = max(verdict.outputs, key=lambda name: _size(verdict.outputs[name]))
        found.append(Fact("Largest output error", error_text(verdict.outputs[name]), name))
    if verdict.losses:
        worst = max(verdict.losses, key=lambda loss: _size(loss.isolated))
        found.append(Fact("Largest declared loss", error_text(worst.isolated), worst.op))
    return found


def _blamed(verdict: Verdict) -> set[str]:
    return {name for fault in verdict.faults for name in fault.ops}


def _size(error: float) -> float:
    return error if isfinite(error) else float("inf")


def _errors(errors: Sequence[float]) -> tuple[float, Spec]:
    """The top of an axis of errors, where those that are not finite stand, and the axis."""
    finite = [error for error in errors if 0 < error < float("inf")] or [1.0]
    low, high = min(finite) / 2, max(finite) * 2
    axis = vega.logarithmic(low, high, "{:.0e}".format)
    axis["scale"]["domain"] = [low, high]
    return high, vega.number("y", "relative error", **axis)


def _accumulated(verdict: Verdict) -> Chart | None:
    top, y = _errors([layer.accumulated for layer in verdict.layers])
    blamed = _blamed(verdict)
    stride = -(-len(verdict.layers) // MAX_OPS)
    points = [
        {
            "x": index,
            "y": min(max(_size(layer.accumulated), y["scale"]["domain"][0]), top),
            "name": layer.op,
            "op": layer.kind,
            "error": error_text(layer.accumulated),
            "kind": "the fault"
            if layer.op in blamed
            else "so far"
            if isfinite(layer.accumulated)
            else "inf or NaN",
        }
        for index, layer in enumerate(verdict.layers)
        if layer.op in blamed or (layer.accumulated and index % stride == 0)
    ]
    if not points:
        return None
    x = vega.number("x", "op, in the order of the program", axis={"tickMinStep": 1, "grid": False})
    colour = vega.colours("kind", _KINDS, (str(point["kind"]) for point in points))
    marks = {"type": "circle", "size": 40, "opacity": 1}
    spec = vega.chart(
        260,
        vega.layer(points, {"type": "line", "color": vega.BLUE, "opacity": 0.35}, x=x, y=y),
        vega.layer(points, marks, x=x, y=y, color=colour, tooltip=vega.tooltip("name", "op", "error")),
    )
    return Chart(
        "Error by layer", "Against the source, from the model's inputs on. Exact ops are left out.", spec
    )


def _declared(verdict: Verdict) -> Chart | None:
    worst: dict[tuple[str, str], Loss] = {}
    for loss in sorted(verdict.losses, key=lambda loss: -_size(loss.isolated)):
        if loss.isolated:
            worst.setdefault((loss.stage, pattern(loss.op)), loss)
    if not (losses := list(worst.values())[:MAX_LOSSES]):
        return None
    top, x = _errors([loss.isolated for loss in losses])
    points = vega.layer(
        [
            {
                "name": loss.op,
                "pass": loss.stage,
                "y": min(_size(loss.isolated), top),
                "error": error_text(loss.isolated),
            }
            for loss in losses
        ],
        {"type": "circle", "size": 90, "opacity": 1},
        x=x,
        y=vega.names("name", 70),
        color=vega.category("pass"),
        tooltip=vega.tooltip("name", "pass", "error"),
    )
    caption = "What casts and quantisers add on right inputs, in the worst layer of each op. It is no fault."
    return Chart("Declared loss", caption, vega.chart(24 * len(losses), points))


def _table(verdict: Verdict) -> Table:
    blamed = _blamed(verdict)
    rows = [
        [
            Cell(str(index), index),
            Cell(layer.op, details=[f"from {', '.join(layer.sources)}"]),
            Cell(layer.kind, tone="bad" if layer.op in blamed else ""),
            Cell(error_text(layer.accumulated), _size(layer.accumulated)),
        ]
        for index, layer in enumerate(verdict.layers)
        if index < MAX_OPS or layer.op in blamed
    ]
    caption = "Open a name to see its source nodes."
    if len(rows) < len(verdict.layers):
        caption += f" These are {len(rows):,} of {len(verdict.layers):,}."
    return Table("Ops", caption, ["order", "name", "op", "accumulated error"], rows)
