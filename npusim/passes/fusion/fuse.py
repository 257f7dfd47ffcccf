"""Joins ops into `fused` ones, whose inner values stay on chip. It changes no bit."""

from collections.abc import Collection, Iterator

from npusim.errors import NpusimError, suggest
from npusim.ir import Builder, Graph, Op, Value
from npusim.ir.rewrite import Match, Pattern, Rule, either, op, rule
from npusim.ir.traits import is_matrix
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.groups import ADD_NORM, ELEMENTWISE, EPILOGUES, find_groups, objection
from npusim.passes.fusion.regions import outline
from npusim.passes.recognise.rope import ROTATE_HALF


def _in_order(last: Op, names: Collection[str], ordered: dict[Op, None]) -> list[Op]:
    """The ops of these names that lead to `last`, each after those that it reads."""
    for operand in last.operands:
        if (made := operand.producer) and made.name in names and made not in ordered:
            _in_order(made, names, ordered)
    ordered[last] = None
    return list(ordered)


def _fusable_rope(m: Match) -> str | None:
    if any(op.host for op in (m.root, *m.ops)):
        return "a part of it runs on the host"
    return objection("rope_tables", m.root, m.context)


_PAIRS = op("concat", op("reshape", op("neg", op("slice"))), op("reshape", op("slice")))
_ROTATE_PAIRS = op("add", op("mul", op("reshape", _PAIRS), "sin"), op("mul", "x", "cos"))


@rule(either(ROTATE_HALF, _ROTATE_PAIRS), _fusable_rope)
def rope_tables(b: Builder, m: Match) -> tuple[Value, ...]:
    """A rotation with full-width tables, which `rope` cannot take unless their halves are known to be equal."""
    return outline(b, _in_order(m.root, {op.name for op in m.ops}, {}), m.root.name)


class _Grouped(Pattern):
    """Fits the last op of a group that was chosen for a fusion, and takes the rest of that group."""

    def __init__(self, fusion: str) -> None:
        self.fusion = fusion

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        group = found.context.get(found.root.name)
        if group and group.fusion == self.fusion and found.root.kind != "fused":
            names = {op.name for op in group.ops}
            ordered: dict[Op, None] = {}
            # The product leads, before the ops that only prepare another operand of its epilogue.
            for last in (*filter(is_matrix, _in_order(found.root, names, {})), found.root):
                _in_order(last, names, ordered)
            ops = list(ordered)[:-1]
            yield found.taking(*ops, kept=tuple(op.result for op in ops if op.name == group.shared))


def _outlined(b: Builder, m: Match) -> tuple[Value, ...]:
    return outline(b, (*m.ops, m.root), (m.context[m.root.name].anchor or m.root).name, m.kept)


_GROUP_RULES = [
    Rule(name, _Grouped(name), _outlined) for name in (*EPILOGUES.values(), ADD_NORM, ELEMENTWISE)
]


def _fuse(graph: Graph, context: Context) -> Graph:
    limits, known = context.target.ops, [rule.name for rule in FUSE.rules]
    for name in (*limits.fusions, *limits.max_row):
        if name not in (*known, "*"):
            raise NpusimError(
                f"{context.target.name}: ops has the unknown fusion '{name}'; {suggest(name, known)}"
            )
    if any(op.kind == "neg" for op in graph.ops):
        graph = context.rewrite(graph, [rope_tables])
    groups = {group.ops[0].name: group for group in find_groups(graph, context)}
    used = {group.fusion for group in groups.values()}
    return context.rewrite(graph, [rule for rule in _GROUP_RULES if rule.name in used], groups)


FUSE = Pass("fuse", _fuse, (rope_tables, *_GROUP_RULES))
