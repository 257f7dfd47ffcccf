"""The page of `run` and `estimate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from npusim.explore import Advice
from npusim.report import units
from npusim.report.about import about, merged, overhead
from npusim.report.advice import advice_table
from npusim.report.folding import fold, op_table
from npusim.report.pages.cost_charts import cost_charts
from npusim.report.pages.layout import Notes, PageSection, notes_of, render_page
from npusim.report.summary import Fact, facts, figures, warnings
from npusim.timing import Report


def report_page(
    reports: Report | Mapping[str, Report],
    title: str,
    headline: Sequence[Fact] = (),
    advice: Sequence[Advice] | None = None,
    explanations: Sequence[str] = (),
) -> str:
    """The page of one report, or of several by their phase, under any facts about the whole.

    `advice` is from `npusim.explore.advise`, and `explanations` are from `Program.explain`.
    """
    phases = {"": reports} if isinstance(reports, Report) else reports
    shown = {phase: report for phase, report in phases.items() if report.cycles or len(phases) == 1}
    sections = [report_section(report, phase.capitalize()) for phase, report in shown.items()]
    if headline or len(sections) != 1:
        sections.insert(0, PageSection(facts=headline))
    sections[0] = replace(
        sections[0],
        about=notes_of(merged({phase: about(report) for phase, report in shown.items()})),
        briefs=[] if advice is None else [advice_table(advice)],
        texts=explanations,
    )
    return render_page(title, f"on {next(iter(phases.values())).target}", sections)


def report_section(report: Report, title: str, charts: bool = True) -> PageSection:
    folds = fold(report.ops)
    engines = [(engine, f"{engine}_cycles", units.count) for engine in ("matrix", "vector", "dma")]
    table = op_table(report, sorted(folds, key=lambda row: -row.cycles), [*engines, *figures(report)])
    notes = [
        Notes("Overhead", overhead(report)),
        Notes("Changes to the model", report.changes),
        Notes("Ops on the host", report.host_ops),
    ]
    drawn = cost_charts(report, folds) if charts else []
    return PageSection(title, facts(report), warnings(report), drawn, [table], notes)
