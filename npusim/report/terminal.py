"""A report as a table in a terminal."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from npusim.report import tables, units
from npusim.report.folding import Fold, fold
from npusim.report.summary import Fact, facts, figures, warnings
from npusim.timing import Report

MAX_ROWS = 30
WIDE = 110  # columns from which a table has room for MACs and traffic

_COLOURS = {"matrix": "blue", "vector": "green", "dma": "yellow", "overhead": "magenta", "host": "red"}
_COLOURS |= {"good": "green", "bad": "red"}
_Row = TypeVar("_Row")


def print_report(report: Report, console: Console, title: str = "", tokens: int = 0) -> None:
    """Prints the ops, with repeated layers folded, and the totals.

    `title` names the model or the phase. With `tokens`, energy is also given per token.
    """
    console.print(plain(f"{title} on {report.target}" if title else report.target, "bold"))
    costly = [op for op in report.ops if op.cycles or op.dram_bytes or op.macs or op.bound == "host"]
    console.print(_op_table(report, fold(costly), console.width))
    if free := len(report.ops) - len(costly):
        console.print(plain(f"and {units.plural(free, 'op')} at no cost, such as views", "dim"))
    console.print()
    print_facts(facts(report, tokens), console)
    print_notes("Changed", report.changes, console)
    print_notes("Accuracy", [report.calibration] if report.calibration else [], console)
    for warning in warnings(report):
        console.print(plain(warning, "bold yellow"))


def plain(text: str, style: str = "") -> Text:
    """Text that is neither markup to Rich nor a command to the terminal."""
    return Text(units.printable(text), style)


def print_facts(found: Iterable[Fact], console: Console) -> None:
    grid = _labelled()
    for label, value, detail in found:
        grid.add_row(plain(label), plain(value, "bold") + plain(f"  {detail}" if detail else "", "not bold"))
    console.print(grid)


def print_notes(label: str, notes: Sequence[str], console: Console) -> None:
    grid = _labelled()
    for index, note in enumerate(notes):
        grid.add_row("" if index else label, plain(note))
    console.print(grid)


def print_table(table: tables.Table, console: Console) -> None:
    drawn = _new_table(table.headings, table.numeric)
    for row in table.rows:
        drawn.add_row(*(plain(cell.text, _COLOURS.get(cell.tone, "")) for cell in row))
    console.print(drawn)
    console.print()


def largest(rows: Sequence[_Row], weight: Callable[[_Row], float]) -> tuple[list[_Row], list[_Row]]:
    """The rows that a screen has room for, in their order, and the rest."""
    ranked = sorted(range(len(rows)), key=lambda index: -weight(rows[index]))
    return [rows[i] for i in sorted(ranked[:MAX_ROWS])], [rows[i] for i in ranked[MAX_ROWS:]]


def _shortened(name: str, width: int) -> Text:
    """The end of a name, which is the part that tells ops apart."""
    name = units.printable(name)
    return Text(name if len(name) <= width else "..." + name[3 - width :])


def _new_table(headings: Sequence[str], numeric: Sequence[bool]) -> Table:
    """Where room is short, words and headings wrap. Nothing is cut off."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, right in zip(headings, numeric):
        table.add_column(plain(heading), justify="right" if right else "left", overflow="fold")
    return table


def _labelled() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", min_width=16, no_wrap=True)
    grid.add_column(overflow="fold")
    return grid


def _op_table(report: Report, folds: Sequence[Fold], width: int) -> Table:
    extra = [column for column in figures(report) if width >= WIDE or column[0] == "energy"]
    shown, rest = largest(folds, lambda row: row.cycles)
    if rest:
        shown.append(Fold("(all others)", "", [op for row in rest for op in row.ops]))

    headings = ["name", "op", "limit", "count", "cycles", "share", *(column[0] for column in extra)]
    table = _new_table(headings, [index > 2 for index in range(len(headings))])
    room = max(24, width - 29 - len(f"{report.cycles:,}") - 10 * len(extra))
    op_width = min(max((len(plain(row.op)) for row in shown), default=0), room * 2 // 5)
    for row in shown:
        kind = plain(row.op)
        kind.truncate(op_width, overflow="ellipsis")
        table.add_row(
            _shortened(row.name, room - op_width),
            kind,
            Text(row.bound, _COLOURS[row.bound]),
            f"{len(row.ops):,}",
            f"{row.cycles:,}",
            units.share(row.cycles, report.cycles),
            *(show(total) if (total := row.total(field)) else "" for _, field, show in extra),
        )
    return table
