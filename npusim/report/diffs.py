"""What changed between two reports, in words and as a table."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.console import Console

from npusim.explore import Diff, OpMatch
from npusim.report import units
from npusim.report.folding import common_name, pattern
from npusim.report.summary import Fact, Figure, origins, warnings
from npusim.report.tables import Cell, Table
from npusim.report.terminal import largest, plain, print_facts, print_notes, print_table
from npusim.timing import OpReport, cycles_by_bound

MAX_KINDS = 3

_TOTALS: list[Figure] = [
    ("Time", "seconds", units.duration),
    ("Cycles", "cycles", "{:,}".format),
    ("MACs", "macs", units.count),
    ("DRAM traffic", "dram_bytes", units.size),
    ("Weights", "weight_bytes", units.size),
    ("Energy", "joules", units.energy),
]


@dataclass(frozen=True)
class DiffRow:
    """The matches of one op in all layers where it changes in one direction."""

    name: str
    op: str
    matches: Sequence[OpMatch]

    @property
    def whole(self) -> OpMatch:
        before = [op for match in self.matches for op in match.before]
        return OpMatch(before, [op for match in self.matches for op in match.after], self.matches[0].periods)


def print_diff(diff: Diff, console: Console, title: str) -> None:
    """Prints the ops that differ, with repeated layers folded, and the totals."""
    console.print(plain(title, "bold"))
    shown, rest = largest(changed_rows(diff), lambda row: abs(row.whole.delay))
    for direction in dict.fromkeys(_direction(row.whole) for row in rest):
        matches = [match for row in rest for match in row.matches if _direction(match) == direction]
        shown.append(DiffRow(f"(others, {direction})", "", matches))
    if shown:
        print_table(diff_table(shown), console)
    print_facts(diff_facts(diff), console)
    for label, notes in diff_notes(diff).items():
        print_notes(label, notes, console)
    for warning in diff_warnings(diff):
        console.print(plain(warning, "bold yellow"))


def changed_rows(diff: Diff) -> list[DiffRow]:
    groups = defaultdict(list)
    for match in diff.matches:
        if match.status != "same":
            kinds = _arrow(_kinds(match.before), _kinds(match.after))
            groups[kinds, pattern(match.name), _direction(match)].append(match)
    return [DiffRow(common_name(m.name for m in group), key[0], group) for key, group in groups.items()]


def _direction(match: OpMatch) -> str:
    return "slower" if match.delay > 0 else "faster" if match.delay else "as fast"


def measured(match: OpMatch) -> tuple[str, float, float]:
    """A unit, and the cost in it before and after: cycles, unless the clocks differ."""
    return ("cycles", *match.totals()) if len(set(match.periods)) == 1 else ("seconds", *match.seconds)


def diff_table(rows: Sequence[DiffRow]) -> Table:
    cells, unit = [], "cycles"
    for row in rows:
        whole = row.whole
        unit, before, after = measured(whole)
        show, change = "{:,}".format if unit == "cycles" else units.duration, after - before
        limits = (cycles_by_bound(ops)[0][0] if ops else "none" for ops in (whole.before, whole.after))
        cells.append(
            [
                Cell(row.name, details=origins(whole.before, "before: ") + origins(whole.after, "after: ")),
                Cell(row.op),
                Cell(_arrow(*limits)),
                Cell(f"{len(row.matches):,}", len(row.matches)),
                Cell(show(before), before),
                Cell(show(after), after),
                Cell(
                    "+" * (change >= 0) + show(change),
                    change,
                    tone="bad" if change > 0 else "good" if change else "",
                ),
            ]
        )
    caption = f"In {unit}. Repeated layers share a row. Open a name to see its ops and source nodes."
    headings = ["name", "op", "limit", "count", "before", "after", "change"]
    return Table("Ops that differ", caption, headings, cells, {"Slower only": "bad"})


def diff_facts(diff: Diff) -> list[Fact]:
    found = []
    for label, figure, show in _TOTALS:
        before, after = getattr(diff.before, figure), getattr(diff.after, figure)
        if before is not None and after is not None:
            relative = f", {after / before - 1:+.1%}" if before else ""
            found.append(
                Fact(label, show(after), "same" if before == after else f"was {show(before)}{relative}")
            )
    counts = Counter(match.status for match in diff.matches)
    detail = ", ".join(f"{number:,} {status}" for status, number in sorted(counts.items()))
    return [*found, Fact("Ops that differ", f"{len(diff.matches) - counts['same']:,}", detail)]


def diff_notes(diff: Diff) -> dict[str, list[str]]:
    """The changes to the model that only one side made."""
    before, after = diff.before.changes, diff.after.changes
    return {
        "Only before": [change for change in before if change not in after],
        "Only after": [change for change in after if change not in before],
    }


def diff_warnings(diff: Diff) -> list[str]:
    sides = {"Before": diff.before, "After": diff.after}
    return [f"{side}. {warning}" for side, report in sides.items() for warning in warnings(report)]


def _kinds(ops: Sequence[OpReport]) -> str:
    kinds = [kind for kind, _ in groupby(op.op for op in ops)]
    return units.plural(len(ops), "op") if len(kinds) > MAX_KINDS else ", ".join(kinds) or "none"


def _arrow(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"
