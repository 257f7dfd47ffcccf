"""The page of `run` and `estimate`."""

from collections.abc import Mapping, Sequence

from npusim.report import units
from npusim.report.folding import Fold, fold
from npusim.report.pages.cost_charts import cost_charts
from npusim.report.pages.layout import Notes, Section, render_page
from npusim.report.summary import Fact, Figure, facts, figures, origins, warnings
from npusim.report.tables import Cell, Table
from npusim.timing import Report


def report_page(reports: Report | Mapping[str, Report], title: str, headline: Sequence[Fact] = ()) -> str:
    """The page of one report, or of several by their phase, under any facts about the whole."""
    phases = {"": reports} if isinstance(reports, Report) else reports
    sections = [Section(facts=headline)] if headline else []
    sections += [
        _section(report, phase.capitalize())
        for phase, report in phases.items()
        if report.cycles or len(phases) == 1
    ]
    return render_page(title, f"on {next(iter(phases.values())).target}", sections)


def _section(report: Report, title: str) -> Section:
    folds = fold(report.ops)
    return Section(
        title,
        facts(report),
        warnings(report),
        cost_charts(report, folds),
        [op_table(report, folds)],
        notes(report),
    )


def notes(report: Report) -> list[Notes]:
    return [
        Notes("Changes to the model", report.changes),
        Notes("Ops on the host", report.host_ops),
        Notes("Accuracy", [report.calibration] if report.calibration else []),
    ]


def op_table(report: Report, folds: Sequence[Fold]) -> Table:
    columns: list[Figure] = [
        (engine, f"{engine}_cycles", units.count) for engine in ("matrix", "vector", "dma")
    ]
    columns += figures(report)
    longest = max((row.cycles for row in folds), default=0) or 1
    rows = [
        [
            Cell(row.name, details=origins(row.ops)),
            Cell(row.op),
            Cell(row.bound, tone=row.bound),
            Cell(f"{len(row.ops):,}", len(row.ops)),
            Cell(f"{row.cycles:,}", row.cycles),
            Cell(units.share(row.cycles, report.cycles), row.cycles, bar=row.cycles / longest),
            *(Cell(show(total) if (total := row.total(key)) else "", total) for _, key, show in columns),
        ]
        for row in sorted(folds, key=lambda row: -row.cycles)
    ]
    headings = ["name", "op", "limit", "count", "cycles", "share", *(column[0] for column in columns)]
    return Table("Ops", "Repeated layers share a row. Open a name to see its source nodes.", headings, rows)
