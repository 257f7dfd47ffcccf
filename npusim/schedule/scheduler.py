"""From a lowered graph to a tile program."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import inf

from npusim.errors import NpusimError
from npusim.ir import Builder, Graph, Op, Value, definition
from npusim.ir.graph import SMALL
from npusim.ir.traits import only_moves
from npusim.schedule.allocation import Holes, common, place_tensors, without
from npusim.schedule.candidates import Effort, check_pin
from npusim.schedule.chains import find_chains
from npusim.schedule.forecast import Option
from npusim.schedule.paths import Turn, Wish
from npusim.schedule.plans import FREE, Pin, Pins, match_pins, require_matches
from npusim.schedule.residency import plan_residency, preloaded
from npusim.schedule.routines import STREAM, needs
from npusim.schedule.search import Search, cramped
from npusim.schedule.steps import HeadStart, Opening, Placed, best_step
from npusim.target import Target
from npusim.target.memories import constant_memory, memories
from npusim.tiles import Place, Step, TileProgram
from npusim.tiles.joins import is_joined
from npusim.tiles.splits import split_ops
from npusim.tiles.stages import Pipeline
from npusim.tiles.stripes import stripe_chains
from npusim.tiles.tasks import Task, Tasks
from npusim.tiles.tensors import TensorLayouts
from npusim.timing import time_program
from npusim.timing.costs import CostModel
from npusim.timing.events import NO_LEAD, Timer
from npusim.timing.timeline import Progress


def schedule(graph: Graph, target: Target, pins: Pins | None = None) -> TileProgram:
    """Choose tiles, loop orders, buffers, cores and addresses for every op. It is deterministic."""
    tasks = Tasks(graph, target)
    effort = Effort.shared_by(len({tasks.pipeline(op) for op in graph.ops if not only_moves(op)}))
    scheduler = _Scheduler(target, tasks, effort)
    return scheduler.program(graph, scheduler.splits, pins or {})


class _Scheduler:
    """Remembers what it has worked out for each distinct op."""

    def __init__(self, target: Target, tasks: Tasks, effort: Effort) -> None:
        self.target, self.tasks = target, tasks
        self.model = cache(lambda pipeline: CostModel(pipeline, target))
        self.search = cache(lambda pipeline, pin: Search(self.model(pipeline), pin, effort))
        self.stream = cache(
            lambda task: Timer(self.model(task.pipeline), task, STREAM, task.pipeline.capacities)
        )
        self.place, self.streaming = cache(self._place), cache(self._streaming)
        self.least: dict[Hashable, int | None] = {}
        self.split: dict[Pipeline, bool] = {}

    def program(self, graph: Graph, splits: Callable[[Op], bool], pins: Pins) -> TileProgram:
        # An op whose loops are pinned is run as it is.
        whole = {op for op, pin in match_pins(pins, graph.ops, self._dims).items() if pin.dims}
        split, target = split_ops(graph, lambda op: op not in whole and splits(op)), self.target
        if target.policy.stripes:
            fixed = match_pins(pins, split.graph.ops, self._dims)
            chains = find_chains(split.graph, fixed, lambda op: self.model(self.tasks.pipeline(op)), target)
            split = stripe_chains(split, chains, lambda op: self.tasks.pipeline(op).tiling)
        tensors = TensorLayouts(
            split.graph,
            lambda op: is_joined(op, target.policy.concat_in_place) or op in split.joins,
            preloaded(split.graph, target),
        )
        require_matches(pins, tensors.working)
        pinned = match_pins(pins, tensors.working, self._dims)
        least = {op: self._least_bytes(op, pinned.get(op, FREE)) for op in tensors.working}
        for op in (op for op, needed in least.items() if needed is None):
            self._check_streams(op, pinned.get(op, FREE))

        def shortlist(op: Op, resident: Mapping[Value, str]) -> tuple[Sequence[Option], float]:
            task = self.tasks.task(op, tensors, resident)
            if least[op] is None:
                return self.streaming(task), 0
            search = self.search(task.pipeline, pinned.get(op, FREE))
            return search.shortlist(task), search.model.launch()

        plan = plan_residency(tensors, self.tasks, shortlist, pinned, target)
        allocation, holes = place_tensors(
            tensors, plan.memories, [size or 0 for size in least.values()], target
        )
        for op, pin in pinned.items():
            if pin.resident and any(
                x in plan.memories and x not in allocation for x in map(tensors.base, op.results)
            ):
                raise NpusimError(f"the result of {op!r} is pinned on chip, but does not fit there")
        choices = [None if needed is None else pinned.get(op, FREE) for op, needed in least.items()]
        steps = tuple(self._steps(tensors, allocation, holes, choices, plan.turns))
        return TileProgram(graph, target, split, tensors, steps, allocation)

    def _steps(
        self,
        tensors: TensorLayouts,
        allocation: Mapping[Value, Place],
        holes: Sequence[Holes],
        pins: Sequence[Pin | None],
        turns: Sequence[Turn],
    ) -> Iterator[Step]:
        """An op whose pin is None streams."""
        target, resident = self.target, {tensor: place.memory for tensor, place in allocation.items()}
        progress, left, accumulator = Progress(target), list[Holes](), Holes()
        weights, total = defaultdict[Pipeline, float](float), sum(turn.cycles for turn in turns) or 1
        for op, turn in zip(tensors.working, turns):
            weights[self.tasks.pipeline(op)] += turn.cycles / total
        following = zip([*holes[1:], ()], [*(turn.wish for turn in turns[1:]), Wish()])
        for index, (op, pin, own, after) in enumerate(zip(tensors.working, pins, holes, following)):
            task, prefetches, overlap = self.tasks.task(op, tensors, resident), list[HeadStart](), None
            fetches = pin and pin.prefetch is not False and task.pipeline.constants and target.dma.prefetch
            clear = own
            for steps in range(1, min(index, target.policy.prefetch_ops) + 1) if fetches else ():
                clear, lead = common(clear, left[-steps]), progress.lead(steps, False)
                if not clear or (prefetches and lead == prefetches[0].lead):
                    break
                prefetches.insert(0, HeadStart(steps, lead, clear))
            if target.policy.overlap_ops and index and _independent(index, tensors, allocation, left[-1]):
                overlap = HeadStart(1, progress.lead(0, True), common(own, left[-1]))
            opening = Opening(
                own,
                tuple(prefetches),
                overlap,
                accumulator if overlap else (),
                *after,
                weights[task.pipeline],
            )
            if (placed := self.place(task, pin, opening)) is None:
                raise NpusimError(
                    f"no tiling of {op!r} fits the scratchpad; pin fewer buffers, or raise scratchpad.bytes"
                )
            progress.advance(placed.time)
            left.append(placed.holes)
            accumulator = placed.accumulator
            yield Step(op, task, placed.routine, placed.addresses, placed.prefetch, placed.overlap)

    def _place(self, task: Task, pin: Pin | None, opening: Opening) -> Placed | None:
        if pin:
            return best_step(self.search(task.pipeline, pin), task, opening)
        time = self.stream(task).time(opening.overlap.lead if opening.overlap else NO_LEAD)
        return Placed(
            STREAM, {}, 0, bool(opening.overlap), opening.holes, ((0, self.target.accumulator.bytes),), time
        )

    def _streaming(self, task: Task) -> list[Option]:
        model = self.model(task.pipeline)
        cost = model.stream(task, lambda value: tuple(map(int, value.shape)))
        cycles, on_bus = (
            model.launch(task.op.host) + cost.latency + cost.work,
            constant_memory(self.target) in cost.holds,
        )
        return [(0, 0, cycles, cycles, cycles * on_bus, inf)]

    def splits(self, op: Op) -> bool:
        """Whether a composite must run as its parts, or is quicker that way because they cut better."""
        pipeline = self.tasks.pipeline(op)
        if pipeline not in self.split:
            graph = pipeline.tiling.graph
            hidden = any(constant.type.size > SMALL for constant in graph.constants)
            # These touch little of a tensor that may be huge.
            indexes = any(definition(inner.kind).access not in (None, "whole") for inner in graph.ops)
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
                if all(need <= memories(self.target)[memory].bytes for memory, need in least.items()):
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

    def _check_streams(self, op: Op, pin: Pin) -> None:
        """Only an op whose rows cannot be cut may go without tiles for lack of memory."""
        pipeline = self.tasks.pipeline(op)
        if not _has_tiles(op, pipeline):
            if pin.dims:
                raise NpusimError(f"the pin on {op!r} cannot be kept: it streams, and has no tiles")
            return
        tiling = pipeline.tiling
        if not pin.dims and tiling.accumulator is None and definition(op.kind).family != "elementwise":
            return
        for memory, need in self._needs(op, pin).items():
            if need > (size := memories(self.target)[memory].bytes):
                smallest, remedy = ("pinned", "pin smaller tiles, or ") if pin.dims else ("smallest", "")
                raise NpusimError(
                    f"the {smallest} tiles of {op!r} need {need:,} bytes of {memory}, and "
                    f"{self.target.name} has {size:,}; {remedy}raise {memory}.bytes"
                )


def _has_tiles(op: Op, pipeline: Pipeline) -> bool:
    """Moving data needs no buffers, nor does the host, nor an empty tensor."""
    moves = op.host or only_moves(op)
    return pipeline.tileable and not moves and all(x.type.size for x in pipeline.tiling.axes)


def _independent(index: int, tensors: TensorLayouts, allocation: Mapping[Value, Place], left: Holes) -> bool:
    """Whether a step needs nothing of the one before, which leaves these holes: neither results nor space."""
    before, op = tensors.working[index - 1 : index + 1]
    reads_it = any(tensors.last_writers.get(x) == index - 1 for x in op.operands)
    if reads_it or op.host or before.host or tensors.in_place(op):
        return False
    theirs = allocation.keys() & tensors.dying[index - 1]
    for result in map(tensors.base, op.results):
        if result not in allocation or tensors.lifetimes[result].start < index - 1:
            continue
        memory, own = allocation[result].memory, (allocation[result][1:],)
        clear = common(own, left) if memory == "scratchpad" else own
        if without(clear, (allocation[x][1:] for x in theirs if allocation[x].memory == memory)) != own:
            return False
    return True
