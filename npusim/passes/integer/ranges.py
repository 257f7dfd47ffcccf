"""The range of each group of tensors, from the values that the float network gives on samples."""

from collections import defaultdict
from collections.abc import Iterable
from math import log

import numpy as np

from npusim.errors import MissingWeights, NpusimError
from npusim.ir import Array, Graph, Value
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.placement import Group, Placement
from npusim.passes.options import Samples, Static

_MASKED = -5000.0  # models write a hidden score as -10000 or less, and real ones come nowhere near
_CANDIDATES = 64  # for each end of a range

Range = tuple[float, float]


class _Tails:
    """The least and the greatest few of all the values that it is shown. Infinities have no say in a range."""

    def __init__(self, name: str, kept: int = 1) -> None:
        self.name, self.kept, self.values = name, kept, np.zeros(0, np.float32)
        self.rounded = 0  # the values that have a rounding error, which 0 does not
        self.least = 0.0  # infinities included

    def add(self, values: Array) -> "_Tails":
        values, kept = values.ravel("K"), self.kept
        ends = values.min(initial=0), values.max(initial=0)
        self.least = min(self.least, float(ends[0]))
        if not np.isfinite(ends).all():
            if np.isnan(values).any():
                raise NpusimError(f"'{self.name}' is NaN on a calibration sample; check the samples")
            values = values[np.isfinite(values)]
        if kept == 1 and values.size:
            values = np.array([values.min(), values.max()])
        else:
            self.rounded += int(np.count_nonzero(values != 0))
        if len(self.values) == 2 * kept:
            values = values[(values < self.values[kept - 1]) | (values > self.values[kept])]
        merged = np.sort(np.concatenate([self.values, values]))
        self.values = np.delete(merged, slice(kept, max(len(merged) - kept, kept)))
        return self

    def extremes(self) -> Range:
        return (float(self.values[0]), float(self.values[-1])) if len(self.values) else (0.0, 0.0)

    def range(self, dropped: int, steps: int, symmetric: bool) -> Range:
        """The ends at which clipping and rounding lose least, of those that leave out `dropped` values or more."""
        if self.kept == 1 or len(self.values) < 2 * self.kept:
            return self.extremes()
        # Each side's candidates as sizes, from the outside in, and what clipping there loses.
        sizes = np.maximum(
            [-self.values[: self.kept], self.values[: self.kept - 1 : -1]], 0, dtype=np.float64
        )
        places = np.arange(1, self.kept + 1)
        clipping = np.cumsum(sizes**2, axis=1) - 2 * sizes * np.cumsum(sizes, axis=1) + places * sizes**2
        tried = np.unique(np.geomspace(dropped + 1, self.kept, _CANDIDATES).round().astype(int)) - 1
        below, above = sizes[0, tried, None], sizes[1, tried]
        widths = 2 * np.maximum(below, above) if symmetric else below + above
        losses = clipping[0, tried, None] + clipping[1, tried] + self.rounded * (widths / steps) ** 2 / 12
        low, high = np.unravel_index(np.argmin(losses), losses.shape)
        # In a tensor that is nearly all zeros, the few other values are no outliers.
        return (-float(below[low, 0]), float(above[high])) if widths[low, high] else self.extremes()


def _uncalibrated() -> Array:
    raise MissingWeights(
        "a statically quantised network takes its scales from samples, and npusim does not guess them; give "
        "--calibration FILE.npz (in Python, calibration=[inputs, ...]), or use `estimate`, which needs none"
    )


def _hull(*ranges: Iterable[float]) -> Range:
    lows, highs = zip(*ranges)
    return min(lows), max(highs)


def constant_range(x: Value) -> Lazy:
    recipe = x.recipe
    assert recipe is not None
    return Lazy(lambda: _Tails(x.name).add(recipe.array()).extremes(), shape=(2,))


def find_ranges(placement: Placement, static: Static, samples: Samples | None) -> dict[Group, Lazy]:
    """The low and the high end of each group that a quantiser uses. Without samples they cannot be read."""
    groups = dict.fromkeys(placement.groups[x] for _, x in placement.reads)
    if samples is None:
        return dict.fromkeys(groups, Lazy(_uncalibrated, shape=(2,)))
    watched = [x for group in groups for x in group.members if x.recipe is None]
    seen, floors, peaks = _observe(placement, watched, static, samples)

    # Where hidden scores lie in each group. A mask that is subtracted has them at its high end.
    lows, highs = defaultdict[Group, list[float]](list), defaultdict[Group, list[float]](list)
    for logits, parts in placement.scores.items():
        # A score this far below its row's greatest has no weight, so a hidden one need go no lower.
        low = peaks[logits] - log(max(logits.shape)) - log(2**static.codes.bits) - 1
        reach = 1.5 * (low - seen[logits][1])
        own = {part.value for part in parts}
        for x, gain, may_hide in parts:
            if x not in seen:  # it stays wide
                continue
            group = placement.groups[x]
            if may_hide or (floors[x] * gain < reach and own.issuperset(group.members)):
                end = low if group is placement.groups[logits] else reach / gain
                (lows if gain > 0 else highs)[group].append(end)

    def of_group(group: Group) -> Lazy:
        parts = [constant_range(x) if x.recipe else Lazy.of(np.array(seen[x])) for x in group.members]
        whole = Lazy(_hull, *parts)
        return Lazy(
            lambda ends: (min(lows[group], default=ends[0]), max(highs[group], default=ends[1])), whole
        )

    return {group: of_group(group) for group in groups}


def _observe(
    placement: Placement, watched: list[Value], static: Static, samples: Samples
) -> tuple[dict[Value, Range], dict[Value, float], dict[Value, float]]:
    """Each tensor's range and least value, and for scores the lowest peak of a row that is not all hidden."""
    graph = placement.graph
    # A result is taken whole: its greatest values are its answer.
    whole, count = {placement.groups.get(x) for x in graph.outputs.values()}, samples.count(graph)
    sizes = {x: 0 if placement.groups[x] in whole else x.type.size * count for x in watched}
    (least, most), steps = static.outliers, 2**static.codes.bits - 1
    tails = {x: _Tails(x.name, int(most * size) + 1) for x, size in sizes.items()}
    peaks = {x: _Tails(x.name) for x in placement.scores}
    probe = Graph(graph.inputs, graph.ops, {str(index): x for index, x in enumerate(watched)})
    for outputs in samples.run(probe):
        for x, values in zip(watched, outputs.values()):
            tails[x].add(values)
            if x in peaks:
                rows = values.max(axis=placement.softmax_axis(x))
                peaks[x].add(rows[rows > _MASKED])
    ranges = {
        x: tails[x].range(int(least * size), steps, placement.is_symmetric(placement.groups[x], static))
        for x, size in sizes.items()
    }
    floors = {x: each.least for x, each in tails.items()}
    return ranges, floors, {x: each.extremes()[0] for x, each in peaks.items()}
