"""Choosing a plan: a quick forecast ranks all candidates, and events decide among the best."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from math import inf, prod
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, Value
from npusim.ops.cuts import SUMMED
from npusim.schedule.candidates import Candidates, candidates, grains, orders
from npusim.schedule.plans import Cut, Pin, Plan
from npusim.schedule.routines import build_routine, commands, memory_of, needs, slot_bytes
from npusim.tiles import Routine
from npusim.timing.counts import Count, larger, tile_shape
from npusim.timing.events import Timer
from npusim.timing.prices import Price, Prices

_MAX_TIMED = 12
_GOOD_ENOUGH = 0.99  # stop timing when no forecast is below this share of the best time
_PIECE_TAX = 0.0006  # for each doubling of the pieces: of two equal plans, take the shorter program
_ROOMY = 8  # a memory of this many array-sized pieces has no use for smaller ones


class Choice(NamedTuple):
    routine: Routine
    cycles: int


class _Variant(NamedTuple):
    """A loop order and a number of buffers, applied to every candidate."""

    order: tuple[str, ...]
    buffers: int
    cycles: Array
    needs: dict[str, Count]


class Search:
    """The plans for one task. It can be asked for the best one within any room."""

    def __init__(self, prices: Prices, pin: Pin) -> None:
        self.prices, self.pin, self.task, self.target = prices, pin, prices.task, prices.target
        self.cuts = prices.pipeline.cuts
        self._extents = {name: int(extent) for name, extent in self.cuts.graph.extents.items()}
        self._timed: dict[Plan, Choice] = {}

    def best(self, room: int) -> Choice | None:
        """None if nothing fits `room` bytes of scratchpad."""
        best = None
        for count, (forecast, plan) in enumerate(self._ranked(room)):
            if best and (forecast >= _GOOD_ENOUGH * best.cycles or count >= _MAX_TIMED):
                break
            if plan not in self._timed:
                routine = build_routine(self.task, plan, self.target)
                self._timed[plan] = Choice(
                    routine, Timer(self.prices, routine, self._extents).outcome().cycles
                )
            if not best or self._timed[plan].cycles < best.cycles:
                best = self._timed[plan]
        return best

    def _ranked(self, room: int) -> Iterator[tuple[float, Plan]]:
        limits = {"scratchpad": room, "accumulator": self.target.accumulator.bytes}
        table, variants = self._forecasts
        scores = np.stack([variant.cycles for variant in variants])
        for score, variant in zip(scores, variants):
            for memory, need in variant.needs.items():
                score[np.broadcast_to(need > limits[memory], score.shape)] = inf
        taxed = (scores * self._tax).ravel()
        seen = set()
        for _ in range(8 * _MAX_TIMED):
            index = int(taxed.argmin())
            if taxed[index] == inf:
                return
            taxed[index] = inf
            which, row = divmod(index, scores.shape[1])
            if (plan := self._plan(table, variants[which], row)) not in seen:
                seen.add(plan)
                yield scores[which, row], plan

    def _plan(self, table: Candidates, variant: _Variant, row: int) -> Plan:
        sizes = {dim: int(self.cuts.dims[dim].size) for dim in variant.order}
        cuts = [Cut(dim, int(table.steps[dim][row]), int(table.cores[dim][row])) for dim in variant.order]
        # A loop that each core passes through once goes outside, so that it repeats no load.
        once = [cut for cut in cuts if cut.step < sizes[cut.dim] <= cut.step * cut.cores]
        repeated = [cut for cut in cuts if cut.step * cut.cores < sizes[cut.dim]]
        return Plan((*sorted(once), *repeated), variant.buffers if repeated else 1)

    @cached_property
    def _tax(self) -> Count:
        steps = self._forecasts[0].steps
        return 1 + _PIECE_TAX * sum(
            np.log2(int(dim.size) / steps[name]) for name, dim in self.cuts.dims.items()
        )

    @cached_property
    def _forecasts(self) -> tuple[Candidates, list[_Variant]]:
        grain = {
            dim: min(size, int(self.cuts.dims[dim].size))
            for dim, size in grains(self.cuts, self.target).items()
        }
        fine = any(
            _ROOMY * need > getattr(self.target, memory).bytes
            for memory, need in needs(self.task.pipeline, grain, self.target).items()
        )
        table = candidates(self.cuts, self.pin, self.target, fine)
        return table, list(
            _Forecast(self.prices, table).variants(orders(self.cuts, self.pin), self.pin.buffers)
        )


class _Forecast:
    """The cycles of the busiest core, as the first piece's way through the pipeline plus the
    slowest resource's work on all the others. Prices are timing's own, for every row at once."""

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

    def _skip_hidden_keys(self, rows: Array, keys: Array) -> None:
        cuts = self.pipeline.cuts
        assert cuts.anchor and cuts.banded
        queries, length = (int(cuts.dims[dim].size) for dim in (cuts.banded, SUMMED))
        seen = length - (queries - rows) / 2 * cuts.anchor.attrs["causal"]
        if window := cuts.anchor.attrs["window"]:
            seen = np.minimum(seen, window + rows)
        trips = np.clip((seen + np.maximum(keys - rows, 0) / 2) / keys, 1, self.full_trips[SUMMED])
        self.trips[SUMMED], self.full_trips[SUMMED] = (
            np.where(keys < length, np.maximum(trips, 1.01), 1),
            trips,
        )

    def variants(self, orders: Sequence[tuple[str, ...]], buffers: int | None) -> Iterator[_Variant]:
        for order in orders:
            repeats = cache(lambda dims, order=order: self._repeats(dims, order))
            rest = [repeats(command.dims(self.pipeline)) - 1 for command, _ in self.priced]
            first, busiest, serial = self._times(rest)
            once, again = self._needs({x: repeats(self.pipeline.cuts.dims_of(x)) > 1 for x in self.slots})
            for count in (buffers,) if buffers else (2, 1):
                cycles = np.full(self.rows, first + larger(busiest, serial / count), float)
                total = {memory: once[memory] + (count - 1) * again[memory] for memory in once}
                yield _Variant(order, count, cycles, total)

    def _repeats(self, dims: frozenset[str], order: Sequence[str]) -> Count:
        """How often a core does something that depends on `dims`, hoisted as far as it can be."""
        times: Count = 1
        inside: Count = False
        for dim in reversed(order):
            if dim in dims:
                times, inside = times * self.full_trips[dim], inside | (self.trips[dim] > 1)
            elif inside is not False:
                times = times * np.where(inside, self.trips[dim], 1)
        return times

    def _needs(self, refilled: dict[Value, Count]) -> tuple[dict[str, Count], dict[str, Count]]:
        """By memory: the bytes of one slot for each buffer, and for each that is filled again."""
        once: dict[str, Count] = defaultdict(int)
        again: dict[str, Count] = defaultdict(int)
        for value, size in self.slots.items():
            memory = memory_of(self.pipeline, value, self.target)
            once[memory] = once[memory] + size
            again[memory] = again[memory] + size * refilled[value]
        return once, again

    def _times(self, rest: Sequence[Count]) -> tuple[Count, Count, Count]:
        """The first piece's time, the slowest resource's for the rest, and that without overlap."""
        first: dict[str, Count] = defaultdict(int)
        later: dict[str, Count] = defaultdict(int)
        latency: Count = 0
        waits: Count = 0
        for (command, price), times in zip(self.priced, rest):
            queue = command.queue(self.pipeline)
            for resource, cycles in _uses(queue, price):
                later[resource] = later[resource] + times * cycles
            if queue in ("fetch", "load"):
                latency, waits = max(latency, price.latency), larger(waits, times * price.latency)
                way = "port" if price.onchip_bytes is _NONE else "copy"
                first[way] = first[way] + price.work
                later[f"in {way}"] = later[f"in {way}"] + times * price.work
            else:
                first["rest"] = first["rest"] + price.latency + price.work
                later[f"all {queue}"] = later[f"all {queue}"] + times * (price.latency + price.work)
        loads = larger(later.pop("in port", 0), later.pop("in copy", 0)) + waits
        matrix, vector, stores = (later.pop(f"all {queue}", 0) for queue in ("matrix", "vector", "store"))
        head, tail = (matrix, vector) if self.pipeline.cuts.matrix_ops else (vector, vector)
        serial = larger(
            larger(loads + head, tail + stores), matrix + larger(vector, stores * (tail is _NONE))
        )
        busiest: Count = 0
        for cycles in later.values():
            busiest = larger(busiest, cycles)
        start = self.target.launch_cycles + latency + larger(first["port"], first["copy"])
        return start + first["rest"], busiest, serial


_NONE = Price().port


def _uses(queue: str, price: Price) -> Iterator[tuple[str, Count]]:
    yield queue, price.gap + price.work
    if price.port is not _NONE:
        yield "port", price.port
    if queue == "matrix":
        yield "vector", price.vector
