"""Applies rules to a graph.

A sweep copies the ops in order and tries the rules at each copy. Patterns look backwards, at ops that are
already final, and a replacement is visited next. So one sweep is usually enough, and its time is linear.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

from npusim.errors import NpusimError
from npusim.ir.builder import Builder
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.names import Names
from npusim.ir.rewrite.patterns import Match, number
from npusim.ir.rewrite.rules import Rule, Stats
from npusim.ir.rewrite.sources import Sources
from npusim.ir.traits import only_presents

SHARING = "common_subexpression"  # the name under which `share` is counted and switched off

_MAX_DEPTH = 100  # rewrites of what an earlier rewrite made
_MAX_SWEEPS = 8
_UNNAMED = "?"


def rewrite(
    graph: Graph, rules: Sequence[Rule], context: Any = None, stats: Stats | None = None, share: bool = False
) -> Graph:
    """The graph once no rule fires any more, or the very same graph if none did.

    At each op the first rule that fits wins. With `share`, ops that compute the same value become one.
    """
    stats = Stats() if stats is None else stats

    @cache
    def rules_for(kind: str) -> list[Rule]:
        return [rule for rule in rules if rule.pattern.kinds is None or kind in rule.pattern.kinds]

    if not (share or any(rules_for(op.kind) for op in graph.ops)):
        return graph
    for _ in range(_MAX_SWEEPS):
        sweep = _Sweep(graph, rules_for, context, stats, share)
        graph = sweep.run()
        if not sweep.unblocked():
            break
    return graph


class _Sweep:
    def __init__(
        self, graph: Graph, rules_for: Callable[[str], list[Rule]], context: Any, stats: Stats, share: bool
    ) -> None:
        self.graph, self.rules_for = graph, rules_for
        self.context, self.stats, self.share = context, stats, share
        self.placed: dict[Op, int] = {}  # the live ops of the new graph, with their positions
        self.positions = count()
        self.pending: list[tuple[Op, int]] = []  # replacements to visit, last first, with their depths
        self.moved: dict[Value, Value] = {}
        self.reads: dict[Value, int] = defaultdict(int)  # by outputs, and by ops whether visited or not
        self.blocked: dict[Value, int] = {}  # what other readers kept from a rule, with its reads then
        self.twins: dict[Hashable, Op] = {}
        self.sources, self.names, self.changed = Sources(), Names(), False
        for op in graph.ops:
            self.names.claim(op.name)
            for operand in op.operands:
                self.reads[operand] += 1
        for output in graph.outputs.values():
            self.reads[output] += 1

    def run(self) -> Graph:
        for op in self.graph.ops:
            self._visit(self._copy(op), 0)
            while self.pending:
                self._visit(*self.pending.pop())
        if not self.changed:
            return self.graph
        for op in self.placed:
            op.sources = self.sources.flat(op)
        outputs = {name: self._current(value) for name, value in self.graph.outputs.items()}
        return Graph(self.graph.inputs, tuple(self.placed), outputs, self.graph.states)

    def unblocked(self) -> bool:
        """Whether a value has lost readers since they kept a rule from firing."""
        return any(0 < self.reads[value] < reads for value, reads in self.blocked.items())

    def _copy(self, op: Op) -> Op:
        """An op that the sweep owns, and so may still change."""
        copy = Op(op.kind, op.operands, (), op.attrs, op.name, op.sources, op.host)
        copy.results = tuple([Value(result.type, result.name, copy) for result in op.results])
        for old, new in zip(op.results, copy.results):
            self._move(old, new)
        return copy

    def _move(self, old: Value, new: Value) -> None:
        self.moved[old] = new
        self.reads[new] += self.reads.pop(old, 0)

    def _current(self, value: Value) -> Value:
        while value in self.moved:
            value = self.moved[value]
        return value

    def _visit(self, op: Op, depth: int) -> None:
        op.operands = tuple(map(self._current, op.operands))
        if not self._is_read(op):
            self._remove(op)
            return
        self.sources.collect(op)
        for rule in self.rules_for(op.kind):
            if match := self._accepted(rule, op):
                self._fire(rule, match, depth)
                return
        if self.share:
            key = (op.kind, op.host, *op.attrs.values(), *map(_identity, op.operands))
            if (twin := self.twins.get(key)) in self.placed:
                self._replace(SHARING, op, dict(zip(op.results, twin.results)), [])
                return
            self.twins[key] = op
        self.placed[op] = next(self.positions)

    def _accepted(self, rule: Rule, op: Op) -> Match | None:
        """The first match that nothing speaks against. If there is none, the first reason is recorded."""
        reasons = []
        for match in rule.pattern.matches(op.results[0], Match(op, self.context, {}, ())):
            reason = (rule.check and rule.check(match)) or (match.ops and self._escape(match))
            if not reason:
                self.stats.missed.pop((rule.name, op.name), None)
                return match
            reasons.append(reason)
        if reasons:
            self.stats.missed[rule.name, op.name] = reasons[0]
        return None

    def _escape(self, match: Match) -> str | None:
        """Why the matched ops cannot go: a result from within them is needed outside."""
        inner = dict.fromkeys(match.ops)
        operands = [operand for op in (match.root, *inner) for operand in op.operands]
        for op in inner:
            for result in op.results:
                if self.reads[result] > operands.count(result) and result not in match.kept:
                    self.blocked[result] = self.reads[result]
                    return f"the result of {op!r} is also used elsewhere"
        return None

    def _fire(self, rule: Rule, match: Match, depth: int) -> None:
        root, b = match.root, Builder()
        with b.at(_UNNAMED, root.sources):
            made = rule.replace(b, match)
        results = tuple(made) if isinstance(made, list | tuple) else (made,)
        wanted = [value.type for value in (*root.results, *match.kept)]
        if [value.type if isinstance(value, Value) else None for value in results] != wanted:
            raise NpusimError(
                f"the rule '{rule.name}' gives {made!r} for {root!r}; it must give {', '.join(map(str, wanted))}"
            )
        if depth >= _MAX_DEPTH or any(value.producer is root for value in results):
            recent = ", ".join(dict.fromkeys([*self.stats.fired.get(root.name, ())[-6:], rule.name]))
            raise NpusimError(
                f"rewriting does not converge at {root!r}: what {recent} makes keeps matching. "
                "Give the rule a check that refuses its own result, or disable it"
            )
        ops = [op for op in b.ops if op not in self.placed]
        for op in ops:
            op.host |= root.host
            for operand in op.operands:
                self.reads[operand] += 1
        self._replace(rule.name, root, dict(zip((*root.results, *match.kept), results)), ops)
        self.pending += [(op, depth + 1) for op in reversed(ops)]

    def _replace(self, rule: str, root: Op, results: Mapping[Value, Any], ops: list[Op]) -> None:
        self.changed = True
        self.stats.fired[root.name].append(rule)
        for old, new in results.items():
            self._move(old, new)
        gone = self._remove(root)
        if not ops:
            self.sources.merge(gone, results[root.results[0]])
            return
        alike = [op for op in ops if op.kind == root.kind] or [op for op in ops if not only_presents(op)]
        main = (alike or ops)[-1]
        self.sources.hand_over(gone, main, [op for op in ops if op is not main], root)
        self._name(ops, main, gone)
        for old, new in results.items():
            # What a final cast converts takes the name as well, because that cast may cancel later.
            while new.producer in ops:
                new.name = old.name
                if new.producer.kind != "cast":
                    break
                new = new.producer.operands[0]

    def _name(self, ops: list[Op], main: Op, gone: list[Op]) -> None:
        """Unless a rule names its ops, the main one takes the root's name and the others add their kind."""
        root, free = gone[-1], {op.name for op in gone}
        for op in sorted(ops, key=lambda op: (op.name.startswith(_UNNAMED), op is not main)):
            if op.name.startswith(_UNNAMED):
                op.name = root.name if op is main and root.name in free else f"{root.name}.{op.kind}"
            if op.name in free:
                free.remove(op.name)
            else:
                op.name = self.names.claim(op.name)
            for result in op.results:
                result.name = f"{op.name}.{op.kind}" if op is main else op.name

    def _is_read(self, op: Op) -> bool:
        return any(map(self.reads.get, op.results))

    def _remove(self, root: Op) -> list[Op]:
        """Drops an op that was never placed, and all that only it needed. Gives them in order."""
        gone, stack = [], [root]
        while stack:
            for operand in stack.pop().operands:
                self.reads[self._current(operand)] -= 1
                producer = operand.producer
                if producer in self.placed and not self._is_read(producer):
                    gone.append((self.placed.pop(producer), producer))
                    stack.append(producer)
        return [*(op for _, op in sorted(gone)), root]


def _identity(value: Value) -> Hashable:
    """The same for operands that are sure to hold the same values."""
    if value.recipe is None:
        return value
    held = number(value)
    return value.recipe if held is None else (value.type, repr(held))
