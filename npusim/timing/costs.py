"""What one instruction costs, and which resources it occupies. Events and the forecast both ask here."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.ir import Op, Value, definition
from npusim.ir.traits import index_operands, is_matrix, is_view, only_moves
from npusim.ops.tiling import SUMMED, Window
from npusim.ops.tiling.rules import rule_of
from npusim.target import Target
from npusim.target.memories import memories
from npusim.tiles.stages import Pipeline, Stage
from npusim.tiles.tasks import Storage, Task
from npusim.tiles.tensors import Layout, row_major
from npusim.timing.counts import Count, larger, nbytes, smaller, up
from npusim.timing.engines import ShapeOf, is_matvec, matrix_op_cycles, matvec_cycles, vector_work

ENGINE_USAGE = ("matrix", "output", "vector", "vector_bytes", "buffer_bytes")
"""The fields of a cost that add up to what an op asks of the engines."""


class CommandCost(NamedTuple):
    """One command, on all the cores that run it together. Cycles are the slowest core's."""

    queue: str
    work: Count = 0
    """The cycles for which it occupies its queue."""
    latency: Count = 0
    gap: Count = 0
    """The part of the latency that earlier transfers in its queue cannot hide."""
    holds: tuple[str, ...] = ()
    """The buses that it occupies as well, in program order."""
    borrows: tuple[str, Count] | None = None
    """A resource of which it needs so many cycles, in whatever gaps that resource has."""
    matrix: Count = 0
    """The busy cycles of that engine with its output stage. The next three are alike."""
    output: Count = 0
    vector: Count = 0
    dma: Count = 0
    traffic: tuple[tuple[str, Count], ...] = ()
    """Bytes by memory. Like the next two, they are of all cores."""
    vector_bytes: Count = 0
    buffer_bytes: Count = 0

    @property
    def bottleneck(self) -> str:
        """What a transfer shares with the most others: its bus, or else its queue."""
        return self.borrows[0] if self.borrows else (self.queue, *self.holds)[-1]

    def demands(self) -> Iterator[tuple[str, Count]]:
        """The cycles that it takes of each resource."""
        yield self.queue, self.work + self.gap
        yield from ((bus, self.work) for bus in self.holds)
        if self.borrows:
            yield self.borrows


class Boxes(NamedTuple):
    """Some of the cores in a transfer, whose tiles all have one shape."""

    shape: Sequence[Count]
    distinct: Count
    """How many different tiles they need."""
    cores: Count


class CostModel:
    """The costs of one pipeline's instructions on one target."""

    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        self.pipeline, self.target, self.memories = pipeline, target, memories(target)
        self._reductions = sum(
            bool(rule_of(op).summed) and not is_matrix(op) for op in pipeline.tiling.graph.ops
        )
        lowered = target.policy.matvec_cycles is not None and not pipeline.constants
        self._matvecs = [op for op in pipeline.tiling.matrix_ops if lowered and is_matvec(op)]
        self._work = vector_work(pipeline.tiling, target)
        self._terms = {name: self._vector_terms(stage.ops) for name, stage in pipeline.stages.items()}

    def launch(self, host: bool = False) -> int:
        target = self.target
        kernels = self._reductions * target.reduction_cycles + len(self._matvecs) * (
            target.policy.matvec_cycles or 0
        )
        return int(up(target.op_cycles + kernels * (not host)))

    def transfer(
        self, queue: str, value: Value, storage: Storage, boxes: Sequence[Boxes], multicast: bool = False
    ) -> CommandCost:
        """The cores that have a tile to move share the bus, and each is held to its own rate."""
        memory, dma = self.memories[storage.memory], self.target.dma
        slowest = carried = moved = buffered = stalled = 0
        for shape, distinct, cores in boxes:
            size, runs = _size_and_runs(value, storage, shape, not memory.on_chip)
            padded = size if memory.on_chip else runs * up(size / runs / dma.burst_bytes) * dma.burst_bytes
            sent = distinct if multicast else cores
            slowest, stalled = larger(slowest, padded), larger(stalled, (runs - 1) * dma.run_cycles)
            carried, moved, buffered = carried + sent * padded, moved + sent * size, buffered + cores * size
        work = up(larger(slowest / memory.core_rate, carried / memory.bus_rate) + stalled)
        latency = up(memory.write_latency if queue == "store" else memory.read_latency)
        gap = up(larger(0, (latency + work) / dma.channels - work))
        cost = CommandCost(
            queue,
            work,
            latency,
            gap,
            dma=work + gap,
            traffic=((storage.memory, moved),),
            buffer_bytes=buffered,
        )
        if not memory.has_bus:
            return cost
        if queue == "store":  # it is issued long before its tile is ready, and must not hold up later loads
            return cost._replace(borrows=(storage.memory, work))
        return cost._replace(holds=(storage.memory,))

    def run(self, stage: Stage, shape_of: ShapeOf) -> CommandCost:
        """On one core."""
        target = self.target
        touched = sum(nbytes(x.type.element, shape_of(x)) for x in (*stage.inputs, *stage.outputs))
        converted = self._converted(stage, shape_of) if target.vector.convert_cycles else 0
        if stage.engine == "vector":
            size = converted + sum(prod(shape_of(x)) * weight for x, weight in self._terms[stage.name])
            cycles = up(size / target.vector_bytes_per_cycle + target.vector.issue_cycles)
            return CommandCost("vector", cycles, vector=cycles, vector_bytes=size, buffer_bytes=touched)
        cycles_of = matvec_cycles if stage.ops[0] in self._matvecs else matrix_op_cycles
        matrix, vector = cycles_of(stage.ops[0], shape_of, target) if stage.engine == "matrix" else (0, 0)
        vector = vector + converted / target.vector_bytes_per_cycle
        size, output = vector * min(target.vector_bytes_per_cycle, 2**60), self._output(stage, shape_of)
        borrows = ("vector", up(vector)) if isinstance(vector, np.ndarray) or vector else None
        matrix, vector = up(larger(matrix, output) + target.matrix.issue_cycles), up(vector)
        work = larger(matrix, vector) if target.matrix.overlaps_vector else matrix + vector
        busy = {"matrix": matrix, "output": up(output), "vector": vector}
        return CommandCost("matrix", work, borrows=borrows, **busy, vector_bytes=size, buffer_bytes=touched)

    def stream(self, task: Task, shape_of: ShapeOf) -> CommandCost:
        """The transfers in turn, each dealt out to all cores, beside what one core computes."""
        cores, dma = self.target.cores, 0.0
        latencies, traffic = {"load": 0, "store": 0}, dict[str, int]()
        for name, value, shape, copies in self._streamed(task, shape_of):
            queue, storage = "store" if name.startswith("out") else "load", task.storage[name]
            # One box is costed as if every core moved a copy, and then shared out among them.
            cost = self.transfer(queue, value, storage, [Boxes([copies, *shape], cores, cores)])
            dma, latencies[queue] = dma + cost.work / cores, max(latencies[queue], cost.latency)
            traffic[storage.memory] = traffic.get(storage.memory, 0) + cost.buffer_bytes // cores
        copy = only_moves(task.op)
        latency = (max if copy and self.target.dma.posted_copies else sum)(latencies.values())
        runs = [
            self.run(stage, shape_of) for stage in self.pipeline.stages.values() if not (task.op.host or copy)
        ]
        busy: dict[str, Count] = {part: sum(getattr(run, part) for run in runs) for part in ENGINE_USAGE}
        work = max(up(dma), sum(run.work for run in runs))
        buses = [memory for memory in traffic if self.memories[memory].has_bus]
        holds = *buses, *dict.fromkeys(run.queue for run in runs)
        cost = CommandCost("load", work, latency, latency, holds, dma=up(dma), traffic=tuple(traffic.items()))
        return cost._replace(**busy)

    def _output(self, stage: Stage, shape_of: ShapeOf) -> Count:
        """The cycles of the output stage."""
        ops, output, tiling = stage.ops[stage.engine == "matrix" :], self.target.output, self.pipeline.tiling
        if not ops:
            return 0
        rate = min(filter(None, (output.elements_per_cycle, stage.lookups and output.lookups_per_cycle)))
        if stage.engine == "output":
            visits = dict(cost.work(op) for op in ops if (cost := definition(op.kind).cost))
            return reduce(larger, (prod(shape_of(x)) * passes for x, passes in visits.items())) / rate
        # The tiles of a sum share the time that its results take, since they hide it behind the next sum.
        first = stage.ops[0].operands[0]
        summed = (
            part / int(size)
            for axis, part, size in zip(tiling.axes[first], shape_of(first), first.shape)
            if axis == Window(SUMMED)
        )
        return prod(shape_of(stage.outputs[0])) * prod(summed) / rate

    def _converted(self, stage: Stage, shape_of: ShapeOf) -> Count:
        """Bytes times cycles. Each element is converted once, and the tiles that touch it share the cost."""
        pipeline, values = self.pipeline, (*stage.inputs, *stage.outputs)
        rates = {str(type): cycles for type, cycles in self.target.vector.convert_cycles.items()}
        shares = {
            axis.dim: size / max(1, int(pipeline.tiling.dims[axis.dim].size))
            for x in values
            for axis, size in zip(pipeline.tiling.axes[x], shape_of(x))
            if axis and axis.plain
        }
        return sum(
            rates.get(str(x.type.element), 0)
            * nbytes(x.type.element, shape_of(x))
            * prod(share for dim, share in shares.items() if dim not in pipeline.tiling.dims_of(x))
            for x in values
            if x in (*pipeline.operands, *pipeline.results)
        )

    def _vector_terms(self, ops: Iterable[Op]) -> list[tuple[Value, float]]:
        """The work of some ops, with one term for each distinct shape."""
        terms: dict[object, tuple[Value, float]] = {}
        for value, weight in (self._work[op] for op in ops if op in self._work):
            key = value.shape, self.pipeline.tiling.axes[value]
            terms[key] = value, weight + terms.get(key, (value, 0))[1]
        return list(terms.values())

    def _streamed(self, task: Task, shape_of: ShapeOf) -> Iterator[tuple[str, Value, Sequence[Count], int]]:
        """What `stream` moves: each tensor's name and value, a shape, and how many such boxes."""
        graph, op = self.pipeline.tiling.graph, task.op
        values = {**graph.inputs, **graph.outputs}
        boxes = {name: (list(shape_of(value)), 1) for name, value in values.items()}
        indices = [f"in{place}" for place in index_operands(op)]
        if is_view(op):
            values["in0"], boxes["in0"] = values["out0"], boxes["out0"]
        elif definition(op.kind).access == "reads part":
            boxes["in0"][0][op.attrs["axis"]] = 1
            boxes["in0"] = boxes["in0"][0], prod(boxes[indices[0]][0])
        elif task.in_place:
            del boxes["in0"]
            rows = boxes[f"in{len(op.operands) - 1}"][0]
            boxes["out0"] = ([1, *rows[1:]], rows[0]) if indices else (rows, 1)
        elif task.copied:
            result, axis = boxes["out0"][0], op.attrs["axis"]
            boxes = {f"in{place}": boxes[f"in{place}"] for place in task.copied}
            result[axis] = sum(shape[axis] for shape, _ in boxes.values())
            boxes["out0"] = result, 1
        return ((name, values[name], *box) for name, box in boxes.items())


def _size_and_runs(
    value: Value, storage: Storage, shape: Sequence[Count], strided: bool
) -> tuple[Count, Count]:
    """The bytes of a box, and the contiguous runs that it counts as. One more axis in front repeats the box."""
    copies, shape = prod(shape[: len(shape) - value.rank]), shape[len(shape) - value.rank :]
    if layout := storage.layout:  # what a view repeats is read once
        shape = [size if stride else smaller(size, 1) for size, stride in zip(shape, layout.strides)]
    size = nbytes(value.type.element, shape) * copies
    if not strided:
        return size, 1
    # Constants are stored tile by tile, so each tile is one run.
    return size, larger(
        1, copies * (1 if storage.constant else _runs(shape, layout or row_major(value.shape)))
    )


def _runs(shape: Sequence[Count], layout: Layout) -> Count:
    """The stretches of adjacent elements that a box consists of."""
    run: Count = 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(layout.strides) if stride):
        run = run * (1 + (shape[axis] - 1) * (run == stride))
    return up(prod(shape) / larger(1, smaller(run, layout.longest_run)))
