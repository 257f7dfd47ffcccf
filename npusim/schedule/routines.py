"""From a plan to a routine: each command at the outermost place that it can have, and its tokens."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from npusim.ir import Value
from npusim.ops.tiling import SUMMED
from npusim.schedule.plans import LoopNest
from npusim.target import Target
from npusim.tiles import Buffer, Command, Loop, Routine
from npusim.tiles.program import Memory
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task
from npusim.timing.counts import Count, larger, nbytes, tile_shape, up

STREAM = Routine({}, {}, (Command("stream"),))

_ALIGNMENT = 4  # bytes, the widest element that an engine computes on


def commands(task: Task) -> list[Command]:
    """All that must happen for one tile, in order. Weights come first, so that they can be early."""
    pipeline = task.pipeline
    names = [value.name for value in pipeline.operands if value.name in pipeline.values]
    return [
        *(Command("fetch", name) for name in names if task.storage[name].constant),
        *(Command("load", name) for name in names if not task.storage[name].constant),
        *(Command("run", name) for name in pipeline.stages),
        *(Command("store", value.name) for value in pipeline.results),
    ]


def memory_of(pipeline: Pipeline, value: Value, target: Target) -> Memory:
    summed = value.producer in pipeline.tiling.matrix_ops
    return "accumulator" if summed and target.accumulator.bytes else "scratchpad"


def slot_bytes(pipeline: Pipeline, value: Value, steps: Mapping[str, Count], target: Target) -> Count:
    """The room for one tile of a value, or for the accumulator from which it is made."""
    tiling = pipeline.tiling
    shape = tile_shape(tiling, value, steps)
    size = nbytes(value.type.element, shape)
    if tiling.accumulator and value.producer is tiling.anchor and SUMMED in steps:
        raw = nbytes(tiling.accumulator.dtype, tile_shape(tiling, tiling.accumulator, steps))
        size = larger(size, raw * (steps[SUMMED] < int(tiling.dims[SUMMED].size)))
    if memory_of(pipeline, value, target) == "accumulator":
        size = larger(size, size * 32 // value.type.element.bits)
    return up(size / _ALIGNMENT) * _ALIGNMENT


def needs(pipeline: Pipeline, steps: Mapping[str, int], target: Target, buffers: int = 1) -> dict[str, int]:
    """The bytes of each memory that tiles of these sizes take."""
    total: dict[str, int] = defaultdict(int)
    cut = {name for name, step in steps.items() if step < pipeline.tiling.dims[name].size}
    for value in pipeline.values.values():
        slots = buffers if buffers > 1 and cut & pipeline.filled_by(value) else 1
        total[memory_of(pipeline, value, target)] += slots * slot_bytes(pipeline, value, steps, target)
    return total


@dataclass(eq=False)
class _Item:
    """A command while its tokens are being added."""

    command: Command
    queue: str
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    depth: int = 0
    """The number of loops around it."""
    late: bool = False
    """Whether it comes after the loop that is beside it."""


class _Nest:
    def __init__(self, task: Task, plan: LoopNest) -> None:
        self.plan, self.pipeline = plan, task.pipeline
        self.tokens: dict[str, int] = {}
        self.items = [self._item(command) for command in commands(task)]
        self.writers = {name: item for item in self.items for name in item.writes}
        for item in self.items:
            sources = [self.writers[name] for name in item.reads]
            item.late = any(source.late or source.depth > item.depth for source in sources)
            item.depth = max(item.depth, *(self.fill_depth(name) for name in item.reads), 0)

    def _item(self, command: Command) -> _Item:
        item = _Item(command, command.queue(self.pipeline), *command.buffers(self.pipeline))
        dims = command.dims(self.pipeline)
        item.depth = max(
            (depth for depth, cut in enumerate(self.plan.loops, 1) if cut.dim in dims), default=0
        )
        return item

    def fill_depth(self, name: str) -> int:
        """The number of loops in each of whose iterations a buffer gets a new tile."""
        depth = self.writers[name].depth
        summing = depth > 0 and self.plan.loops[depth - 1].dim == SUMMED
        return depth - (summing and SUMMED not in self.pipeline.tiling.dims_of(self.pipeline.values[name]))

    def connect(self, name: str) -> None:
        """Make each queue that reads a buffer wait for its tile, and its writer for a free slot."""
        writer, depth = self.writers[name], self.fill_depth(name)
        readers = [item for item in self.items if name in item.reads and item.queue != writer.queue]
        queues = list(dict.fromkeys(item.queue for item in readers))
        for queue in queues:
            suffix = f".{queue}" if len(queues) > 1 else ""
            full, free = f"{name}.full{suffix}", f"{name}.free{suffix}"
            own = sorted((item for item in readers if item.queue == queue), key=self._position)
            self.tokens[full] = 0
            self._signal(writer, depth, full)
            self._wait(own[0], depth, full)
            if depth:
                self.tokens[free] = self.plan.buffers
                self._wait(writer, depth, free)
                self._signal(own[-1], depth, free)

    def _position(self, item: _Item) -> tuple[bool, int]:
        return item.late, -item.depth if item.late else item.depth

    def _wait(self, item: _Item, depth: int, token: str) -> None:
        item = self._at(item, depth, late=False)
        item.command = item.command._replace(waits=(*item.command.waits, token))

    def _signal(self, item: _Item, depth: int, token: str) -> None:
        item = self._at(item, depth, late=True)
        item.command = item.command._replace(signals=(*item.command.signals, token))

    def _at(self, item: _Item, depth: int, late: bool) -> _Item:
        """The item itself, or if it lies deeper, a `sync` of its queue just outside its loop."""
        if item.depth == depth:
            return item
        for sync in self.items:
            if (sync.command.verb, sync.queue, sync.depth, sync.late) == ("sync", item.queue, depth, late):
                return sync
        sync = _Item(Command("sync", item.queue), item.queue, depth=depth, late=late)
        self.items.insert(0 if late else len(self.items), sync)
        return sync

    def body(self, depth: int = 0) -> tuple[Command | Loop, ...]:
        early, late = (
            [item.command for item in self.items if (item.depth, item.late) == (depth, side)]
            for side in (False, True)
        )
        inner = [Loop(*cut, self.body(depth + 1)) for cut in self.plan.loops[depth : depth + 1]]
        return (*early, *inner, *late)


def build_routine(task: Task, plan: LoopNest, target: Target) -> Routine:
    nest, steps = _Nest(task, plan), {cut.dim: cut.step for cut in plan.loops}
    dims = task.pipeline.tiling.dims
    buffers = {}
    for name, value in task.pipeline.values.items():
        nest.connect(name)
        loops = plan.loops[: nest.fill_depth(name)]
        refilled = any(cut.step * cut.cores < dims[cut.dim].size for cut in loops)
        size = slot_bytes(task.pipeline, value, steps, target)
        buffers[name] = Buffer(memory_of(task.pipeline, value, target), size, plan.buffers if refilled else 1)
    return Routine(buffers, nest.tokens, nest.body())
