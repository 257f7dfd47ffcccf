"""What would help a whole model, as a table."""

import shlex
from collections.abc import Sequence

from npusim.explore import Advice
from npusim.report import units
from npusim.report.tables import Cell, Table

NONE = "No change that was tried saves 1% of the time."


def advice_table(advice: Sequence[Advice]) -> Table:
    rows = [
        [
            Cell(each.kind),
            Cell(each.change),
            Cell(f"{each.gain:.0%}", each.gain, bar=each.gain),
            Cell(units.duration(each.seconds), each.seconds),
            Cell(units.area(each.area_mm2) if each.area_mm2 else "", each.area_mm2 or 0),
            Cell(shlex.join(each.options)),
        ]
        for each in advice
    ]
    caption = "Each is a real estimate with that change alone." if rows else NONE
    return Table("What would help", caption, ["of the", "change", "saves", "time", "area", "options"], rows)
