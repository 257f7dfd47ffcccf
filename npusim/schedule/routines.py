"""From a plan to a routine: each command at the outermost place that it can have, and its tokens."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from npusim.ir import Value
from npusim.ops.tiling import SUMMED
from npusim.schedule.plans import LoopNest
from npusim.target import Target
from npusim.tiles import Buffer, Command, Loop, Routine
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task
from npusim.timing.counts import Count, larger, nbytes, tile_shape, up

STREAM = Routine({}, {}, (Command("stream"),))

_ALIGNMENT = 4  # bytes, the widest element that an engine computes on


def direct_values(task: Task, target: Target) -> tuple[str, ...]:
    """The operands and results that engines can use where they lie."""
    pipeline, found = task.pipeline, []
    for name, (memory, _, layout) in task.storage.items() if target.scratchpad.direct else ():
        value = pipeline.values.get(name)
        if value is None or memory != "scratchpad" or memory_of(pipeline, value, target) != memory:
            continue
        # Engines step over rows, but a view that breaks them up must be copied.
        in_rows = not layout or (layout.strides[-1:] == (1,) and layout.longest_run >= value.shape[-1])
        if in_rows and not (value in pipeline.makers and value in pipeline.used):
            found.append(name)
    return tuple(found)


def transfers(task: Task, target: Target) -> list[Command]:
    """What moves the tiles of operands and results. Weights come first, so that they can be early."""
    pipeline, direct = task.pipeline, direct_values(task, target)
    moved = [name for name in task.storage if name in pipeline.values and name not in direct]
    results = [name for name in moved if pipeline.values[name] in pipeline.results]
    return [
        *(Command("fetch", name) for name in moved if task.storage[name].constant),
        *(Command("load", name) for name in moved if not task.storage[name].constant and name not in results),
        *(Command("store", name) for name in results),
    ]


def memory_of(pipeline: Pipeline, value: Value, target: Target) -> str:
    summed = value in pipeline.makers and pipeline.makers[value].engine == "matrix"
    return "accumulator" if summed and target.accumulator.bytes else "scratchpad"


def slot_bytes(
    pipeline: Pipeline, value: Value, steps: Mapping[str, Count], target: Target, direct: bool = False
) -> Count:
    """The space for one tile of a value, or for the unfinished sums from which it is made."""
    tiling = pipeline.tiling
    size = 0 if direct else nbytes(value.type.element, tile_shape(tiling, value, steps))
    if memory_of(pipeline, value, target) == "accumulator":
        size = larger(size, size * 32 // value.type.element.bits)
    if tiling.accumulator and pipeline.holds_sums(value) and SUMMED in steps:
        raw = nbytes(tiling.accumulator.dtype, tile_shape(tiling, tiling.accumulator, steps))
        size = larger(size, raw * (steps[SUMMED] < int(tiling.dims[SUMMED].size)))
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
    def __init__(
        self, pipeline: Pipeline, plan: LoopNest, commands: Sequence[Command], direct: Collection[str]
    ) -> None:
        self.plan, self.pipeline = plan, pipeline
        self.tokens: dict[str, int] = {}
        self.items = [self._item(command) for command in commands]
        self.writers = {name: item for item in self.items for name in item.writes}
        for item in self.items:
            item.reads = [name for name in item.reads if name not in direct]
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
    pipeline, direct = task.pipeline, direct_values(task, target)
    dims, steps = pipeline.tiling.dims, {loop.dim: loop.step for loop in plan.loops}
    loads, stores = [], []
    for command in transfers(task, target):
        if command.verb == "store":
            stores.append(command)
        else:
            shared = any(loop.cores > 1 and loop.dim not in command.dims(pipeline) for loop in plan.loops)
            loads.append(command._replace(multicast=shared and target.dma.multicast))
    nest = _Nest(
        pipeline, plan, [*loads, *(Command("run", name) for name in pipeline.stages), *stores], direct
    )
    buffers = {}
    for name, value in pipeline.values.items():
        size = slot_bytes(pipeline, value, steps, target, name in direct)
        if name not in direct:
            nest.connect(name)
            refilled = any(x.step * x.cores < dims[x.dim].size for x in plan.loops[: nest.fill_depth(name)])
            buffers[name] = Buffer(memory_of(pipeline, value, target), size, plan.buffers if refilled else 1)
        elif size:
            buffers[name] = Buffer("scratchpad", size, 1)
    return Routine(buffers, nest.tokens, nest.body(), direct)
