"""Cutting pieces out of graphs, and running them without holding every tensor."""

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from npusim.ir import Builder, Data, Graph, Op, Value, bind_extents, decomposition, definition
from npusim.ops.reference import constant_data, evaluate_op

_WINDOW_BYTES = 64 << 20  # of values that no op still to come reads, kept in case they are asked for

Held = Mapping[Value, Data]
Evaluator = Callable[[Op, Sequence[Data]], Sequence[Data]]


@dataclass(frozen=True, eq=False)
class Flat:
    """A graph at given extents, and the same with its fused ops opened, so that fusion hides nothing."""

    whole: Graph
    graph: Graph
    values: Mapping[Value, Value]  # of `graph`, by those of `whole`
    owners: Mapping[Op, Op]  # of `whole`, by those of `graph`

    @staticmethod
    def of(graph: Graph, extents: Mapping[str, int]) -> "Flat":
        whole = bind_extents(graph, extents)
        b, owners = Builder(), {}
        b.inputs = dict(whole.inputs)

        def add(ops: Iterable[Op], values: dict[Value, Value], owner: Op | None) -> None:
            for op in ops:
                operands = [values.get(x, x) for x in op.operands]
                if op.kind == "fused":
                    body = decomposition(op)
                    inner = dict(zip(body.inputs.values(), operands))
                    add(body.ops, inner, owner or op)
                    results = tuple(inner.get(x, x) for x in body.outputs.values())
                else:
                    # A body may serve many ops, so what is in it is copied even if nothing changes.
                    new = b.emit(op.kind, operands, op.attrs, name=op.name, sources=op.sources)
                    owners[new], results = owner or op, new.results
                for old, result in zip(op.results, results):
                    if result not in operands and result.producer:
                        result.name = old.name
                    values[old] = result

        values: dict[Value, Value] = {}
        add(whole.ops, values, None)
        return Flat(
            whole, b.build({name: values.get(x, x) for name, x in whole.outputs.items()}), values, owners
        )

    @cached_property
    def positions(self) -> Mapping[Value, int]:
        return {result: index for index, op in enumerate(self.graph.ops) for result in op.results}

    def sources(self, ops: Iterable[Op]) -> list[str]:
        """The nodes of the user's model that ops stand for."""
        return list(dict.fromkeys(name for op in ops for name in sources_within(op, self.owners[op])))


def sources_within(op: Op, owner: Op) -> tuple[str, ...]:
    """Those of an op inside a fused one may be known only for the whole."""
    return op.sources if op.sources and set(op.sources) <= set(owner.sources) else owner.sources


def cone(outputs: Iterable[Value], stop: Container[Value] = (), through: Value | None = None) -> Graph:
    """What values need, back to those in `stop` but past `through`. The order follows from structure alone."""
    outputs = list(outputs)
    inputs: dict[Value, None] = {}
    ops: dict[Op, None] = {}
    stack = [(value, False) for value in reversed(outputs)]
    while stack:
        value, ready = stack.pop()
        op = value.producer
        if op is None or (value in stop and value is not through):
            if value.recipe is None:
                inputs[value] = None
        elif ready:
            ops[op] = None
        elif op not in ops:
            stack += [(value, True), *((x, False) for x in reversed(op.operands))]
    made = {result for op in ops for result in op.results}  # a sibling of a wanted result is not an input
    return Graph(
        {f"in{index}": value for index, value in enumerate(x for x in inputs if x not in made)},
        tuple(ops),
        {f"out{index}": value for index, value in enumerate(outputs)},
    )


def varying(graph: Graph) -> set[Value]:
    """The values that depend on an input."""
    found = set(graph.inputs.values())
    for op in graph.ops:
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def primitives(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        yield from primitives(decomposition(op)) if definition(op.kind).composite else (op,)


def rounded_step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
    return evaluate_op(op, operands, rounded=True)


def stream(
    graph: Graph,
    inputs: Held,
    step: Evaluator = evaluate_op,
    constant: Callable[[Value], Data] = constant_data,
) -> Iterator[tuple[Value, Data]]:
    """Each input and each result in turn, and any constant output. A tensor is dropped after its last use."""
    held = {value: inputs[value] for value in graph.inputs.values()}
    yield from list(held.items())
    for op in graph.ops:
        results = step(op, [held[x] if x in held else constant(x) for x in op.operands])
        for operand in op.operands:
            if graph.users[operand][-1] is op:
                held.pop(operand, None)
        for value, data in zip(op.results, results):
            if graph.users.get(value):
                held[value] = data
            yield value, data
    yield from ((value, constant(value)) for value in graph.outputs.values() if value.recipe)


def run(graph: Graph, inputs: Held, step: Evaluator = evaluate_op) -> list[Data]:
    outputs = set(graph.outputs.values())
    kept = {value: data for value, data in stream(graph, inputs, step) if value in outputs}
    return [kept[value] for value in graph.outputs.values()]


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
