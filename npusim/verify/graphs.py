"""Cutting pieces out of graphs, and running them without holding every tensor."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from npusim.ir import (
    Builder,
    Data,
    Graph,
    Op,
    Value,
    bind_extents,
    decomposition,
    inline,
    interpret,
    walk,
)
from npusim.ir.traits import only_presents
from npusim.ir.walk import cone
from npusim.ops.reference import constant_data, evaluate_op

_WINDOW_BYTES = 64 << 20  # of values that no op still to come reads, kept in case they are asked for

Held = Mapping[Value, Data]
Evaluator = Callable[[Op, Sequence[Data]], Sequence[Data]]


@dataclass(frozen=True, eq=False)
class Flat:
    """A graph at given extents, and the same with its fused ops and loops opened, so that they hide nothing."""

    whole: Graph
    graph: Graph
    values: Mapping[Value, Value]  # of `graph`, by those of `whole`
    owners: Mapping[Op, Op]  # of `whole`, by those of `graph`

    @staticmethod
    def of(graph: Graph, extents: Mapping[str, int], opening: Collection[str] = ()) -> "Flat":
        """`opening` has further kinds of composites to open."""
        whole = bind_extents(graph, extents)
        b, owners = Builder(), {}
        b.inputs = dict(whole.inputs)

        values: dict[Value, Value] = {}

        def add(op: Op, operands: list[Value], owner: Op | None = None) -> Sequence[Value]:
            if op.kind in ("fused", "loop") or op.kind in opening:
                results = inline(decomposition(op), operands, partial(add, owner=owner or op))
            else:
                # A body may serve many ops, so what is in it is copied even if nothing changes.
                new = b.emit(op.kind, operands, op.attrs, name=op.name, sources=op.sources)
                owners[new], results = owner or op, new.results
            for old, result in zip(op.results, results):
                if result not in operands and result.producer:
                    result.name = old.name
            values.update(zip(op.results, results) if owner is None else ())
            return results

        outputs = inline(whole, whole.inputs.values(), add)
        flat = replace(b.build(dict(zip(whole.outputs, outputs))), scales=graph.scales)
        return Flat(whole, flat, values, owners)

    @cached_property
    def positions(self) -> Mapping[Value, int]:
        return {result: index for index, op in enumerate(self.graph.ops) for result in op.results}

    def sources(self, ops: Iterable[Op]) -> list[str]:
        """The nodes of the user's model that ops stand for."""
        return list(dict.fromkeys(name for op in ops for name in sources_within(op, self.owners[op])))


def sources_within(op: Op, owner: Op) -> tuple[str, ...]:
    """Those of an op inside a fused one may be known only for the whole."""
    return op.sources if op.sources and set(op.sources) <= set(owner.sources) else owner.sources


def varying(graph: Graph) -> set[Value]:
    """The values that depend on an input."""
    found = set(graph.inputs.values())
    for op in graph.ops:
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def computing(ops: Iterable[Op]) -> list[Op]:
    """The ops that do more than give numbers another shape, type or scale."""
    return [
        op for op in ops if not only_presents(op) and op.kind not in ("quantize_linear", "dequantize_linear")
    ]


def rounded_step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
    return evaluate_op(op, operands, rounded=True)


def stream(
    graph: Graph,
    inputs: Held,
    step: Evaluator = evaluate_op,
    constant: Callable[[Value], Data] = constant_data,
) -> Iterator[tuple[Value, Data]]:
    """Each value's data in turn, by default from the reference."""
    return walk.stream(graph, inputs, step, constant)


def run(graph: Graph, inputs: Held, step: Evaluator = evaluate_op) -> list[Data]:
    return list(interpret(graph, map(inputs.__getitem__, graph.inputs.values()), step, constant_data))


class Reference:
    """The values of a graph on one set of inputs, made on demand. Only a window of them is kept."""

    def __init__(self, graph: Graph, inputs: Held) -> None:
        self._users, self._inputs = graph.users, dict(inputs)
        self._held: dict[Value, Data] = {}
        self._done: set[Op | None] = set()
        self._bytes = 0

    def read(self, values: Sequence[Value]) -> list[Data]:
        found: dict[Value, Data] = {}
        for value, data in stream(cone(values, self._held), ChainMap(self._held, self._inputs)):
            if value in values:
                found[value] = data
            if value.producer and value not in self._held:
                self._keep(value, data)
        return [found[value] for value in values]

    def _keep(self, value: Value, data: Data) -> None:
        self._held[value] = data
        self._done.add(value.producer)
        self._bytes += 8 * value.type.size
        for old in list(self._held) if self._bytes > _WINDOW_BYTES else ():
            if self._bytes > _WINDOW_BYTES and self._done.issuperset(self._users.get(old, ())):
                del self._held[old]
                self._bytes -= 8 * old.type.size
