"""What a notebook shows for a report, a graph or a sweep. It has no scripts, so it shows in any viewer."""

from collections import defaultdict
from collections.abc import Iterable

from npusim.explore import Sweep
from npusim.ir import Graph, Value
from npusim.report import sweeps, units
from npusim.report.folding import common_name, fold, pattern
from npusim.report.pages.cost import notes, op_table
from npusim.report.pages.layout import Section, render
from npusim.report.summary import Fact, facts, some, warnings
from npusim.report.tables import Cell, Table
from npusim.report.terminal import MAX_ROWS
from npusim.timing import Report


def _fragment(section: Section) -> str:
    return render("fragment.html", section=section)


def report_html(report: Report) -> str:
    table = op_table(report, fold(report.ops))
    return _fragment(Section(report.target, facts(report), warnings(report), (), [table], notes(report)))


def sweep_html(sweep: Sweep) -> str:
    table = sweeps.best_table(sweep, MAX_ROWS)
    return _fragment(
        Section(table.title, sweeps.sweep_facts(sweep), sweeps.sweep_warnings(sweep), (), [table])
    )


def graph_html(graph: Graph) -> str:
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
    return _fragment(
        Section(facts=totals, tables=[Table("", "", ["name", "op", "from", "to", "count"], rows)])
    )


def _types(values: Iterable[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def _ends(values: Iterable[tuple[str, Value]]) -> str:
    return some([f"{name}: {value.type}" for name, value in values])
