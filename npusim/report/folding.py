"""Repeated layers as one row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from npusim.report import units
from npusim.report.summary import Figure, origins
from npusim.report.tables import Cell, Table
from npusim.timing import OpReport, Report, cycles_by_bound

_NUMBER = re.compile(r"(\d+)")


def pattern(name: str) -> str:
    """What the names of one op in different layers have in common."""
    return _NUMBER.sub("*", name)


def common_name(names: Iterable[str]) -> str:
    """Names of one pattern as one, with `*` for only those numbers that differ."""
    columns = zip(*map(_NUMBER.split, names))
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


@dataclass(frozen=True)
class Fold:
    """Ops that are shown as one row."""

    name: str
    op: str
    ops: Sequence[OpReport]

    @property
    def bound(self) -> str:
        return cycles_by_bound(self.ops)[0][0]

    @property
    def cycles(self) -> int:
        return sum(op.cycles for op in self.ops)

    def total(self, field: str) -> float:
        return sum(getattr(op, field) or 0 for op in self.ops)


def fold(ops: Iterable[OpReport]) -> list[Fold]:
    """Groups, in order, the ops that do the same work under names that differ only in numbers."""
    groups = defaultdict(list)
    for op in ops:
        groups[pattern(op.name), op.op, op.macs].append(op)
    return [Fold(common_name(op.name for op in group), group[0].op, group) for group in groups.values()]


def op_table(report: Report, folds: Sequence[Fold], columns: Sequence[Figure]) -> Table:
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
        for row in folds
    ]
    headings = ["name", "op", "limit", "count", "cycles", "share", *(column[0] for column in columns)]
    return Table("Ops", "Repeated layers share a row. Open a name to see its source nodes.", headings, rows)
