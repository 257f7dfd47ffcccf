"""From a lowered graph to a tile program."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from npusim.errors import NpusimError
from npusim.ir import Graph, Op, definition
from npusim.ir.graph import SMALL
from npusim.schedule.candidates import check_pin
from npusim.schedule.memory import Buffers, place_tensors
from npusim.schedule.plans import FREE, Pin, Pins, match_pins
from npusim.schedule.routines import STREAM, needs
from npusim.schedule.search import Choice, Search
from npusim.target import Target
from npusim.tiles import Step, TileProgram
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task, Tasks, split_ops
from npusim.tiles.tensors import Tensors
from npusim.timing.prices import Prices

_INDEXING = ("gather", "scatter", "update")  # they touch little of a tensor that may be huge
_ROOM_STEPS = 16


def schedule(graph: Graph, target: Target, pins: Pins | None = None) -> TileProgram:
    """Choose tiles, loop orders, buffers, cores and addresses for every op. It is deterministic."""
    return _Scheduler(graph, target, pins or {}).program()


class _Scheduler:
    def __init__(self, graph: Graph, target: Target, pins: Pins) -> None:
        self.source, self.target, self.tasks = graph, target, Tasks()
        self.searches: dict[Hashable, Search] = {}
        self.choices: dict[Hashable, Choice | None] = {}
        self.least: dict[Hashable, int | None] = {}
        self.tensors = Tensors(graph)
        self.split = split_ops(graph, self._must_split)
        if self.split.names:
            self.tensors = Tensors(self.split.graph)
        self.pins = match_pins(pins, self.tensors.working)

    def program(self) -> TileProgram:
        ops, target = self.tensors.working, self.target
        least = [self._least_room(op, self.pins.get(op, FREE)) for op in ops]
        homes, rooms = place_tensors(self.tensors, [room or 0 for room in least], self.pins, target)
        buffers, steps = Buffers(), []
        for op, needed, room in zip(ops, least, rooms):
            task, pin = self.tasks.task(op, self.tensors, homes), self.pins.get(op, FREE)
            if needed is None:
                self._check_streams(op, task, pin)
                routine = STREAM
            else:
                # Layers whose room differs a little share a routine.
                grain = max(1, target.scratchpad.bytes // _ROOM_STEPS)
                spare = (target.scratchpad.bytes - room + grain - 1) // grain * grain
                choice = self._best(task, pin, max(needed, target.scratchpad.bytes - spare))
                assert choice
                routine = choice.routine
            weights = [
                name for name in routine.buffers if name in task.storage and task.storage[name].constant
            ]
            addresses, free = buffers.place(routine, weights, room)
            prefetch = free and target.dma.prefetch and pin.prefetch is not False
            steps.append(Step(op, task, routine, addresses, prefetch))
        return TileProgram(self.source, target, self.split, self.tensors, tuple(steps), homes)

    def _search(self, task: Task, pin: Pin) -> Search:
        if (task, id(pin)) not in self.searches:
            self.searches[task, id(pin)] = Search(Prices(task, self.target), pin)
        return self.searches[task, id(pin)]

    def _best(self, task: Task, pin: Pin, room: int) -> Choice | None:
        if (key := (task, id(pin), room)) not in self.choices:
            self.choices[key] = self._search(task, pin).best(room)
        return self.choices[key]

    def _least_room(self, op: Op, pin: Pin) -> int | None:
        """The scratchpad that an op's smallest pieces need. None if it is not to be cut into tiles."""
        pipeline = self.tasks.pipeline(op)
        if (key := (pipeline, op.host, id(pin))) not in self.least:
            self.least[key] = None
            if _has_tiles(op, pipeline):
                with _pinned(op):
                    check_pin(pipeline.cuts, pin, self.target)
                least = self._needs(op, pin)
                if all(need <= getattr(self.target, memory).bytes for memory, need in least.items()):
                    self.least[key] = least.get("scratchpad", 0)
        return self.least[key]

    def _needs(self, op: Op, pin: Pin) -> dict[str, int]:
        pipeline = self.tasks.pipeline(op)
        steps = {
            name: min(pin.tile.get(name, dim.unit), int(dim.size)) for name, dim in pipeline.cuts.dims.items()
        }
        return {
            memory: need * (pin.buffers or 1) for memory, need in needs(pipeline, steps, self.target).items()
        }

    def _must_split(self, op: Op) -> bool:
        graph = self.tasks.pipeline(op).cuts.graph
        hidden = any(constant.type.size > SMALL for constant in graph.constants)
        return hidden or any(x.kind in _INDEXING for x in graph.ops) or self._least_room(op, FREE) is None

    def _check_streams(self, op: Op, task: Task, pin: Pin) -> None:
        """Only an op whose rows cannot be cut may go without tiles for lack of room."""
        if not _has_tiles(op, task.pipeline):
            return
        cuts = task.pipeline.cuts
        if pin is FREE and cuts.accumulator is None and definition(op.kind).family != "elementwise":
            return
        for memory, need in self._needs(op, pin).items():
            if need > (size := getattr(self.target, memory).bytes):
                smallest, remedy = ("smallest", "") if pin is FREE else ("pinned", "pin smaller tiles, or ")
                raise NpusimError(
                    f"the {smallest} tiles of {op!r} need {need:,} bytes of {memory}, and "
                    f"{self.target.name} has {size:,}; {remedy}raise {memory}.bytes"
                )


def _has_tiles(op: Op, pipeline: Pipeline) -> bool:
    """Moving data needs no buffers, nor does the host, nor an empty tensor."""
    moves = op.host or definition(op.kind).family in ("movement", "view")
    return pipeline.tileable and not moves and all(x.type.size for x in pipeline.cuts.axes)


@contextmanager
def _pinned(op: Op) -> Iterator[None]:
    try:
        yield
    except NpusimError as error:
        raise NpusimError(f"the pin on {op!r} cannot be kept: {error}") from None
