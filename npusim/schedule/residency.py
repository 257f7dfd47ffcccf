"""Which tensors stay on chip, and how the steps share the scratchpad with them and with each other.

A tensor on chip saves traffic, but shrinks tiles and leaves less space for weights that come early. So this
walks through the steps with every way of keeping the live tensors, and follows the quickest to the end. More
memory only adds to the ways, where taking tensors as they come could make a model slower.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple

from npusim.ir import Graph, Op, Value
from npusim.ir.traits import is_product
from npusim.schedule.forecast import Option
from npusim.schedule.paths import Fork, Kept, Pathfinder, Trail, Turn
from npusim.schedule.plans import FREE, Pin
from npusim.target import Target
from npusim.target.memories import resident_limits, resident_memories
from npusim.tiles import allocated_bytes
from npusim.tiles.tasks import Tasks
from npusim.tiles.tensors import TensorLayouts

_OPEN_STEPS = 48  # after so many a tensor's place is settled, so that the paths of repeated layers repeat

Shortlist = Callable[[Op, Mapping[Value, str]], tuple[Sequence[Option], float]]
"""The ways to run an op while some tensors are in these memories, and its launch time."""


class Residency(NamedTuple):
    memories: dict[Value, str]
    """Of each tensor that stays on chip, in the order of their birth."""
    turns: list[Turn]
    """What is planned for each step."""


def preloaded(graph: Graph, target: Target) -> list[Value]:
    """The input that is on chip when a run starts, if the target's compiler arranges that."""
    if not target.policy.prefetch_input:
        return []
    memory, layouts = resident_memories(target)[-1], TensorLayouts(graph, lambda _: False)
    read = {layouts.base(x) for op in layouts.working if is_product(op) for x in op.operands} - _off_chip(
        layouts
    )
    inputs = [x for name, x in graph.inputs.items() if x in read and name not in graph.states]
    fitting = [x for x in inputs if allocated_bytes(x, memory, target) <= resident_limits(target)[memory]]
    return sorted(fitting, key=lambda x: -x.type.nbytes)[:1]


def plan_residency(
    tensors: TensorLayouts, tasks: Tasks, shortlist: Shortlist, pins: Mapping[Op, Pin], target: Target
) -> Residency:
    def options(op: Op, held: Sequence[str | None]) -> tuple[Sequence[Option], float]:
        bases = map(tensors.base, (*op.operands, *op.results))
        return shortlist(op, {x: memory for x, memory in zip(bases, held) if memory})

    finder, memory = Pathfinder(target), resident_memories(target)[-1]
    kept = (
        Kept(slot, memory, allocated_bytes(x, memory, target)) for slot, x in enumerate(tensors.preloaded)
    )
    trails: tuple[Trail, ...] = (Trail(0, 0, 0, tuple(kept)),)
    known: dict[tuple[Fork, int], tuple[tuple[Trail, ...], list[Turn]]] = {}
    interned: dict[tuple[Trail, ...], tuple[Trail, ...]] = {}
    history = []
    for op, (fork, born) in zip(tensors.working, _forks(tensors, tasks, pins, target)):
        if (key := (fork, id(trails))) not in known:
            found, turns = finder.extend(trails, fork, partial(options, op))
            known[key] = interned.setdefault(found, found), turns
        trails, turns = known[key]
        history.append((born, turns))

    taken = deque[Turn]()
    for _, turns in reversed(history):
        taken.appendleft(turns[taken[0].before if taken else 0])
    resident = dict.fromkeys(tensors.preloaded, memory)
    for (born, _), turn in zip(history, taken):
        resident |= {tensor: how.memory for tensor, how in zip(born, turn.born) if how}
    return Residency(resident, list(taken))


def _forks(
    tensors: TensorLayouts, tasks: Tasks, pins: Mapping[Op, Pin], target: Target
) -> Iterator[tuple[Fork, list[Value]]]:
    """Each step's choices, and the tensors that it begins and that could stay on chip."""
    off_chip, limits = _off_chip(tensors), resident_limits(target)
    slots = {tensor: slot for slot, tensor in enumerate(tensors.preloaded)}
    unused: list[int] = []
    recent = deque[list[Value]]([[]] * _OPEN_STEPS)
    for index, op in enumerate(tensors.working):
        pin, bases = pins.get(op, FREE), [tensors.base(x) for x in (*op.operands, *op.results)]
        born: dict[Value, tuple[Kept | None, ...]] = {}
        for tensor in dict.fromkeys(bases[len(op.operands) :]):
            if tensors.lifetimes[tensor].start < index or tensor in off_chip or pin.resident is False:
                continue
            sizes = {memory: allocated_bytes(tensor, memory, target) for memory in limits}
            if fitting := [name for name, size in sizes.items() if size <= limits[name] or pin.resident]:
                slot = slots[tensor] = heappop(unused) if unused else len(slots)
                born[tensor] = (*(Kept(slot, x, sizes[x]) for x in fitting), *[None] * (not pin.resident))
        used = tuple(map(slots.get, bases))
        dying = [slots.pop(x) for x in tensors.dying[index] if x in slots]
        for slot in dying:
            heappush(unused, slot)
        recent.append(list(born))
        settled = tuple(slots[x] for x in recent.popleft() if x in slots)
        yield (
            Fork(tasks.task(op, tensors, {}), pin, used, tuple(born.values()), tuple(dying), settled),
            list(born),
        )


def _off_chip(tensors: TensorLayouts) -> set[Value]:
    """Outputs, and what the host touches."""
    hosted = (x for op in tensors.working if op.host for x in (*op.operands, *op.results))
    return tensors.outputs | set(map(tensors.base, hosted))
