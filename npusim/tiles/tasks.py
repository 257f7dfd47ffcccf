"""Ops that cost the same are one task, so that repeated layers are scheduled and timed once."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npusim.ir import Builder, Graph, Op, Value, decomposition, definition
from npusim.tiles.stages import Pipeline
from npusim.tiles.tensors import Layout, TensorLayouts


class Storage(NamedTuple):
    """Where an operand or a result is kept."""

    on_chip: bool
    constant: bool
    layout: Layout | None


@dataclass(frozen=True, eq=False)
class Task:
    """All that the cost of an op depends on."""

    op: Op
    """The first op of this task."""
    pipeline: Pipeline
    storage: dict[str, Storage]
    """By name: `in0`, ..., `out0`, ..."""
    in_place: bool


# Pipelines do not depend on the target, so the designs of a sweep share them.
_PIPELINES: WeakKeyDictionary[Graph, dict[Hashable, Pipeline]] = WeakKeyDictionary()


class Tasks:
    """Finds the task of each op of a graph, or of a part of one."""

    def __init__(self, graph: Graph) -> None:
        self._pipelines = _PIPELINES.setdefault(graph, {})
        self._of_op: dict[Op, Pipeline] = {}
        self._tasks: dict[Hashable, Task] = {}

    def pipeline(self, op: Op) -> Pipeline:
        if op not in self._of_op:
            key = _signature(op)
            if key not in self._pipelines:
                self._pipelines[key] = Pipeline(op)
            self._of_op[op] = self._pipelines[key]
        return self._of_op[op]

    def task(self, op: Op, tensors: TensorLayouts, on_chip: Container[Value] = ()) -> Task:
        pipeline, storage = self.pipeline(op), []
        for value in (*op.operands, *op.results):
            base = tensors.base(value)
            storage.append(Storage(base in on_chip, base.recipe is not None, tensors.layout(value)))
        if definition(op.kind).family == "view":  # a copy, which reads through the view
            storage[0] = storage[0]._replace(layout=tensors.viewed(op))
        in_place = tensors.in_place(op)
        key = (pipeline, op.host, in_place, *storage)
        if key not in self._tasks:
            names = [*pipeline.tiling.graph.inputs, *pipeline.tiling.graph.outputs]
            self._tasks[key] = Task(op, pipeline, dict(zip(names, storage)), in_place)
        return self._tasks[key]


def _signature(op: Op) -> Hashable:
    """What an op computes, but for names and the values of constants."""
    if op.kind != "fused":
        return op.kind, tuple(operand.type for operand in op.operands), tuple(op.attrs.values())
    body = decomposition(op)
    numbers = {value: number for number, value in enumerate(body.inputs.values())}
    parts: list[Hashable] = [tuple(operand.type for operand in op.operands)]
    for inner in body.ops:
        parts.append((_signature(inner), tuple(numbers.setdefault(x, len(numbers)) for x in inner.operands)))
        numbers.update({result: len(numbers) + index for index, result in enumerate(inner.results)})
    return *parts, tuple(numbers.get(output) for output in body.outputs.values())


class Split(NamedTuple):
    """A graph in which some composites are replaced by their parts."""

    graph: Graph
    names: tuple[str, ...]
    """The composites that were replaced. A part is named `composite/part`."""
    owners: dict[Op, Op]
    """For each op, the one in the original graph that it belongs to."""


def split_ops(graph: Graph, wanted: Callable[[Op], bool]) -> Split:
    """Replace each composite that is `wanted`, and then those of its parts that are."""
    b, names, owners = Builder(), [], {}
    values: dict[Value, Value] = {}

    def splits(op: Op) -> bool:
        # Attention's kernel defines its bits, so its decomposition cannot stand in for it.
        return definition(op.kind).composite and op.kind != "attention" and not op.host and wanted(op)

    def expand(op: Op, owner: Op) -> Sequence[Value]:
        names.append(op.name)
        body = decomposition(op)
        inner = dict(zip(body.inputs.values(), (values.get(x, x) for x in op.operands)))
        for part in body.ops:
            operands = tuple(inner.get(x, x) for x in part.operands)
            named = Op(part.kind, operands, part.results, part.attrs, f"{op.name}/{part.name}", op.sources)
            if splits(named):
                results = expand(named, owner)
            else:
                new = b.emit(part.kind, operands, part.attrs, name=named.name, sources=op.sources)
                owners[new], results = owner, new.results
            inner.update(zip(part.results, results))
        return [inner.get(output, output) for output in body.outputs.values()]

    for op in graph.ops:
        if splits(op):
            values.update(zip(op.results, expand(op, op)))
        else:
            copy = b.copy(op, [values.get(x, x) for x in op.operands])
            owners[copy] = op
            values.update(zip(op.results, copy.results))
    if names:
        outputs = {name: values.get(value, value) for name, value in graph.outputs.items()}
        graph = Graph(graph.inputs, tuple(b.ops), outputs, graph.states)
    return Split(graph, tuple(names), owners)
