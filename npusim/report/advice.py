"""What would help a whole model, as a table."""

import shlex
from collections.abc import Sequence

from rich.console import Console

from npusim.explore.advice import LEAST_GAIN, Advice
from npusim.report import units
from npusim.report.tables import Cell, Table
from npusim.report.terminal import plain, print_titled


def advice_table(advice: Sequence[Advice]) -> Table:
    priced = any(each.area_mm2 for each in advice)
    rows = [
        [
            Cell(f"{each.kind.capitalize()}: {each.change[0].lower()}{each.change[1:]}"),
            Cell(f"{each.gain:.1%}", each.gain, bar=each.gain),
            Cell(units.duration(each.seconds), each.seconds),
            *[Cell(units.area(each.area_mm2 or 0), each.area_mm2)] * priced,
            Cell(shlex.join(each.options), code=True),
        ]
        for each in advice
    ]
    caption = "Each is an estimate of the whole with that change alone."
    if not advice:
        caption = f"No change that was tried saves {LEAST_GAIN:.0%} of the time."
    elif any(each.kind == "format" for each in advice):
        caption += " A format costs accuracy, which npusim compare measures."
    return Table("What would help", caption, ["change", "saves", "time", *["area"] * priced, "options"], rows)


def print_advice(advice: Sequence[Advice], console: Console) -> None:
    table = advice_table(advice)
    console.print()
    print_titled(table, console)
    if not advice:
        console.print(plain(table.caption))
