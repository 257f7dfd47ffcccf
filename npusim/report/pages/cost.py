"""The page of `run` and `estimate`."""

from collections.abc import Mapping, Sequence

from npusim.report import units
from npusim.report.folding import fold, op_table
from npusim.report.pages.cost_charts import cost_charts
from npusim.report.pages.layout import Notes, PageSection, render_page
from npusim.report.summary import Fact, facts, figures, warnings
from npusim.timing import Report


def report_page(reports: Report | Mapping[str, Report], title: str, headline: Sequence[Fact] = ()) -> str:
    """The page of one report, or of several by their phase, under any facts about the whole."""
    phases = {"": reports} if isinstance(reports, Report) else reports
    sections = [PageSection(facts=headline)] if headline else []
    sections += [
        report_section(report, phase.capitalize())
        for phase, report in phases.items()
        if report.cycles or len(phases) == 1
    ]
    return render_page(title, f"on {next(iter(phases.values())).target}", sections)


def report_section(report: Report, title: str, charts: bool = True) -> PageSection:
    folds = fold(report.ops)
    engines = [(engine, f"{engine}_cycles", units.count) for engine in ("matrix", "vector", "dma")]
    table = op_table(report, sorted(folds, key=lambda row: -row.cycles), [*engines, *figures(report)])
    notes = [
        Notes("Changes to the model", report.changes),
        Notes("Ops on the host", report.host_ops),
        Notes("Accuracy", [report.calibration] if report.calibration else []),
    ]
    drawn = cost_charts(report, folds) if charts else []
    return PageSection(title, facts(report), warnings(report), drawn, [table], notes)
