"""What a design must reach, as in `seconds<=2ms` or `resnet50:watts<=1.5W`."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import inf, log

from npusim.errors import NpusimError, suggest
from npusim.explore.rows import Row
from npusim.explore.space import MODEL, is_number
from npusim.target import parse_value

_GOAL = re.compile(r"((?P<model>.+):)?\s*(?P<column>[\w.]+)\s*(?P<relation>[<>]=?)(?P<limit>.+)")
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_PREFIXES = {"": 0, "m": -3, "u": -6, "µ": -6, "μ": -6, "n": -9, "p": -12, "k": 3}
# By the end of a column's name. Sizes, rates and clocks are written as in a target file.
_UNITS = {
    "seconds": "s",
    "joules": "J",
    "joules_per_token": "J",
    "watts": "W",
    "mm2": "mm2|mm²",
    "tokens_per_second": "(tok(ens)?)?/s",
}


@dataclass(frozen=True)
class Goal:
    column: str
    relation: str
    limit: float
    models: tuple[str, ...] = ()
    """Those that it is for, if not for all of a sweep's."""

    def __str__(self) -> str:
        return f"{self.scope}{self.column} {self.relation} {self.limit:g}"

    @property
    def scope(self) -> str:
        return f"{' and '.join(self.models)}: " if self.models else ""

    @property
    def sign(self) -> int:
        """1 where less is better, and -1 where more is."""
        return 1 if "<" in self.relation else -1

    def holds_for(self, row: Row) -> bool:
        return not self.models or row[MODEL] in self.models

    def met_by(self, row: Row) -> bool:
        if not self.holds_for(row):
            return True
        return row[self.column] is not None and _RELATIONS[self.relation](row[self.column], self.limit)

    def miss(self, row: Row) -> float:
        """0 if it is met, and otherwise the logarithm of the factor by which it is not."""
        if self.met_by(row):
            return 0
        value = row[self.column]
        return (
            max(abs(log(value / self.limit)), 1e-9)
            if value and value * self.limit > 0
            else 1
            if value is not None
            else inf
        )


def parse_goal(text: str, columns: Mapping[str, Sequence[str]]) -> Goal:
    """`columns` has those of numbers for each model, by its name."""
    parts = _GOAL.fullmatch(text.strip())
    if not parts:
        raise NpusimError(f"--goal {text}: expected a column and a limit, in quotes, as in 'seconds<=10ms'")
    named = parts["model"] and parts["model"].strip()
    if named and named not in columns:
        raise NpusimError(f"--goal {text}: there is no model '{named}'; {suggest(named, columns)}")
    among = [named] if named else list(columns)
    column = checked_column(parts["column"], [name for model in among for name in columns[model]], "--goal")
    models = tuple(model for model in among if column in columns[model])
    limit = _limit(parts["limit"].replace(" ", ""), column, text)
    return Goal(column, parts["relation"], limit, models if len(models) < len(columns) else ())


def _limit(text: str, column: str, goal: str) -> float:
    unit = next((unit for ending, unit in _UNITS.items() if column.endswith(ending)), None)
    scaled = unit and re.fullmatch(
        rf"([\d.]+(?:[eE][-+]?\d{{1,3}})?)([{''.join(_PREFIXES)}]??)(?:{unit})", text
    )
    value = parse_value(scaled[1] if scaled else text)
    if not is_number(value) or (unit and not scaled and text.endswith(("B", "Hz"))):
        example = f"2, or 2{unit.partition('|')[0]}" if unit and "(" not in unit else "2, 4MiB or 1GHz"
        raise NpusimError(f"--goal {goal}: expected a number as the limit of {column}, such as {example}")
    # As a fraction, so that 3ms is the very number 0.003.
    return float(Fraction(str(value)) * Fraction(10) ** _PREFIXES[scaled[2]]) if scaled else float(value)


def checked_column(name: str, columns: Sequence[str], option: str) -> str:
    if name not in columns:
        raise NpusimError(
            f"{option}: '{name}' is no column of numbers in this sweep; {suggest(name, set(columns))}"
        )
    return name
