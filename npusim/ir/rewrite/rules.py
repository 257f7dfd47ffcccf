"""Rules, and the record of what they did."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from npusim.ir.builder import Builder
from npusim.ir.graph import Value
from npusim.ir.rewrite.patterns import Match, Pattern

Check = Callable[[Match], str | None]
Replace = Callable[[Builder, Match], Value | Sequence[Value]]


@dataclass(frozen=True, eq=False)
class Rule:
    """Where `pattern` fits and `check` gives no reason against it, `replace` builds the new results."""

    name: str
    pattern: Pattern
    replace: Replace
    check: Check | None = None
    error: float | str | None = None
    """What `verify` allows an approximation: an absolute error, or text such as `0.5%` or `2codes`."""


def rule(
    pattern: Pattern, check: Check | None = None, error: float | str | None = None
) -> Callable[[Replace], Rule]:
    """Makes a rule of a replacement function, under the function's name."""
    return lambda replace: Rule(replace.__name__, pattern, replace, check, error)


@dataclass
class Stats:
    """The rules that fired at each op, and why those whose pattern fitted did not. Ops go by name."""

    fired: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    missed: dict[tuple[str, str], str] = field(default_factory=dict)  # by rule and op

    @property
    def counts(self) -> Counter[str]:
        """How often each rule fired."""
        return Counter(rule for rules in self.fired.values() for rule in rules)
