"""A quick forecast of every candidate's cycles, from the costs and demands that events use too.

Each resource needs the time until its first instruction can start, then all its work, then the
time from its last instruction to the end. The slowest one decides. This leaves some waits out,
so it tends to be low. It only ranks candidates: no report holds a forecast.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from math import inf, prod
from operator import or_
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, Op, Value
from npusim.ops.tiling import SUMMED, visible_keys
from npusim.schedule.candidates import Candidates
from npusim.schedule.routines import direct_values, memory_of, slot_bytes, transfers
from npusim.target.memories import constant_memory
from npusim.tiles.stages import Stage
from npusim.tiles.tasks import Storage, Task
from npusim.timing.costs import Boxes, CommandCost, CostModel
from npusim.timing.counts import Count, larger, smaller, tile_shape

_SAMPLES = (np.arange(8)[:, None] + 0.5) / 8


class Prospects(NamedTuple):
    """What each of some ways to run a task needs and promises."""

    bytes: Array
    """Of each core's scratchpad."""
    early: Array
    """The part of them that is for weights."""
    cold: Array
    """Cycles, if nothing starts before the step does."""
    warm: Array
    """Cycles, if the buffers for weights are full by then."""
    busy: Array
    """Cycles on the bus that weights come over."""
    spare: Array
    """The longest that this bus can be idle before the step ends, since full buffers hold its loads back."""

    def take(self, rows: Array) -> "Prospects":
        return Prospects(*(column[rows] for column in self))


Option = Sequence[Count]
"""The columns of `Prospects`, or one entry of each."""


def with_head_start(option: Option, ahead: Count) -> tuple[Count, Count]:
    """The cycles, and for how long before the end the bus is idle, if fetching begins `ahead` of the rest."""
    _, _, cold, warm, busy, spare = option
    cycles = larger(cold - ahead, warm)
    # A head start that the buffers cannot take up is lost, unless they hold all the weights.
    used = larger(cold - cycles, ahead * (spare == inf))
    return cycles, larger(smaller(spare, cycles + used - busy), 0)


class _Node(NamedTuple):
    """A command, on the busiest core. Counts have an entry for each candidate, and some for each loop order."""

    cost: CommandCost
    times: Count
    first: Count
    """Its work on the first tile, then on the last, then on all but the first."""
    last: Count
    rest: Count
    totals: Mapping[str, Count]
    """What it takes of each resource in all."""


class Forecast:
    """The candidates of one pipeline, in each loop order and with each number of buffers."""

    def __init__(
        self, model: CostModel, table: Candidates, orders: Sequence[Sequence[str]], buffers: Sequence[int]
    ) -> None:
        self.model, self.pipeline, self.table, self.orders = model, model.pipeline, table, orders
        self.buffers = np.array(buffers, float)[:, None, None]
        self.shape = len(buffers), len(orders), table.rows
        self._shape_of = cache(lambda value: tile_shape(self.pipeline.tiling, value, table.steps))
        self._again, self._transfer, self._bytes = (
            cache(self._repeats),
            cache(self._moved),
            cache(self._buffer),
        )
        self._count_tiles()
        self._runs = {stage: self._run(stage) for stage in self.pipeline.stages.values()}
        runs = list(self._runs.values())
        self._first, self._last = sum(run.first for run in runs), sum(run.last for run in runs)
        self._computing = self._engines(runs)

    def of(self, task: Task) -> Prospects:
        """One entry for each number of buffers, loop order and candidate, in that order."""
        target, values = self.model.target, self.pipeline.values
        moves = {
            values[x.subject]: self._transfer(x.verb, x.subject, task.storage[x.subject])
            for x in transfers(task, target)
        }
        direct, needs = direct_values(task, target), defaultdict[str, Count](int)
        for name, value in values.items():
            memory = memory_of(self.pipeline, value, target)
            needs[memory] = needs[memory] + self._bytes(value, name in direct)
        weights = {value: node for value, node in moves.items() if node.cost.queue == "fetch"}
        cold, floor = self._cycles(moves)
        if target.accumulator.bytes:
            cold = np.where(needs["accumulator"] > target.accumulator.bytes, inf, cold)
        early = sum(self._bytes(value, False) for value in weights)
        # Full buffers take their transfers off every path that has them, but no engine works any faster.
        saved = sum(
            smaller(node.times, self.buffers) * node.first + node.cost.latency / len(weights)
            for node in weights.values()
        )
        warm = larger(cold - saved, floor) if weights and target.dma.prefetch else cold
        bus, launch, busy, tiles = constant_memory(target), self.model.launch(), 0, 0
        for node in moves.values():
            busy = busy + node.totals.get(bus, 0)
            tiles = larger(tiles, node.times) if bus in node.cost.holds else tiles
        spare = np.where(tiles > self.buffers, cold * (self.buffers / larger(tiles, 1)) + self._last, inf)
        columns = (
            needs["scratchpad"],
            early,
            cold + launch,
            warm + launch,
            busy + launch * bool(weights),
            spare,
        )
        table = np.empty((len(columns), *self.shape))
        for row, column in zip(table, columns):
            row[...] = column
        return Prospects(*table.reshape(len(columns), -1))

    def _cycles(self, moves: Mapping[Value, _Node]) -> tuple[Count, Count]:
        """The cycles from the launch on, and the least that they could be if weights took no time."""
        opening = next(iter(self._runs)).inputs
        fetches, loads, stores = (
            [x for x in moves.values() if x.cost.queue == queue] for queue in ("fetch", "load", "store")
        )
        first_loads = [x for value, x in moves.items() if value in opening and x.cost.queue == "load"]
        start, head = (
            _longest((x, x.first) for x in nodes) for nodes in (first_loads, fetches + first_loads)
        )
        tail = _longest((node, node.last) for node in stores)
        loaded, stored = _totals(fetches + loads), _totals(stores)
        latency = max((node.cost.latency for node in fetches + loads), default=0)
        ending, writing = self._last + tail, self._computing + tail
        if stores:
            writing = larger(writing, self._first + stores[0].cost.latency + reduce(larger, stored.values()))
        floors, bounds = [start + writing], [head + writing]
        for resource, total in loaded.items():
            if resource in stored:  # all stores but the last come before the last load
                after = stored[resource] + larger(0, ending - sum(node.first for node in stores))
            else:
                after = ending
            (bounds if any(resource in x.totals for x in fetches) else floors).append(
                total + (latency + after)
            )
        turns = reduce(larger, (self._turns(stage, moves) for stage in self._runs))
        floor = reduce(larger, floors)
        return larger(reduce(larger, bounds, floor), head + self._first + tail + turns / self.buffers), floor

    def _turns(self, stage: Stage, moves: Mapping[Value, _Node]) -> Count:
        """A stage takes turns at its slots with what feeds and drains it. More slots divide that time."""
        others: dict[str, Count] = defaultdict(int)
        latency: Count = 0
        for value in (*stage.inputs, *stage.outputs):
            if node := moves.get(value):
                resource = node.cost.bottleneck
                others[resource] = others[resource] + node.rest
                latency = larger(latency, (node.times - 1) * node.cost.latency)
            elif (maker := self.pipeline.makers.get(value, stage)).queue != stage.queue:
                others[maker.queue] = self._runs[maker].rest
        return self._runs[stage].rest + latency + reduce(larger, others.values(), 0)

    def _engines(self, runs: Sequence[_Node]) -> Count:
        """The time from the first operands to the last result, if no engine waits for a transfer."""
        bounds = []
        for resource, total in _totals(runs).items():
            users = [index for index, run in enumerate(runs) if run.cost.queue == resource]
            if not users:  # a product that borrows an engine is no quicker than its loan
                continue
            first, last = users[0], users[-1]
            # The queue sits in an epilogue's wait, with the next prologue behind it.
            rounds = smaller(reduce(larger, (runs[index].times for index in users[:-1]), 0), runs[last].times)
            blocked = sum(
                rounds * (x.first - x.cost.vector) for x in runs[first:last] if x.cost.queue != resource
            )
            before, after = sum(run.first for run in runs[:first]), sum(run.last for run in runs[last + 1 :])
            bounds.append(before + total + blocked + after)
        return reduce(larger, bounds)

    def _run(self, stage: Stage) -> _Node:
        cost, steps = self.model.run(stage, self._shape_of), self.table.steps
        ragged = [dim for dim in sorted(stage.dims) if np.any(self._last_share[dim] < 1)]
        if stage.engine != "matrix" or not ragged:
            return self._node(cost, stage.dims, self._last_share)
        # The array pads a short last tile, so it is costed for itself: all dimensions in one table.
        lasts = {
            dim: np.concatenate([np.rint(step * self._last_share[dim]) if dim == x else step for x in ragged])
            for dim, step in steps.items()
        }
        work = self.model.run(stage, cache(lambda value: tile_shape(self.pipeline.tiling, value, lasts))).work
        shares = np.broadcast_to(work, len(ragged) * self.table.rows).reshape(len(ragged), -1) / larger(
            cost.work, 1
        )
        return self._node(cost, stage.dims, self._last_share | dict(zip(ragged, shares)))

    def _moved(self, queue: str, name: str, storage: Storage) -> _Node:
        value = self.pipeline.values[name]
        dims = self.pipeline.tiling.dims_of(value)
        distinct = prod(self._mean_cores[dim] for dim in sorted(dims))
        cores = prod((count for dim, count in self.table.cores.items() if dim not in dims), start=distinct)
        boxes = [Boxes(self._shape_of(value), distinct, cores)]
        multicast = self.model.target.dma.multicast and queue != "store"
        return self._node(
            self.model.transfer(queue, value, storage, boxes, multicast), dims, self._last_share
        )

    def _node(self, cost: CommandCost, dims: frozenset[str], shares: Mapping[str, Count]) -> _Node:
        """A ragged last tile counts as the share of a whole one that it costs."""
        names = sorted(dims)  # a set's order differs between processes, and would round the products apart
        times = prod((self._trips[dim] - 1 + shares[dim] for dim in names), start=self._again(dims))
        last = prod((shares[dim] for dim in names), start=cost.work)
        totals = {resource: times * cycles for resource, cycles in cost.demands()}
        totals[cost.queue] = totals[cost.queue] - cost.gap  # the first transfer's is part of its latency
        return _Node(cost, times, cost.work, last, (times - 1) * cost.work, totals)

    def _buffer(self, value: Value, direct: bool) -> Count:
        size = slot_bytes(self.pipeline, value, self.table.steps, self.model.target, direct)
        refilled = reduce(or_, (self._loops[dim] for dim in self.pipeline.filled_by(value)), False)
        return size if direct else size + (self.buffers - 1) * (size * refilled)

    def _count_tiles(self) -> None:
        tiling, (steps, cores) = self.pipeline.tiling, self.table
        self._trips: dict[str, Count] = {}
        self._mean_cores: dict[str, Count] = {}
        self._last_share: dict[str, Count] = {}
        """The size of the busiest core's last tile, as a share of the others'."""
        for name, dim in tiling.dims.items():
            tiles = int(dim.size) / steps[name]
            before = np.ceil(np.ceil(tiles) / cores[name]) - 1
            last = np.minimum(tiles - before * cores[name], 1)
            self._trips[name], self._mean_cores[name] = before + 1, tiles / (before + last)
            self._last_share[name] = last
        self._loops = {name: trips > 1 for name, trips in self._trips.items()}
        if tiling.band:
            self._skip_hidden_keys(tiling.band)

    def _skip_hidden_keys(self, band: Op) -> None:
        """Average the tiles of keys over a few evenly spread rounds of queries. A round's last core sees most."""
        (steps, cores), dim = self.table, self.pipeline.tiling.band_dim
        queries, length = (int(operand.shape[2]) for operand in band.operands[:2])
        rows, spread = (steps[dim], cores[dim]) if dim else (np.full(self.table.rows, queries), 1)
        tiles, keys = np.ceil(queries / rows), steps[SUMMED]
        starts = np.minimum((np.floor(_SAMPLES * np.ceil(tiles / spread)) + 1) * spread - 1, tiles - 1) * rows
        first, stop = visible_keys(band, starts, np.minimum(starts + rows, queries), self.pipeline.capacities)
        covered = np.minimum(np.ceil(stop / keys), length / keys) - np.floor(first / keys)
        self._trips[SUMMED], self._mean_cores[SUMMED] = np.mean(covered, axis=0), 1
        self._last_share[SUMMED] = 1

    def _repeats(self, dims: frozenset[str]) -> Count:
        """How often each tile along `dims` comes round, when its command is hoisted as far as it can be."""
        again = []
        for order in self.orders:
            times: Count = 1
            inside: Count = False
            for dim in reversed(order):
                if dim in dims:
                    inside = inside | self._loops[dim]
                elif inside is not False:
                    times = times * np.where(inside, self._trips[dim], 1)
            again.append(times)
        if not any(isinstance(times, np.ndarray) for times in again):
            return 1
        return np.stack(np.broadcast_arrays(*again))


def _totals(nodes: Iterable[_Node]) -> dict[str, Count]:
    totals: dict[str, Count] = {}
    for node in nodes:
        for resource, total in node.totals.items():
            totals[resource] = totals[resource] + total if resource in totals else total
    return totals


def _longest(transfers: Iterable[tuple[_Node, Count]]) -> Count:
    """The time of some transfers that begin together, each with its work. Those that share a resource queue up."""
    ends: dict[str, Count] = {}
    for node, work in transfers:
        resource = node.cost.bottleneck
        ends[resource] = ends.get(resource, node.cost.latency) + work
    return reduce(larger, ends.values(), 0)
