"""Running an op of the lowered graph as several steps."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from npusim.ir import Builder, Graph, Op, Value, decomposition, definition, inline


class Chain(NamedTuple):
    """Consecutive ops that run in stripes, each of which makes so many rows of the last one's result."""

    first: str
    last: str
    rows: int


class Split(NamedTuple):
    """A graph in which some ops are replaced by their parts."""

    graph: Graph
    names: tuple[str, ...]
    """The composites that were replaced. A part is named `composite/part`."""
    owners: dict[Op, Op]
    """For each op, the one in the original graph that it belongs to."""
    chains: tuple[Chain, ...] = ()
    useful: Mapping[Op, Fraction] = {}
    """For each op of a stripe, the share of its work that no earlier stripe has done."""
    joins: frozenset[Op] = frozenset()
    """The concats of stripes, which are always in place."""


def split_ops(graph: Graph, wanted: Callable[[Op], bool]) -> Split:
    """Replace each composite that is `wanted`, and then those of its parts that are."""
    b, names, owners = Builder(), [], {}

    def splits(op: Op) -> bool:
        op_def = definition(op.kind)
        return not op.host and (op_def.scheduled_as is not None or (op_def.inlinable and wanted(op)))

    def expand(op: Op, operands: Sequence[Value], owner: Op) -> Sequence[Value]:
        def add(part: Op, operands: Sequence[Value]) -> Sequence[Value]:
            name = f"{op.name}/{part.name}"
            named = Op(part.kind, tuple(operands), part.results, part.attrs, name, op.sources)
            if splits(named):
                return expand(named, operands, owner)
            new = b.emit(part.kind, operands, part.attrs, name=name, sources=op.sources)
            owners[new] = owner
            return new.results

        names.append(op.name)
        return inline((definition(op.kind).scheduled_as or decomposition)(op), operands, add)

    def rewrite(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if splits(op):
            return expand(op, operands, op)
        owners[copy := b.copy(op, operands)] = op
        return copy.results

    if not any(map(splits, graph.ops)):
        return Split(graph, (), {op: op for op in graph.ops})
    outputs = dict(zip(graph.outputs, inline(graph, graph.inputs.values(), rewrite)))
    return Split(Graph(graph.inputs, tuple(b.ops), outputs, graph.states), tuple(names), owners)
