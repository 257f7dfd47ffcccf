"""A tile program as the concrete instructions that it stands for."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from npusim.ir import Box, Builder, Graph, TensorType, Value, bind_extents, resolve_extents
from npusim.ops.tiling import SUMMED, Ranges, tile_graph, valid_size
from npusim.tiles.program import Command, Loop, Place, Step, TileProgram
from npusim.tiles.stages import Pipeline, Stage


@dataclass(frozen=True, slots=True)
class Tile:
    """A box of a value, in a buffer of the core. A reader expects what a writer left: an equal tile."""

    name: str
    """Within the step: `in0`, `t0`, `out0`, ..."""
    box: Box
    type: TensorType
    place: Place
    """The bytes that it takes, which may be more than its slot has."""
    summed: int | None = None
    """For an unfinished accumulator, how far its sum has come."""


@dataclass(frozen=True, slots=True)
class TensorBox:
    """A box of a value of `program.graph`, which may be a view."""

    value: Value
    box: Box
    allocated: Place | None
    """Where the tensor behind the value lies. None if that is off chip."""


@dataclass(frozen=True, slots=True)
class Instruction:
    """A load reads a box of a tensor and writes a tile, and a store does the reverse.

    A `run` or a `stream` reads the inputs of `graph`, in order, and writes its outputs. A `sync` does nothing.

    It begins after the instructions in `after`, the earlier ones of its core and queue, and all of
    earlier steps but the last `early` ones.
    """

    index: int
    step: int
    core: int
    queue: str
    command: Command
    ranges: Ranges
    after: tuple[int, ...]
    starved: tuple[str, ...]
    """Tokens that it waits for and that no earlier instruction sends: a deadlock."""
    early: int
    reads: tuple[Tile | TensorBox, ...]
    writes: tuple[Tile | TensorBox, ...]
    graph: Graph | None
    """What it computes. Runs of one step that compute alike share one graph."""

    def __str__(self) -> str:
        at = ", ".join(f"{dim} {part.start}:{part.stop}" for dim, part in self.ranges.items())
        what = Command(self.command.verb, self.command.subject)
        return f"`{what}`{f' at {at}' if at else ''} on core {self.core}"


def unroll(program: TileProgram, extents: Mapping[str, int] | None = None) -> Iterator[Instruction]:
    """Every instruction: step by step, within a step core by core, and each core's in program order.

    That order respects every wait. Loops cover the valid entries of extents, without padding.
    """
    valid, numbers = resolve_extents(program.graph, extents), count()
    for index, step in enumerate(program.steps):
        unroller = _Unroller(program, index, step, valid, numbers)
        for core in range(step.routine.cores):
            yield from unroller.on_core(core)


_Accesses = tuple[tuple[Tile | TensorBox, ...], tuple[Tile | TensorBox, ...], Graph | None]


class _Unroller:
    def __init__(
        self, program: TileProgram, index: int, step: Step, extents: Mapping[str, int], numbers: Iterator[int]
    ) -> None:
        self.program, self.index, self.step, self.extents, self.numbers = (
            program,
            index,
            step,
            extents,
            numbers,
        )
        # The task's pipeline may be another layer's, whose constants differ.
        self.pipeline = Pipeline(step.op, step.task.pipeline.abilities)
        self.tiling = self.pipeline.tiling
        names = [*self.tiling.graph.inputs, *self.tiling.graph.outputs]
        self.tensors = dict(zip(names, (*step.op.operands, *step.op.results)))
        self.graphs: dict[Hashable, Graph] = {}

    def on_core(self, core: int) -> Iterator[Instruction]:
        routine = self.step.routine
        self.fills = dict.fromkeys(routine.buffers, 0)
        senders: dict[str, deque[int | None]] = {
            token: deque([None] * number) for token, number in routine.tokens.items()
        }
        for command, ranges in self._walk(routine.body, {}, core):
            number, after, starved = next(self.numbers), [], []
            for token in command.waits:
                if not senders[token]:
                    starved.append(token)
                elif (sender := senders[token].popleft()) is not None:
                    after.append(sender)
            for token in command.signals:
                senders[token].append(number)
            queue = command.queue(self.pipeline)
            early = max(self.step.overlap, self.step.prefetch * (queue == "fetch"))
            order = tuple(after), tuple(starved), early
            accesses = self._accesses(command, ranges)
            yield Instruction(number, self.index, core, queue, command, ranges, *order, *accesses)

    def _walk(
        self, body: Sequence[Command | Loop], ranges: Ranges, core: int
    ) -> Iterator[tuple[Command, Ranges]]:
        for item in body:
            if isinstance(item, Command):
                yield item, ranges
                continue
            for start in item.starts(self.tiling, ranges, self.extents, core):
                inner = {**ranges, item.dim: item.tile(start, self.tiling, self.extents)}
                yield from self._walk(item.body, inner, core // item.cores)

    def _accesses(self, command: Command, ranges: Ranges) -> _Accesses:
        if command.verb == "sync":
            return (), (), None
        if command.verb == "stream":
            return self._stream()
        if command.verb == "run":
            return self._run(self.pipeline.stages[command.subject], ranges)
        storing = command.verb == "store"
        tile = self._tile(self.pipeline.values[command.subject], ranges, fresh=not storing)
        region = self._region(self.tensors[command.subject], tile.box)
        return ((tile,), (region,), None) if storing else ((region,), (tile,), None)

    def _run(self, stage: Stage, ranges: Ranges) -> _Accesses:
        resume = raw = False
        if self.tiling.anchor in stage.ops and SUMMED in ranges:
            needed, part = self.tiling.needed(SUMMED, ranges, self.extents), ranges[SUMMED]
            resume, raw = part.start > needed.start, part.stop < needed.stop
        ops, inputs, outputs = stage.ops, stage.inputs, stage.outputs
        if raw and stage.engine == "matrix":  # the output stage waits for the finished sums
            ops, outputs = ops[:1], ops[0].results
            inputs = tuple(x for x in inputs if x in ops[0].operands)
        reads = [self._operand(value, ranges) for value in inputs]
        if resume:
            reads.append(self._tile(stage.outputs[0], ranges, summed=ranges[SUMMED].start))
        writes = [
            self._tile(value, ranges, fresh=not resume, summed=ranges[SUMMED].stop)
            if raw
            else self._operand(value, ranges, fresh=not resume)
            for value in stage.outputs
        ]
        graph = tile_graph(self.tiling, ops, inputs, outputs, ranges, self.extents, resume=resume, raw=raw)
        boxes = [self.tiling.box(x, ranges, self.extents) for op in ops for x in op.operands if x.recipe]
        types = [x.type for x in graph.inputs.values()]
        key = (stage, *boxes, *types, *(tuple(op.attrs.values()) for op in graph.ops))
        return tuple(reads), tuple(writes), self.graphs.setdefault(key, graph)

    def _operand(self, value: Value, ranges: Ranges, *, fresh: bool = False) -> Tile | TensorBox:
        """Where an engine finds or leaves its part of a value."""
        if value.name in self.step.routine.direct:
            return self._region(self.tensors[value.name], self.tiling.box(value, ranges, self.extents))
        return self._tile(value, ranges, fresh=fresh)

    def _stream(self) -> _Accesses:
        b, op = Builder(), self.step.op
        inputs = [b.input(f"in{index}", x.shape, x.type.element) for index, x in enumerate(op.operands)]
        results = b.emit(op.kind, inputs, op.attrs, name=op.name, sources=op.sources).results
        graph = b.build({f"out{index}": result for index, result in enumerate(results)})
        reads, writes = (
            tuple(
                self._region(x, tuple(range(valid_size(size, self.extents)) for size in x.shape))
                for x in side
            )
            for side in (op.operands, op.results)
        )
        return reads, writes, bind_extents(graph, self.extents)

    def _tile(self, value: Value, ranges: Ranges, *, fresh: bool = False, summed: int | None = None) -> Tile:
        name, buffer = value.name, self.step.routine.buffers[value.name]
        self.fills[name] += fresh
        if summed is not None and self.tiling.accumulator:
            value = self.tiling.accumulator
        box = self.tiling.box(value, ranges, self.extents)
        type = value.type.with_shape(tuple(map(len, box)))
        start = self.step.addresses[name] + (self.fills[name] - 1) % buffer.slots * buffer.slot_bytes
        return Tile(name, box, type, Place(buffer.memory, start, start + type.nbytes), summed)

    def _region(self, value: Value, box: Box) -> TensorBox:
        return TensorBox(value, box, self.program.allocation.get(self.program.tensors.base(value)))
