"""What one instruction costs."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from npusim.ir import Op, Value, definition
from npusim.target import Target
from npusim.tiles import Command
from npusim.tiles.stages import Stage
from npusim.tiles.tasks import Task
from npusim.tiles.tensors import Layout, row_major
from npusim.timing.counts import Count, larger, nbytes, smaller, up
from npusim.timing.engines import ShapeOf, matrix_op_cycles, vector_work


class Cost(NamedTuple):
    work: Count = 0
    """The cycles for which it occupies its queue."""
    latency: Count = 0
    gap: Count = 0
    """The part of the latency that earlier transfers in its queue cannot hide."""
    matrix: Count = 0
    vector: Count = 0
    dma: Count = 0
    port: Count = 0
    """The cycles for which it needs the core's path to DRAM."""
    dram_bytes: Count = 0
    onchip_bytes: Count = 0
    vector_bytes: Count = 0
    buffer_bytes: Count = 0


class Costs:
    """The costs of one task's instructions on one target."""

    def __init__(self, task: Task, target: Target) -> None:
        self.task, self.target, self.pipeline = task, target, task.pipeline
        self._work = vector_work(task.pipeline.tiling, target)
        self._terms = {name: self._vector_terms(stage.ops) for name, stage in task.pipeline.stages.items()}
        reductions = 0 if task.op.host else sum(op.kind == "reduce" for op in task.pipeline.tiling.graph.ops)
        self.launch = up(target.op_cycles + reductions * target.reduction_cycles)

    def cost(self, command: Command, shape_of: ShapeOf, cores: Count) -> Cost:
        """`cores` cores are at work, and each gets an equal share of DRAM's bandwidth."""
        if command.verb == "sync":
            return Cost()
        if command.verb == "stream":
            return self._stream(shape_of)
        if command.verb == "run":
            return self._run(self.pipeline.stages[command.subject], shape_of)
        value = self.pipeline.values[command.subject]
        return self._transfer(command.subject, value, shape_of(value), cores)

    def _transfer(
        self, name: str, value: Value, shape: Sequence[Count], cores: Count, copies: int = 1
    ) -> Cost:
        target, storage, dma = self.target, self.task.storage[name], self.target.dma
        layout = storage.layout or row_major(value.shape)
        if storage.layout:  # what a view repeats is read once
            shape = [size if stride else smaller(size, 1) for size, stride in zip(shape, layout.strides)]
        size = nbytes(value.type.element, shape) * copies
        if storage.on_chip:
            work, latency = up(size / target.scratchpad.bytes_per_cycle), up(target.scratchpad.latency_cycles)
            moved = Cost(onchip_bytes=size)
        else:
            # Constants are stored tile by tile, so each tile is one run.
            runs = larger(1, copies * (1 if storage.constant else _runs(shape, layout)))
            share = target.dram.bytes_per_second / target.clock_hz / cores
            padded = runs * up(size / runs / dma.burst_bytes) * dma.burst_bytes
            work = up(padded / smaller(share, dma.bytes_per_cycle) + (runs - 1) * dma.run_cycles)
            latency = up(dma.store_latency_cycles if name.startswith("out") else dma.load_latency_cycles)
            moved = Cost(port=work, dram_bytes=size)
        gap = up(larger(0, (latency + work) / dma.channels - work))
        return moved._replace(work=work, latency=latency, gap=gap, dma=work + gap, buffer_bytes=size)

    def _run(self, stage: Stage, shape_of: ShapeOf) -> Cost:
        target = self.target
        touched = sum(nbytes(x.type.element, shape_of(x)) for x in (*stage.inputs, *stage.outputs))
        converted = self._converted(stage, shape_of) if target.vector.convert_cycles else 0
        if stage.engine == "vector":
            size = converted + sum(prod(shape_of(x)) * weight for x, weight in self._terms[stage.name])
            cycles = up(size / target.vector_bytes_per_cycle + target.vector.issue_cycles)
            return Cost(cycles, vector=cycles, vector_bytes=size, buffer_bytes=touched)
        matrix, vector = matrix_op_cycles(stage.ops[0], shape_of, target)
        vector = vector + converted / target.vector_bytes_per_cycle
        size = vector * min(target.vector_bytes_per_cycle, 2**60)
        matrix, vector = up(matrix + target.matrix.issue_cycles), up(vector)
        work = larger(matrix, vector) if target.matrix.overlaps_vector else matrix + vector
        return Cost(work, matrix=matrix, vector=vector, vector_bytes=size, buffer_bytes=touched)

    def _converted(self, stage: Stage, shape_of: ShapeOf) -> Count:
        """Bytes times cycles. Each element is converted once, and the tiles that touch it share the cost."""
        tiling, values = self.pipeline.tiling, (*stage.inputs, *stage.outputs)
        rates = {str(type): cycles for type, cycles in self.target.vector.convert_cycles.items()}
        shares = {
            axis.dim: size / max(1, int(tiling.dims[axis.dim].size))
            for x in values
            for axis, size in zip(tiling.axes[x], shape_of(x))
            if axis and axis.plain
        }
        return sum(
            rates.get(str(x.type.element), 0)
            * nbytes(x.type.element, shape_of(x))
            * prod(share for dim, share in shares.items() if dim not in tiling.dims_of(x))
            for x in values
            if x.name in self.task.storage
        )

    def _vector_terms(self, ops: Iterable[Op]) -> list[tuple[Value, float]]:
        """The work of some ops, with one term for each distinct shape."""
        terms: dict[object, tuple[Value, float]] = {}
        for value, weight in (self._work[op] for op in ops if op in self._work):
            key = value.shape, self.pipeline.tiling.axes[value]
            terms[key] = value, weight + terms.get(key, (value, 0))[1]
        return list(terms.values())

    def _stream(self, shape_of: ShapeOf) -> Cost:
        """The transfers of all cores in turn, beside what one core computes."""
        op, cores = self.task.op, self.target.cores
        moves = {
            name: self._transfer(name, value, shape, cores, copies)
            for name, value, shape, copies in self._streamed(shape_of)
        }
        moved = Cost(*map(sum, zip(*moves.values())))
        read, write = (
            max((cost.latency for name, cost in moves.items() if name.startswith(side)), default=0)
            for side in ("in", "out")
        )
        copy = definition(op.kind).family in ("movement", "view")
        latency = max(read, write) if copy and self.target.dma.posted_copies else read + write
        computes = not op.host and not copy
        runs = [self._run(stage, shape_of) for stage in self.pipeline.stages.values() if computes]
        ran, dma = Cost(*map(sum, zip(*runs))), up(moved.work / cores)
        return ran._replace(
            work=max(dma, ran.work),
            latency=latency,
            gap=latency,
            dma=dma,
            port=up(moved.port / cores),
            dram_bytes=moved.dram_bytes,
            onchip_bytes=moved.onchip_bytes,
            buffer_bytes=moved.onchip_bytes,
        )

    def _streamed(self, shape_of: ShapeOf) -> Iterator[tuple[str, Value, Sequence[Count], int]]:
        """What `stream` moves: each tensor's name and value, a shape, and how many such boxes."""
        graph, op = self.pipeline.tiling.graph, self.task.op
        values = {**graph.inputs, **graph.outputs}
        boxes = {name: (list(shape_of(value)), 1) for name, value in values.items()}
        if definition(op.kind).family == "view":
            values["in0"], boxes["in0"] = values["out0"], boxes["out0"]
        elif op.kind == "gather":
            boxes["in0"][0][op.attrs["axis"]] = 1
            boxes["in0"] = boxes["in0"][0], prod(boxes["in1"][0])
        elif self.task.in_place:
            del boxes["in0"]
            rows = boxes["in2" if op.kind == "scatter" else "in1"][0]
            boxes["out0"] = ([1, *rows[1:]], rows[0]) if op.kind == "scatter" else (rows, 1)
        return ((name, values[name], *box) for name, box in boxes.items())

    @property
    def matrix_ops(self) -> list[Op]:
        return [] if self.task.op.host else self.pipeline.tiling.matrix_ops


def _runs(shape: Sequence[Count], layout: Layout) -> Count:
    """The stretches of adjacent elements that a box consists of."""
    run: Count = 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(layout.strides) if stride):
        run = run * (1 + (shape[axis] - 1) * (run == stride))
    return up(prod(shape) / larger(1, smaller(run, layout.longest_run)))
