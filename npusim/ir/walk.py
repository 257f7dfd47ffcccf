"""Walks over a graph. With values as its data the forward one inlines or copies, and with arrays it evaluates."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from npusim.ir.graph import Graph, Op, Value

T = TypeVar("T")
Step = Callable[[Op, list[T]], Sequence[T]]
"""Gives the data of an op's results from that of its operands."""


def stream(
    graph: Graph, inputs: Mapping[Value, T], step: Step[T], constant: Callable[[Value], T]
) -> Iterator[tuple[Value, T]]:
    """Each input and each result in turn, then any constant output. Data is dropped after its last use."""
    held, users = {value: inputs[value] for value in graph.inputs.values()}, graph.users
    yield from list(held.items())
    for op in graph.ops:
        results = step(op, [held[x] if x in held else constant(x) for x in op.operands])
        for operand in op.operands:
            if users[operand][-1] is op:
                held.pop(operand, None)
        for value, data in zip(op.results, results):
            if users.get(value):
                held[value] = data
            yield value, data
    yield from ((value, constant(value)) for value in graph.outputs.values() if value.recipe)


def interpret(
    graph: Graph, inputs: Iterable[T], step: Step[T], constant: Callable[[Value], T]
) -> tuple[T, ...]:
    """The data of each output."""
    outputs, given = set(graph.outputs.values()), dict(zip(graph.inputs.values(), inputs, strict=True))
    kept = {value: data for value, data in stream(graph, given, step, constant) if value in outputs}
    return tuple(kept[value] for value in graph.outputs.values())


def inline(graph: Graph, operands: Iterable[Value], add: Step[Value]) -> tuple[Value, ...]:
    """Applies a graph to `operands`. `add` builds each op anew, and constants stay as they are."""
    return interpret(graph, operands, add, lambda constant: constant)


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
