"""A quick forecast of every candidate's cycles, from timing's own prices.

It is the first piece's way through the pipeline, plus the slowest resource's work on all the
others. It only ranks candidates: no report holds a forecast.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, Value
from npusim.ops.cuts import SUMMED
from npusim.schedule.candidates import Candidates, grains
from npusim.schedule.routines import commands, memory_of, slot_bytes
from npusim.timing.counts import Count, larger, tile_shape
from npusim.timing.prices import Prices


class Variant(NamedTuple):
    """A loop order and a number of buffers, applied to every candidate."""

    order: tuple[str, ...]
    buffers: int
    cycles: Array
    needs: dict[str, Count]
    """Bytes, by memory."""


class Forecast:
    """Every count here is for the busiest core, and has one entry for each candidate."""

    def __init__(self, prices: Prices, table: Candidates) -> None:
        self.task, self.target, self.pipeline = prices.task, prices.target, prices.pipeline
        cuts, steps = self.pipeline.cuts, table.steps
        self.rows = len(next(iter(steps.values()), [0]))

        @cache
        def shape_of(value: Value) -> list[Count]:
            return tile_shape(cuts, value, steps)

        cores = prod(table.cores.values())
        self.priced = [(command, prices.price(command, shape_of, cores)) for command in commands(self.task)]
        self.slots = {
            x: slot_bytes(self.pipeline, x, steps, self.target) for x in self.pipeline.values.values()
        }
        self.trips: dict[str, Count] = {}
        self.full_trips: dict[str, Count] = {}
        """The trips, with a ragged last one counted as the fraction that it is."""
        for name, grain in grains(cuts, self.target).items():
            size, step = int(cuts.dims[name].size), steps[name]
            pieces = np.ceil(size / step)
            self.trips[name] = np.ceil(pieces / table.cores[name])
            has_last = (self.trips[name] - 1) * table.cores[name] == pieces - 1
            last = np.ceil((size - (pieces - 1) * step) / grain) / np.ceil(step / grain)
            self.full_trips[name] = self.trips[name] - has_last * (1 - last)
        if cuts.banded:
            self._skip_hidden_keys(steps[cuts.banded], steps[SUMMED])

    def variants(self, order: tuple[str, ...], buffers: Sequence[int]) -> Iterator[Variant]:
        @cache
        def repeats(dims: frozenset[str]) -> Count:
            return self._repeats(dims, order)

        rest = [repeats(command.dims(self.pipeline)) - 1 for command, _ in self.priced]
        first, busiest, in_turn = self._first(), self._busiest(rest), self._in_turn(rest)
        once: dict[str, Count] = defaultdict(int)
        again: dict[str, Count] = defaultdict(int)
        for value, size in self.slots.items():
            memory = memory_of(self.pipeline, value, self.target)
            once[memory] = once[memory] + size
            again[memory] = again[memory] + size * (repeats(self.pipeline.filled_by(value)) > 1)
        for count in buffers:
            cycles = np.full(self.rows, first + larger(busiest, in_turn / count), float)
            yield Variant(
                order, count, cycles, {name: once[name] + (count - 1) * again[name] for name in once}
            )

    def _skip_hidden_keys(self, rows: Array, keys: Array) -> None:
        cuts = self.pipeline.cuts
        assert cuts.anchor and cuts.banded
        queries, length = (int(cuts.dims[dim].size) for dim in (cuts.banded, SUMMED))
        seen = length - (queries - rows) / 2 * cuts.anchor.attrs["causal"]
        if window := cuts.anchor.attrs["window"]:
            seen = np.minimum(seen, window + rows)
        # A piece of keys that is only partly visible is still computed in full.
        trips = (seen + np.maximum(keys - rows, 0) / 2) / keys
        self.full_trips[SUMMED] = np.clip(trips, 1 + (keys < length) / 100, self.full_trips[SUMMED])
        self.trips[SUMMED] = self.full_trips[SUMMED]

    def _repeats(self, dims: frozenset[str], order: Sequence[str]) -> Count:
        """How often something that depends on `dims` is done, when it is hoisted as far as it can be."""
        times: Count = 1
        inside: Count = False
        for dim in reversed(order):
            if dim in dims:
                times, inside = times * self.full_trips[dim], inside | (self.trips[dim] > 1)
            elif inside is not False:
                times = times * np.where(inside, self.trips[dim], 1)
        return times

    def _first(self) -> Count:
        return self.target.launch_cycles + sum(self._phases([1] * len(self.priced)))

    def _in_turn(self, rest: Sequence[Count]) -> Count:
        """With one slot between them, two neighbouring phases cannot overlap."""
        return reduce(larger, (one + other for one, other in pairwise(self._phases(rest))))

    def _phases(self, counts: Sequence[Count]) -> list[Count]:
        """The time of all loads, of each stage, and of all stores, when each runs so many times."""
        latency: Count = 0
        loads: dict[bool, Count] = {False: 0, True: 0}  # copies on chip run beside those from DRAM
        stages, stores = [], 0
        for (command, price), times in zip(self.priced, counts):
            if command.verb == "run":
                stages.append(times * price.work)
            elif command.verb == "store":
                stores = stores + times * (price.latency + price.work)
            else:
                on_chip = self.task.storage[command.subject].on_chip
                loads[on_chip] = loads[on_chip] + times * price.work
                latency = larger(latency, times * price.latency)
        return [latency + larger(*loads.values()), *stages, stores]

    def _busiest(self, rest: Sequence[Count]) -> Count:
        busy: dict[str, Count] = defaultdict(int)
        for (command, price), times in zip(self.priced, rest):
            queue = command.queue(self.pipeline)
            busy[queue] = busy[queue] + times * (price.gap + price.work)
            if queue != "vector":
                shared, cycles = ("vector", price.vector) if queue == "matrix" else ("port", price.port)
                busy[shared] = busy[shared] + times * cycles
        return reduce(larger, busy.values())
