"""Ops that cost the same are one task, so that repeated layers are scheduled and timed once."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npusim.ir import Graph, Op, Value, decomposition
from npusim.ir.traits import is_view
from npusim.target import Target
from npusim.target.memories import constant_memory
from npusim.tiles.stages import Pipeline
from npusim.tiles.tensors import Layout, TensorLayouts


class Storage(NamedTuple):
    """Where an operand or a result is kept."""

    memory: str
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
    copied: tuple[int, ...] | None
    """For a concat that has some operands in place, the others."""

    @property
    def products(self) -> list[Op]:
        """What the matrix engine runs of it."""
        return [] if self.op.host else self.pipeline.tiling.matrix_ops


# Pipelines depend on little of the target, so the designs of a sweep share them.
_PIPELINES: WeakKeyDictionary[Graph, dict[Hashable, Pipeline]] = WeakKeyDictionary()


class Tasks:
    """Finds the task of each op of a graph, or of a part of one."""

    def __init__(self, graph: Graph, target: Target, output_stage: bool = True) -> None:
        self._pipelines = _PIPELINES.setdefault(graph, {})
        # A stack that leaves vector work to the CPU makes no use of the output stage either.
        used = output_stage and not target.stack.cpu_bytes_per_second
        self._abilities = target.output.abilities if used else frozenset[str]()
        self._constants = constant_memory(target)
        self._of_op: dict[Op, Pipeline] = {}
        self._tasks: dict[Hashable, Task] = {}

    def pipeline(self, op: Op) -> Pipeline:
        if op not in self._of_op:
            key = _signature(op), self._abilities, *(x.recipe is None for x in op.operands)
            if key not in self._pipelines:
                self._pipelines[key] = Pipeline(op, self._abilities)
            self._of_op[op] = self._pipelines[key]
        return self._of_op[op]

    def task(self, op: Op, tensors: TensorLayouts, resident: Mapping[Value, str]) -> Task:
        """`resident` names the memory of each tensor that stays on chip."""
        pipeline, storage = self.pipeline(op), []
        for value in (*op.operands, *op.results):
            base = tensors.base(value)
            constant = base.recipe is not None
            memory = self._constants if constant else resident.get(base, "dram")
            storage.append(Storage(memory, constant, tensors.layout(value)))
        if is_view(op):  # a copy, which reads through the view
            storage[0] = storage[0]._replace(layout=tensors.viewed(op))
        facts = tensors.in_place(op), tensors.joins.copied.get(op)
        key = (pipeline, op.host, *facts, *storage)
        if key not in self._tasks:
            names = [*pipeline.tiling.graph.inputs, *pipeline.tiling.graph.outputs]
            self._tasks[key] = Task(op, pipeline, dict(zip(names, storage)), *facts)
        return self._tasks[key]


def _signature(op: Op) -> Hashable:
    """What an op computes, but for names and the values of constants."""
    types = tuple(operand.type for operand in op.operands)
    if op.kind != "fused":
        # Layers have tables of their own, which all cost the same.
        return op.kind, types, tuple(value for name, value in op.attrs.items() if name != "entries")
    body = decomposition(op)
    numbers = {value: number for number, value in enumerate(body.inputs.values())}
    parts: list[Hashable] = [types]
    for inner in body.ops:
        parts.append((_signature(inner), tuple(numbers.setdefault(x, len(numbers)) for x in inner.operands)))
        numbers.update({result: len(numbers) + index for index, result in enumerate(inner.results)})
    return *parts, tuple(numbers.get(output) for output in body.outputs.values())
