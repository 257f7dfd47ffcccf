"""The error that an approximation is allowed, by a rule's own declaration or by the user."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil, floor, isfinite, log10

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Op

_AMOUNT = re.compile(r"(\d*\.?\d+(?:e[-+]?\d+)?) *(%|codes?|)", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """The three parts add up."""

    absolute: float = 0.0
    relative: float = 0.0
    codes: float = 0.0

    @staticmethod
    def parse(amount: str | float) -> "Budget":
        """`1e-4`, `0.5%` or `2codes`, or several of them with commas between."""
        total = Budget()
        for part in str(amount).split(","):
            if not (found := _AMOUNT.fullmatch(part.strip())):
                raise NpusimError(f"'{amount}' is not an allowed error; write 1e-4, 0.5% or 2codes")
            size, unit = float(found[1]), found[2]
            total += Budget(size * (not unit), size / 100 * (unit == "%"), size * (len(unit) > 1))
        return total

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(
            self.absolute + other.absolute, self.relative + other.relative, self.codes + other.codes
        )

    def allowed(self, want: Array, step: Array | float = 0.0) -> Array:
        """The error of each element. `step` is what one code is worth, if the tensor has codes."""
        return np.asarray(self.absolute + self.relative * np.nan_to_num(np.abs(want)) + self.codes * step)


class Budgets:
    """Budgets by the kind of an op, or by a pattern for the names of nodes."""

    def __init__(self, given: Mapping[str, str | float] | None = None) -> None:
        self._by_pattern = {pattern: Budget.parse(amount) for pattern, amount in (given or {}).items()}
        self._by_op: dict[str, Budget] = {}

    def with_ops(self, declared: Mapping[str, Budget]) -> "Budgets":
        """With those that rules declare, by the name of the op that each rewrote."""
        other = Budgets()
        other._by_pattern, other._by_op = self._by_pattern, dict(declared)
        return other

    def of(self, ops: Iterable[Op]) -> Budget:
        """That of a region. A pattern counts once, however many of its ops it fits."""
        ops = list(ops)
        found = [
            budget for pattern, budget in self._by_pattern.items() if any(_fits(pattern, x) for x in ops)
        ]
        return sum([*found, *(self._by_op.get(name, Budget()) for name in {op.name for op in ops})], Budget())

    def unused(self, ops: Iterable[Op]) -> list[str]:
        ops = list(ops)
        return [pattern for pattern in self._by_pattern if not any(_fits(pattern, op) for op in ops)]


def _fits(pattern: str, op: Op) -> bool:
    names = (op.name, *op.sources)
    return (
        _plain(pattern) == _plain(op.kind) or pattern in names or any(fnmatchcase(x, pattern) for x in names)
    )


def _plain(kind: str) -> str:
    """So that ONNX's HardSwish names hard_swish."""
    return kind.lower().replace("_", "")


def enough(error: float, in_codes: bool) -> str | None:
    """The least round amount that covers an error, as a user would write it."""
    if not (isfinite(error) and error > 0):
        return None
    if in_codes:
        return f"{ceil(error)}code{'s' * (error > 1)}"
    unit = 10.0 ** (floor(log10(error)) - 1)
    return f"{(floor(error / unit) + 1) * unit:.2g}"
