"""A report as a table in a terminal."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from npusim.report import tables, units
from npusim.report.folding import Fold, fold, op_table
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
    console.print(_drawn(_narrow_op_table(report, fold(costly), console.width)))
    if free := len(report.ops) - len(costly):
        console.print(plain(f"and {units.plural(free, 'op')} at no cost, such as views", "dim"))
    console.print()
    print_facts(facts(report, tokens), console)
    print_notes("Changed", report.changes, console)
    print_notes("Padding", report.padding, console)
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
    console.print(_drawn(table))
    console.print()


def print_titled(table: tables.Table, console: Console) -> None:
    """A table under its title and its caption, if it has rows."""
    if table.rows:
        console.print(plain(table.title, "bold"))
        console.print(plain(table.caption, "dim"))
        print_table(table, console)


def largest(rows: Sequence[_Row], weight: Callable[[_Row], float]) -> tuple[list[_Row], list[_Row]]:
    """The rows that a screen has room for, in their order, and the rest."""
    ranked = sorted(range(len(rows)), key=lambda index: -weight(rows[index]))
    return [rows[i] for i in sorted(ranked[:MAX_ROWS])], [rows[i] for i in ranked[MAX_ROWS:]]


def _labelled() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", min_width=16, no_wrap=True)
    grid.add_column(overflow="fold")
    return grid


def _drawn(table: tables.Table) -> Table:
    """Where the terminal is narrow, words and headings wrap. Nothing is cut off."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, right in zip(table.headings, table.numeric):
        drawn.add_column(plain(heading), justify="right" if right else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(plain(cell.text, _COLOURS.get(cell.tone, "")) for cell in row))
    return drawn


def _narrow_op_table(report: Report, folds: Sequence[Fold], width: int) -> tables.Table:
    """With one line for each row. A long name keeps its end, which is the part that tells ops apart."""
    extra = [column for column in figures(report) if width >= WIDE or column[0] == "energy"]
    shown, rest = largest(folds, lambda row: row.cycles)
    if rest:
        shown.append(Fold("(all others)", "", [op for row in rest for op in row.ops]))
    free = max(24, width - 29 - len(f"{report.cycles:,}") - 10 * len(extra))
    for_op = min(max((len(plain(row.op)) for row in shown), default=0), free * 2 // 5)

    def shortened(row: Fold) -> Fold:
        name, kind = units.printable(row.name), plain(row.op)
        kind.truncate(for_op, overflow="ellipsis")
        name = name if len(name) <= free - for_op else "..." + name[3 - free + for_op :]
        return replace(row, name=name, op=kind.plain)

    return op_table(report, list(map(shortened, shown)), extra)
