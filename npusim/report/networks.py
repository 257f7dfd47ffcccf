"""A network's integer formats side by side, as tables."""

from rich.console import Console

from npusim.explore.accuracy import Agreement, NetworkComparison, NetworkRow
from npusim.report import units
from npusim.report.tables import Cell, Table
from npusim.report.terminal import print_notes, print_titled


def print_networks(comparison: NetworkComparison, console: Console, title: str) -> None:
    for table in (formats_table(comparison, title), layers_table(comparison, 5)):
        print_titled(table, console)
    print_notes("Refused", refusals(comparison), console)


def refusals(comparison: NetworkComparison) -> list[str]:
    return [f"{name}: {reason}" for name, reason in comparison.refused.items()]


def formats_table(comparison: NetworkComparison, title: str) -> Table:
    which = "" if comparison.held_out else ": those that gave the ranges, so expect more error on others"
    return Table(
        f"{title} on {comparison.target}",
        f"Against float, on {units.plural(comparison.samples, 'sample')}{which}.",
        ["weights", "activations", "size", "time", "output", "error", "cosine", "same top"],
        [
            [*_format_cells(row), *_cost_cells(row), Cell(name), *_agreement_cells(agreement)]
            for row in comparison.rows
            for name, agreement in row.outputs.items()
        ],
    )


def layers_table(comparison: NetworkComparison, count: int) -> Table:
    return Table(
        "The layers that lose most",
        "The error of each alone, on the float network's inputs to it.",
        ["weights", "activations", "layer", "op", "error"],
        [
            [*_format_cells(row), Cell(layer.name), Cell(layer.op), _error_cell(layer.error)]
            for row in comparison.rows
            for layer in row.layers[:count]
        ],
    )


def _format_cells(row: NetworkRow) -> list[Cell]:
    return [Cell(row.weights), Cell(row.activations)]


def _cost_cells(row: NetworkRow) -> list[Cell]:
    return [
        Cell(units.size(row.weight_bytes), row.weight_bytes),
        Cell(units.duration(row.seconds), row.seconds),
    ]


def _error_cell(error: float) -> Cell:
    return Cell(f"{error:.1%}", error, bar=min(error, 1))


def _agreement_cells(agreement: Agreement) -> list[Cell]:
    same = agreement.same_top
    top = Cell("-", 0) if same is None else Cell(f"{same:.1%}", same)
    return [_error_cell(agreement.error), Cell(f"{agreement.cosine:.4f}", agreement.cosine), top]
