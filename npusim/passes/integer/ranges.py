"""The range of each group of tensors, from the values that the float network gives on samples."""

from collections.abc import Iterable
from math import log

import numpy as np

from npusim.errors import MissingWeights, NpusimError
from npusim.ir import Array, Graph, Value
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.placement import Group, Placement
from npusim.passes.options import Samples, Static

_MASKED = -5000.0  # models write a hidden score as -10000 or less, and real ones come nowhere near

Range = tuple[float, float]


class _Tails:
    """The least and the greatest few of all the values that it is shown. Infinities have no say in a range."""

    def __init__(self, name: str, dropped: int = 0) -> None:
        self.name, self.kept, self.values = name, dropped + 1, np.zeros(0, np.float32)

    def add(self, values: Array) -> "_Tails":
        values, kept = values.ravel("K"), self.kept
        if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            if np.isnan(values).any():
                raise NpusimError(f"'{self.name}' is NaN on a calibration sample; check the samples")
            values = values[np.isfinite(values)]
        if kept == 1 and values.size:
            values = np.array([values.min(), values.max()])
        elif len(self.values) == 2 * kept:
            values = values[(values < self.values[kept - 1]) | (values > self.values[kept])]
        merged = np.sort(np.concatenate([self.values, values]))
        self.values = np.delete(merged, slice(kept, max(len(merged) - kept, kept)))
        return self

    def range(self) -> Range:
        values = self.values.tolist() or [0.0]
        inner = min(self.kept, len(values))
        # In a tensor that is nearly all zeros, the few other values are no outliers.
        low, high = values[inner - 1], values[-inner]
        return (low, high) if low < high else (values[0], values[-1])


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
    return Lazy(lambda: _Tails(x.name).add(recipe.array()).range(), shape=(2,))


def find_ranges(placement: Placement, static: Static, samples: Samples | None) -> dict[Group, Lazy]:
    """The low and the high end of each group that a quantiser uses. Without samples they cannot be read."""
    groups = dict.fromkeys(placement.groups[x] for _, x in placement.reads)
    if samples is None:
        return dict.fromkeys(groups, Lazy(_uncalibrated, shape=(2,)))
    watched = [x for group in groups for x in group.members if x.recipe is None]
    seen, peaks = _observe(placement, watched, static, samples)

    masked: dict[Group, float] = {}
    for logits, masks in placement.masks.items():
        # A score this far below its row's greatest has no weight, so a hidden one need go no lower.
        low = peaks[logits] - log(max(logits.shape)) - log(2**static.codes.bits) - 1
        reach = 1.5 * (low - seen[logits][1])
        for x, end in ((logits, low), *((mask, reach) for mask in masks)):
            masked[placement.groups[x]] = min(end, masked.get(placement.groups[x], end))

    def of_group(group: Group) -> Lazy:
        parts = [constant_range(x) if x.recipe else Lazy.of(np.array(seen[x])) for x in group.members]
        whole = Lazy(_hull, *parts)
        return Lazy(lambda ends: (masked[group], ends[1]), whole) if group in masked else whole

    return {group: of_group(group) for group in groups}


def _observe(
    placement: Placement, watched: list[Value], static: Static, samples: Samples
) -> tuple[dict[Value, Range], dict[Value, float]]:
    """Each tensor's range, and for masked scores the lowest peak of a row that is not all hidden."""
    graph = placement.graph
    # A result is taken whole: its greatest values are its answer.
    whole = {placement.groups.get(x) for x in graph.outputs.values()}
    count = samples.count(graph)
    tails = {
        x: _Tails(x.name, 0 if placement.groups[x] in whole else int(static.outliers * x.type.size * count))
        for x in watched
    }
    peaks = {x: _Tails(x.name) for x in placement.masks}
    probe = Graph(graph.inputs, graph.ops, {str(index): x for index, x in enumerate(watched)})
    for outputs in samples.run(probe):
        for x, values in zip(watched, outputs.values()):
            tails[x].add(values)
            if x in peaks:
                rows = values.max(axis=placement.softmax_axis(x))
                peaks[x].add(rows[rows > _MASKED])
    return {x: each.range() for x, each in tails.items()}, {x: each.range()[0] for x, each in peaks.items()}
