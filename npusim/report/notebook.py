"""What a notebook shows for a report, a graph or a sweep. It has no scripts, so it shows in any viewer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from npusim.explore import Sweep
from npusim.ir import Graph, Value
from npusim.report import sweeps, units
from npusim.report.about import about
from npusim.report.folding import common_name, pattern
from npusim.report.pages.cost import report_section
from npusim.report.pages.layout import PageSection, notes_of, render
from npusim.report.summary import Fact, some
from npusim.report.tables import Cell, Table
from npusim.report.terminal import MAX_ROWS
from npusim.timing import Report


def html(shown: object) -> str:
    if isinstance(shown, Report):
        section = report_section(shown, shown.target, charts=False)
        section = replace(section, notes=[*notes_of(about(shown)), *section.notes])
    elif isinstance(shown, Sweep):
        table = sweeps.best_table(shown, MAX_ROWS)
        section = PageSection(
            table.title, sweeps.sweep_facts(shown), sweeps.sweep_warnings(shown), (), [table]
        )
    else:
        assert isinstance(shown, Graph)
        section = _graph_section(shown)
    return render("fragment.html", section=section)


def _graph_section(graph: Graph) -> PageSection:
    groups = defaultdict(list)
    for op in graph.ops:
        groups[pattern(op.name), op.label, _types(op.operands), _types(op.results)].append(op)
    rows = [
        [
            Cell(
                common_name(op.name for op in ops),
                details=[f"{op.name}: from {', '.join(op.sources)}" for op in ops],
            ),
            *map(Cell, signature),
            Cell(f"{len(ops):,}", len(ops)),
        ]
        for (_, *signature), ops in groups.items()
    ]
    weights = sum(constant.type.nbytes for constant in graph.constants)
    totals = [
        Fact("Inputs", f"{len(graph.inputs):,}", _ends(graph.inputs.items())),
        Fact("Outputs", f"{len(graph.outputs):,}", _ends(graph.outputs.items())),
        Fact("Ops", f"{len(graph.ops):,}"),
        Fact("Weights", units.size(weights), units.plural(len(graph.constants), "constant")),
    ]
    return PageSection(facts=totals, tables=[Table("", "", ["name", "op", "from", "to", "count"], rows)])


def _types(values: Iterable[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def _ends(values: Iterable[tuple[str, Value]]) -> str:
    return some([f"{name}: {value.type}" for name, value in values])
