"""What a pass is, and what it is given."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from npusim.ir import Graph, Op
from npusim.ir.rewrite import SHARING, Rule, Stats, rewrite
from npusim.passes.options import Options
from npusim.target import Target


@dataclass
class Context:
    """The target and the options for one run of a pass, and the record of what it does."""

    target: Target
    options: Options
    stats: Stats = field(default_factory=Stats)
    changes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def rewrite(self, graph: Graph, rules: Sequence[Rule], plan: Any = None, share: bool = False) -> Graph:
        """Applies the rules that are not disabled. Their `match.context` is `plan`, or else this context."""
        enabled = [rule for rule in rules if self.enabled(rule.name)]
        return rewrite(
            graph, enabled, self if plan is None else plan, self.stats, share and self.enabled(SHARING)
        )

    def enabled(self, name: str) -> bool:
        return name not in self.options.disable

    def note(self, change: str, op: Op | None = None) -> None:
        """Records a change for the report. Ops that undergo the same one are counted on one line."""
        self.changes[change] += [op.name] if op else []


def some_of(names: Sequence[str]) -> str:
    """The first of some names, and how many others there are."""
    others = len(set(names)) - 1
    return f"'{names[0]}'" + (f" and {others} more" if others else "")


Run = Callable[[Graph, Context], Graph]


@dataclass(frozen=True, eq=False)
class Pass:
    """A function from graph to graph that keeps the inputs and outputs as they are."""

    name: str
    run: Run
    rules: Sequence[Rule] = ()
    """Those that `run` applies, which `disable` may therefore name."""
    lossy: bool = False
    """Whether it may add narrowing casts and quantisers. Any other pass must be exact."""
    after: str = "recognise"
    """The pass that a plugin's pass follows."""


def rule_pass(
    name: str, rules: Sequence[Rule], *, lossy: bool = False, after: str = "recognise", share: bool = False
) -> Pass:
    """A pass that applies rules until none fires."""
    return Pass(name, lambda graph, context: context.rewrite(graph, rules, share=share), rules, lossy, after)


def graph_pass(run: Run | None = None, /, *, lossy: bool = False, after: str = "recognise") -> Any:
    """Makes a pass of a function `run(graph, context)`, under its name. Use it bare or with arguments."""

    def declare(run: Run) -> Pass:
        return Pass(run.__name__, run, (), lossy, after)

    return declare(run) if run else declare
