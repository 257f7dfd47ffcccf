"""From a lowered graph to a tile program."""

from collections.abc import Callable, Hashable, Iterable

from npusim.errors import NpusimError
from npusim.ir import Builder, Graph, Op, definition
from npusim.ir.graph import SMALL
from npusim.ir.traits import only_moves
from npusim.schedule.allocation import Buffers, place_tensors
from npusim.schedule.candidates import check_pin
from npusim.schedule.plans import FREE, Pin, Pins, match_pins, require_matches
from npusim.schedule.routines import STREAM, needs
from npusim.schedule.search import Choice, Search, cramped
from npusim.target import Target
from npusim.tiles import Routine, Step, TileProgram
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task, Tasks, split_ops
from npusim.tiles.tensors import TensorLayouts
from npusim.timing import time_program
from npusim.timing.costs import Costs

_BUDGET_STEPS = 16


def schedule(graph: Graph, target: Target, pins: Pins | None = None) -> TileProgram:
    """Choose tiles, loop orders, buffers, cores and addresses for every op. It is deterministic."""
    scheduler = _Scheduler(target, Tasks(graph))
    return scheduler.program(graph, scheduler.splits, pins or {})


class _Scheduler:
    """Remembers what it has worked out for each distinct op."""

    def __init__(self, target: Target, tasks: Tasks) -> None:
        self.target, self.tasks = target, tasks
        self.searches: dict[Hashable, Search] = {}
        self.choices: dict[Hashable, Choice | None] = {}
        self.least: dict[Hashable, int | None] = {}
        self.split: dict[Pipeline, bool] = {}

    def program(self, graph: Graph, splits: Callable[[Op], bool], pins: Pins) -> TileProgram:
        # An op whose loops are pinned is run as it is.
        whole = {op for op, pin in match_pins(pins, graph.ops, self._dims).items() if pin.dims}
        split = split_ops(graph, lambda op: op not in whole and splits(op))
        tensors, target = TensorLayouts(split.graph), self.target
        require_matches(pins, tensors.working)
        pinned = match_pins(pins, tensors.working, self._dims)
        least = [self._least_bytes(op, pinned.get(op, FREE)) for op in tensors.working]
        allocation, budgets = place_tensors(tensors, [budget or 0 for budget in least], pinned, target)
        buffers, steps = Buffers(), []
        for op, needed, budget in zip(tensors.working, least, budgets):
            task, pin = self.tasks.task(op, tensors, allocation), pinned.get(op, FREE)
            routine = self._routine(op, task, pin, needed, budget)
            weights = [
                name for name, storage in task.storage.items() if storage.constant and name in routine.buffers
            ]
            addresses, free = buffers.place(routine, weights, budget)
            prefetch = free and target.dma.prefetch and pin.prefetch is not False
            steps.append(Step(op, task, routine, addresses, prefetch))
        return TileProgram(graph, target, split, tensors, tuple(steps), allocation)

    def splits(self, op: Op) -> bool:
        """Whether a composite must run as its parts, or is quicker that way because they cut better."""
        pipeline = self.tasks.pipeline(op)
        if pipeline not in self.split:
            graph = pipeline.tiling.graph
            hidden = any(constant.type.size > SMALL for constant in graph.constants)
            # These touch little of a tensor that may be huge.
            indexes = any(definition(x.kind).access in ("reads part", "writes part") for x in graph.ops)
            must = hidden or indexes or self._least_bytes(op, FREE) is None
            uncut_sum = pipeline.tiling.accumulator is None and any(x.kind == "matmul" for x in graph.ops)
            hampered = uncut_sum or cramped(pipeline, self.target)
            self.split[pipeline] = must or (hampered and self._quicker_in_parts(op))
        return self.split[pipeline]

    def _quicker_in_parts(self, op: Op) -> bool:
        b = Builder()
        operands = [
            x if x.recipe else b.input(f"in{i}", x.shape, x.type.element) for i, x in enumerate(op.operands)
        ]
        alone = b.emit(op.kind, operands, op.attrs)
        graph = b.build({result.name: result for result in alone.results})
        whole = self.program(graph, lambda _: False, {})
        try:
            parts = self.program(graph, lambda part: part is alone or self.splits(part), {})
        except NpusimError:  # a part needs wider buffers than the whole does
            return False
        return time_program(parts).cycles < 0.99 * time_program(whole).cycles

    def _routine(self, op: Op, task: Task, pin: Pin, needed: int | None, budget: int) -> Routine:
        if needed is None:
            self._check_streams(op, task, pin)
            return STREAM
        # Rounding lets layers whose budget differs a little share a routine.
        size = self.target.scratchpad.bytes
        grain = max(1, size // _BUDGET_STEPS)
        budget = max(needed, size + (budget - size) // grain * grain)
        if (key := (task, pin)) not in self.searches:
            self.searches[key] = Search(Costs(task, self.target), pin)
        if (key, budget) not in self.choices:
            self.choices[key, budget] = self.searches[key].best(budget)
        choice = self.choices[key, budget]
        if choice is None:
            raise NpusimError(
                f"no tiling of {op!r} fits {budget:,} bytes of scratchpad; pin fewer buffers, or raise scratchpad.bytes"
            )
        return choice.routine

    def _least_bytes(self, op: Op, pin: Pin) -> int | None:
        """The scratchpad that an op's smallest tiles need. None if it is not to be cut into tiles."""
        pipeline = self.tasks.pipeline(op)
        if (key := (pipeline, op.host, pin)) not in self.least:
            self.least[key] = None
            if _has_tiles(op, pipeline):
                try:
                    check_pin(pipeline.tiling, pin, self.target)
                except NpusimError as error:
                    raise NpusimError(f"the pin on {op!r} cannot be kept: {error}") from None
                least = self._needs(op, pin)
                if all(need <= getattr(self.target, memory).bytes for memory, need in least.items()):
                    self.least[key] = least.get("scratchpad", 0)
        return self.least[key]

    def _needs(self, op: Op, pin: Pin) -> dict[str, int]:
        pipeline = self.tasks.pipeline(op)
        steps = {
            name: min(pin.tile.get(name, dim.unit), int(dim.size))
            for name, dim in pipeline.tiling.dims.items()
        }
        return needs(pipeline, steps, self.target, pin.buffers or 1)

    def _dims(self, op: Op) -> Iterable[str]:
        pipeline = self.tasks.pipeline(op)
        return pipeline.tiling.dims if _has_tiles(op, pipeline) else ()

    def _check_streams(self, op: Op, task: Task, pin: Pin) -> None:
        """Only an op whose rows cannot be cut may go without tiles for lack of memory."""
        if not _has_tiles(op, task.pipeline):
            if pin.dims:
                raise NpusimError(f"the pin on {op!r} cannot be kept: it streams, and has no tiles")
            return
        tiling = task.pipeline.tiling
        if not pin.dims and tiling.accumulator is None and definition(op.kind).family != "elementwise":
            return
        for memory, need in self._needs(op, pin).items():
            if need > (size := getattr(self.target, memory).bytes):
                smallest, remedy = ("pinned", "pin smaller tiles, or ") if pin.dims else ("smallest", "")
                raise NpusimError(
                    f"the {smallest} tiles of {op!r} need {need:,} bytes of {memory}, and "
                    f"{self.target.name} has {size:,}; {remedy}raise {memory}.bytes"
                )


def _has_tiles(op: Op, pipeline: Pipeline) -> bool:
    """Moving data needs no buffers, nor does the host, nor an empty tensor."""
    return (
        pipeline.tileable
        and not (op.host or only_moves(op))
        and all(x.type.size for x in pipeline.tiling.axes)
    )
