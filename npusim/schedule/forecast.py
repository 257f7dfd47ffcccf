"""A quick forecast of every candidate's cycles, from timing's own costs.

Each resource needs the time until its first instruction can start, then all its work, then the
time from its last instruction to the end. The slowest one decides. This leaves some waits out,
so it tends to be low. It only ranks candidates: no report holds a forecast.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from math import prod
from operator import or_
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, Op, Value
from npusim.ops.tiling import SUMMED, visible_keys
from npusim.schedule.candidates import Candidates, grains
from npusim.schedule.routines import commands, memory_of, slot_bytes
from npusim.tiles.program import Memory
from npusim.timing.costs import Cost, Costs
from npusim.timing.counts import Count, larger, smaller, tile_shape
from npusim.timing.engines import matrix_op_cycles

_SAMPLES = (np.arange(8)[:, None] + 0.5) / 8


class Variant(NamedTuple):
    """A loop order and a number of buffers, applied to every candidate."""

    order: tuple[str, ...]
    buffers: int
    cycles: Array
    needs: dict[Memory, Count]
    """Bytes, by memory."""


@dataclass(eq=False)
class _Node:
    """A command. Every count is for the busiest core, and has one entry for each candidate."""

    queue: str
    resource: str
    """Its queue, or the port to DRAM, which the DMA queues share."""
    dims: frozenset[str]
    cost: Cost
    sources: list["_Node"] = field(default_factory=list)
    head: Count = 0
    """When its work on the first tile can begin."""
    tail: Count = 0
    """What is left to do after its work on the last tile."""


class Forecast:
    def __init__(self, costs: Costs, table: Candidates) -> None:
        self.target, self.pipeline, self.launch = costs.target, costs.pipeline, costs.launch
        tiling, steps = self.pipeline.tiling, table.steps
        self.rows = len(next(iter(steps.values()), [0]))
        self.slots = {
            x: slot_bytes(self.pipeline, x, steps, self.target) for x in self.pipeline.values.values()
        }
        self.trips: dict[str, Count] = {}
        self.last: dict[bool, dict[str, Count]] = {False: {}, True: {}}
        """The last tile as a share of the others: by size, and by passes through the array."""
        conv = next((op for op in tiling.matrix_ops if op.kind == "conv"), None)
        whole = self._on_array(conv, steps) if conv else 1
        for name, grain in grains(tiling, self.target).items():
            size, step = int(tiling.dims[name].size), steps[name]
            before = np.ceil(np.ceil(size / step) / table.cores[name]) - 1
            last = np.minimum(size - before * table.cores[name] * step, step)
            self.trips[name], self.last[False][name] = before + 1, last / step
            if conv and name not in ("n", SUMMED):  # positions share passes across dimensions
                share = self._on_array(conv, {**steps, name: last}) / whole
            else:
                share = np.ceil(last / grain) / np.ceil(step / grain) if grain > 1 else last / step
            self.last[True][name] = share
        self.loops = {name: trips > 1 for name, trips in self.trips.items()}
        if tiling.band:
            self._skip_hidden_keys(tiling.band, steps)
        self.nodes = self._nodes(costs, table)
        self._heads_and_tails()

    def variants(self, order: tuple[str, ...], buffers: Sequence[int]) -> Iterator[Variant]:
        @cache
        def repeats(dims: frozenset[str], on_array: bool) -> Count:
            return self._repeats(dims, order, self.last[on_array])

        times = {node: repeats(node.dims, node.queue == "matrix") for node in self.nodes}
        work = {node: times[node] * node.cost.work for node in self.nodes}
        busiest, turns = reduce(larger, self._resources(times, work)), list(self._turns(times, work))
        once: dict[Memory, Count] = defaultdict(int)
        again: dict[Memory, Count] = defaultdict(int)
        for value, size in self.slots.items():
            memory = memory_of(self.pipeline, value, self.target)
            once[memory] = once[memory] + size
            refilled = reduce(or_, (self.loops[dim] for dim in self.pipeline.filled_by(value)), False)
            again[memory] = again[memory] + size * refilled
        for count in buffers:
            cycles = reduce(larger, (ends + rest / count for ends, rest in turns), busiest)
            needs = {memory: once[memory] + (count - 1) * again[memory] for memory in once}
            yield Variant(order, count, np.full(self.rows, cycles + self.launch, float), needs)

    def _on_array(self, op: Op, steps: Mapping[str, Count]) -> Count:
        cycles, _ = matrix_op_cycles(op, lambda x: tile_shape(self.pipeline.tiling, x, steps), self.target)
        return cycles

    def _nodes(self, costs: Costs, table: Candidates) -> list[_Node]:
        @cache
        def shape_of(value: Value) -> list[Count]:
            return tile_shape(self.pipeline.tiling, value, table.steps)

        cores, nodes = prod(table.cores.values()), []
        writers: dict[str, _Node] = {}
        for command in commands(costs.task):
            queue, (reads, writes) = command.queue(self.pipeline), command.buffers(self.pipeline)
            off_chip = command.verb != "run" and not costs.task.storage[command.subject].on_chip
            cost = costs.cost(command, shape_of, cores)
            nodes.append(_Node(queue, "port" if off_chip else queue, command.dims(self.pipeline), cost))
            nodes[-1].sources = list(dict.fromkeys(writers[name] for name in reads))
            writers |= dict.fromkeys(writes, nodes[-1])
        return nodes

    def _heads_and_tails(self) -> None:
        free: dict[str, Count] = {}
        for node in self.nodes:
            ready = reduce(larger, (source.head + source.cost.work for source in node.sources), 0)
            node.head = larger(ready + node.cost.latency, free.get(node.resource, 0))
            free[node.resource] = node.head + node.cost.work
        for node in reversed(self.nodes):
            last = self.last[node.queue == "matrix"]
            after = (
                node.cost.latency + prod((last[dim] for dim in node.dims), start=node.cost.work) + node.tail
            )
            for source in node.sources:
                source.tail = larger(source.tail, after)

    def _resources(self, times: Mapping[_Node, Count], work: Mapping[_Node, Count]) -> Iterator[Count]:
        """For each resource, the time from the start to the end if it never waits in between."""
        users = defaultdict(list)
        for node in self.nodes:
            for resource in {node.queue, node.resource}:
                users[resource].append(node)
        for resource, nodes in users.items():
            total = sum(work[node] for node in nodes)
            if resource == "vector":
                total += sum((times[x] - 1) * x.cost.vector for x in users.get("matrix", ()))
                total += self._blocked(nodes, times)
            elif resource not in ("port", "matrix"):
                total += sum(larger(times[node] - 1, 0) * node.cost.gap for node in nodes)
            yield nodes[0].head + total + nodes[-1].tail
            if resource == "port" and (loads := [node for node in nodes if node.queue != "store"]):
                # All stores but the last one come before the last load.
                stored = sum(node.cost.work for node in nodes if node.queue == "store")
                yield nodes[0].head + total - stored + reduce(larger, (node.tail for node in loads))

    def _blocked(self, vector: Sequence[_Node], times: Mapping[_Node, Count]) -> Count:
        """How long the vector queue sits in an epilogue's wait, with the next prologue behind it."""
        between = self.nodes[self.nodes.index(vector[0]) : self.nodes.index(vector[-1])]
        rounds = smaller(reduce(larger, (times[node] for node in vector[:-1]), 0), times[vector[-1]])
        return sum(rounds * (x.cost.work - x.cost.vector) for x in between if x.queue == "matrix")

    def _turns(
        self, times: Mapping[_Node, Count], work: Mapping[_Node, Count]
    ) -> Iterator[tuple[Count, Count]]:
        """A command and those that feed it take turns at a slot. For each command, the time of one
        tile from start to end, and that of the others, which more slots divide."""
        for node in self.nodes:
            feeding: dict[str, Count] = defaultdict(int)
            latency: Count = 0
            for source in node.sources:
                if source.queue != node.queue:
                    feeding[source.resource] = feeding[source.resource] + work[source] - source.cost.work
                    latency = larger(latency, (times[source] - 1) * source.cost.latency)
            if feeding:
                own = (times[node] - 1) * (node.cost.latency + node.cost.work)
                yield (
                    node.head + node.cost.work + node.tail,
                    reduce(larger, feeding.values()) + latency + own,
                )

    def _skip_hidden_keys(self, band: Op, steps: Mapping[str, Array]) -> None:
        """Average the tiles of keys over a few evenly spread tiles of queries."""
        queries, length = (int(operand.shape[2]) for operand in band.operands[:2])
        rows = steps.get(self.pipeline.tiling.band_dim or "", np.full(self.rows, queries))
        starts, keys = np.floor(_SAMPLES * np.ceil(queries / rows)) * rows, steps[SUMMED]
        first, stop = visible_keys(band, starts, np.minimum(starts + rows, queries), self.pipeline.capacities)
        covered = np.minimum(np.ceil(stop / keys), length / keys) - np.floor(first / keys)
        self.trips[SUMMED] = np.mean(covered, axis=0)
        for last in self.last.values():
            last[SUMMED] = 1

    def _repeats(self, dims: frozenset[str], order: Sequence[str], last: Mapping[str, Count]) -> Count:
        """How often something that depends on `dims` is done, when it is hoisted as far as it can be.

        A ragged last tile counts as the fraction that it is.
        """
        times: Count = 1
        inside: Count = False
        for dim in reversed(order):
            if dim in dims:
                times, inside = times * (self.trips[dim] - 1 + last[dim]), inside | self.loops[dim]
            elif inside is not False:
                times = times * np.where(inside, self.trips[dim], 1)
        return times
