"""Which tensors stay on chip, and how the steps share the scratchpad with them and with each other.

A tensor on chip saves traffic, but shrinks tiles and leaves less space for weights that come early. So this
walks through the steps with every way of keeping the live tensors, and follows the quickest to the end. More
memory only adds to the ways, where taking tensors as they come could make a model slower.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import product
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Graph, Op, Value
from npusim.schedule.forecast import Prospects
from npusim.schedule.plans import FREE, Pin
from npusim.target import Target
from npusim.target.memories import constant_memory, memories, resident_memories
from npusim.tiles import allocated_bytes
from npusim.tiles.tasks import Tasks
from npusim.tiles.tensors import TensorLayouts

_MAX_RESIDENT = 32  # tensors at a time, which keeps placing them linear in the size of the graph
_MAX_WAYS = 10  # of keeping the live tensors
_MAX_PATHS = 6  # to each of those


class Wish(NamedTuple):
    """What a step is planned to gain by fetching its weights early."""

    bytes: float = 0
    """The space that they need during the step before."""
    lead: float = 0
    """How long the bus must be idle for them."""
    gain: float = 0


class Residency(NamedTuple):
    memories: dict[Value, str]
    """Of each tensor that stays on chip."""
    wishes: list[Wish]


class _Kept(NamedTuple):
    slot: int
    """A number that no other live tensor has. Repeated layers reuse theirs."""
    memory: str
    bytes: int


class _Step(NamedTuple):
    """All that sets one step's choices apart from another's."""

    task: Hashable
    pin: Pin
    slots: tuple[int | None, ...]
    """For each operand and result."""
    born: tuple[tuple[_Kept | None, ...], ...]
    """For each new tensor, the ways to keep it."""
    dying: tuple[int, ...]


class _Path(NamedTuple):
    """A way through the steps so far."""

    cycles: int
    """Behind the quickest."""
    idle: int
    """How long the bus for weights has been idle."""
    unused: int
    """Bytes that the last step left alone."""
    kept: tuple[_Kept, ...]


class _Choice(NamedTuple):
    """The last step of a path."""

    before: int
    born: tuple[_Kept | None, ...]
    wish: Wish


Shortlist = Callable[[Op, Mapping[Value, str]], tuple[Prospects, float]]
"""The ways to run an op while some tensors are in these memories, and its launch time."""


def preloaded(graph: Graph, target: Target) -> list[Value]:
    """The input that is on chip when a run starts, if the target's compiler arranges that."""
    if not target.policy.prefetch_input:
        return []
    memory, layouts = resident_memories(target)[-1], TensorLayouts(graph, lambda _: False)
    read = {layouts.base(x) for op in layouts.working for x in op.operands} - _off_chip(layouts)
    fitting = [
        x
        for name, x in graph.inputs.items()
        if x in read
        and name not in graph.states
        and allocated_bytes(x, memory, target) <= resident_limits(target)[memory]
    ]
    return sorted(fitting, key=lambda x: -x.type.nbytes)[:1]


def _off_chip(tensors: TensorLayouts) -> set[Value]:
    """Outputs, and what the host touches."""
    hosted = (x for op in tensors.working if op.host for x in (*op.operands, *op.results))
    return tensors.outputs | set(map(tensors.base, hosted))


def plan_residency(
    tensors: TensorLayouts, tasks: Tasks, shortlist: Shortlist, pins: Mapping[Op, Pin], target: Target
) -> Residency:
    walk, trail = _Walk(tensors, shortlist, target), []
    memory = resident_memories(target)[-1]
    kept = tuple(
        _Kept(slot, memory, allocated_bytes(x, memory, target)) for slot, x in enumerate(tensors.preloaded)
    )
    paths: tuple[_Path, ...] = (_Path(0, 0, 0, kept),)
    known: dict[tuple[_Step, int], tuple[tuple[_Path, ...], list[_Choice]]] = {}
    interned: dict[tuple[_Path, ...], tuple[_Path, ...]] = {}
    for op, (step, born) in zip(tensors.working, _steps(tensors, tasks, pins, target)):
        if (key := (step, id(paths))) not in known:
            found, choices = walk.extend(op, step, paths)
            known[key] = interned.setdefault(found, found), choices
        paths, choices = known[key]
        trail.append((born, choices))

    resident: dict[Value, str] = {}
    wishes, index = [], 0
    for born, choices in reversed(trail):
        index, ways, wish = choices[index]
        resident |= {tensor: how.memory for tensor, how in zip(born, ways) if how}
        wishes.append(wish)
    return Residency(
        dict.fromkeys(tensors.preloaded, memory) | dict(reversed(resident.items())), wishes[::-1]
    )


def _steps(
    tensors: TensorLayouts, tasks: Tasks, pins: Mapping[Op, Pin], target: Target
) -> Iterator[tuple[_Step, list[Value]]]:
    """Each step, and the tensors that it begins and that could stay on chip."""
    off_chip, limits = _off_chip(tensors), resident_limits(target)
    slots = {tensor: slot for slot, tensor in enumerate(tensors.preloaded)}
    unused: list[int] = []
    for index, op in enumerate(tensors.working):
        pin, bases = pins.get(op, FREE), [tensors.base(x) for x in (*op.operands, *op.results)]
        born: dict[Value, tuple[_Kept | None, ...]] = {}
        for tensor in dict.fromkeys(bases[len(op.operands) :]):
            if tensors.lifetimes[tensor].start < index or tensor in off_chip or pin.resident is False:
                continue
            sizes = {memory: allocated_bytes(tensor, memory, target) for memory in limits}
            if fitting := [
                memory for memory, size in sizes.items() if size <= limits[memory] or pin.resident
            ]:
                slot = slots[tensor] = heappop(unused) if unused else len(slots)
                born[tensor] = (*(_Kept(slot, x, sizes[x]) for x in fitting), *[None] * (not pin.resident))
        used = tuple(map(slots.get, bases))
        dying = [slots.pop(x) for x in bases if x in slots and tensors.lifetimes[x].stop == index + 1]
        for slot in dying:
            heappush(unused, slot)
        yield _Step(tasks.task(op, tensors, {}), pin, used, tuple(born.values()), tuple(dying)), list(born)


def resident_limits(target: Target) -> dict[str, float]:
    """The bytes of each memory that may hold tensors."""
    shares = {"scratchpad": target.scratchpad.resident_share}
    return {name: memories(target)[name].bytes * shares.get(name, 1) for name in resident_memories(target)}


class _Walk:
    def __init__(self, tensors: TensorLayouts, shortlist: Shortlist, target: Target) -> None:
        self.tensors, self.shortlist, self.target = tensors, shortlist, target
        self.limits, self.memories = resident_limits(target), memories(target)
        bus = self.memories[constant_memory(target)]
        self.fill_rate = (
            min(bus.core_rate, bus.bus_rate / target.cores) if target.policy.prefetch_ops > 1 else 0
        )

    def extend(self, op: Op, step: _Step, paths: Sequence[_Path]) -> tuple[tuple[_Path, ...], list[_Choice]]:
        """The paths that are worth following after one more step, the quickest first."""
        ways: dict[tuple[_Kept, ...], list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            ways[path.kept].append(index)
        found: dict[tuple[_Kept, ...], list[tuple[_Path, _Choice]]] = defaultdict(list)
        # Many results of one op are kept alike, or their combinations would have no end.
        births = (
            list(product(*step.born))
            if len(step.born) < 3
            else [tuple(x[i] for x in step.born) for i in (0, -1)]
        )
        for kept, indices in ways.items():
            before = np.array([paths[index][:3] for index in indices], float).T[:, :, None]
            for born in births:
                live = (*kept, *filter(None, born))
                if self._allowed(live, born, step.pin):
                    after = tuple(sorted(x for x in live if x.slot not in step.dying))
                    found[after] += [
                        (_Path(*state, after), _Choice(indices[row], born, wish))
                        for row, state, wish in self._outcomes(op, step, live, before)
                    ]
        if not any(found.values()):
            raise NpusimError(f"what is pinned on chip does not fit there while {op!r} runs")
        return _survivors([group for group in found.values() if group], self.target.op_cycles)

    def _allowed(self, live: Sequence[_Kept], born: Sequence[_Kept | None], pin: Pin) -> bool:
        for memory in {new.memory for new in born if new}:
            limit = self.memories[memory].bytes if pin.resident else self.limits[memory]
            if sum(x.bytes for x in live if x.memory == memory) > limit:
                return False
        return bool(pin.resident) or not any(born) or len(live) <= _MAX_RESIDENT

    def _outcomes(
        self, op: Op, step: _Step, live: Sequence[_Kept], before: Array
    ) -> Iterator[tuple[int, tuple[int, int, int], Wish]]:
        """For each way to run the op: the best of the paths before it, the state after it, and its wish."""
        held = {x.slot: x.memory for x in live}
        bases = map(self.tensors.base, (*op.operands, *op.results))
        ways, launch = self.shortlist(
            op, {x: held[slot] for x, slot in zip(bases, step.slots) if slot in held}
        )
        space = self.target.scratchpad.bytes - sum(x.bytes for x in live if x.memory == "scratchpad")
        so_far, idle, unused = before
        allowed = self.target.dma.prefetch and step.pin.prefetch is not False
        ahead = (idle + launch) * ((ways.early <= unused) & (ways.early > 0) & allowed)
        cycles, spare = ways.timed(ahead)
        if self.fill_rate:  # the bus may stay idle through several steps, and then fill what they leave alone
            spare = np.minimum(
                spare + idle * (ways.busy == 0), cycles + (space - ways.bytes) / self.fill_rate
            )
        else:
            spare = np.minimum(spare, cycles)
        totals = so_far + cycles
        rows = totals.argmin(axis=0)
        at = rows, np.arange(len(rows))
        columns = rows, totals[at], spare[at], space - ways.bytes, ways.early, ways.cold - cycles[at]
        for row, total, slack, left, early, gain in zip(*(column.tolist() for column in columns)):
            if left >= 0:
                wish = Wish(early, max(0, gain - launch), gain) if gain else Wish()
                yield row, (round(total), round(slack), round(left)), wish


def _survivors(
    groups: Sequence[Sequence[tuple[_Path, _Choice]]], launch: float
) -> tuple[tuple[_Path, ...], list[_Choice]]:
    """Of the paths to each way of keeping tensors, those that the next step's early weights could make the best."""
    pruned = []
    for group in groups:
        best, *others = sorted(group, key=lambda entry: entry[0][:2])
        kept: list[tuple[_Path, _Choice]] = []
        for entry in (best, *others):
            path = entry[0]
            beaten = any(
                x.unused >= path.unused and x.cycles - x.idle <= path.cycles - path.idle for x, _ in kept
            )
            if not beaten and path.cycles - path.idle - launch <= best[0].cycles:
                kept.append(entry)
        pruned.append(kept[: _MAX_PATHS - 1] + kept[_MAX_PATHS - 1 :][-1:])
    pruned.sort(key=lambda group: (group[0][0].cycles, -len(group[0][0].kept)))
    # The way that holds the least always goes on, since a later step may need all the space.
    lightest = min(pruned, key=lambda group: sum(x.bytes for x in group[0][0].kept))
    chosen = pruned[:_MAX_WAYS] + [lightest] * (pruned.index(lightest) >= _MAX_WAYS)
    entries, quickest = [entry for group in chosen for entry in group], pruned[0][0][0].cycles
    return tuple(x._replace(cycles=x.cycles - quickest) for x, _ in entries), [
        choice for _, choice in entries
    ]
