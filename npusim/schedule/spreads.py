"""The ways to deal an op out to cores that are worth a look.

They are picked by cost from all that the cores allow. More cores only add to that choice, so they are
never slower.
"""

from collections.abc import Mapping
from functools import cache, reduce
from math import inf, prod

import numpy as np

from npusim.ir import Array, Extent
from npusim.ops.tiling import SUMMED
from npusim.tiles.tasks import Storage
from npusim.timing.costs import Boxes, CostModel
from npusim.timing.counts import Count, larger, tile_shape

_MAX_DIMS = 3
_HOPELESS = 1.4  # times the best score
_MAX_COUNTS = 48  # along one dimension
_EXTENT_TAX = 1.02  # an extent may turn out short at run time, and would then leave cores idle


def spreads(
    model: CostModel, units: Mapping[str, int], grains: Mapping[str, int], most: int
) -> list[dict[str, int]]:
    """For each way, the cores along each dimension. A core's share is a multiple of that dimension's unit.

    For every guess at where the tensors will be, the best along each set of dimensions competes for `most` places.
    """
    dims, cores = model.pipeline.tiling.dims, model.target.cores
    names = sorted(dims.keys() - {SUMMED}, key=lambda name: (-int(dims[name].size) / grains[name], name))
    if cores == 1 or not names:
        return [{}]
    table = np.ones((1, 0))
    for name in names[:_MAX_DIMS]:
        counts = _counts(-(-int(dims[name].size) // units[name]), cores)
        rows, columns = np.nonzero(table.prod(axis=1)[:, None] * counts <= cores)
        table = np.column_stack([table[rows], counts[columns]])
    along = dict(zip(names, table.T))
    shares = {
        name: np.minimum(
            np.ceil(int(dims[name].size) / units[name] / count) * units[name], int(dims[name].size)
        )
        for name, count in along.items()
    }
    tax = prod(
        np.where(count > 1, _EXTENT_TAX, 1)
        for name, count in along.items()
        if isinstance(dims[name].size, Extent)
    )
    kinds, losses = (table > 1) @ 2 ** np.arange(len(along)), dict[int, float]()
    for score in _scores(model, along, shares):
        ranked = np.argsort(taxed := score * tax, kind="stable")
        for row in ranked[np.unique(kinds[ranked], return_index=True)[1]].tolist():
            losses[row] = min(losses.get(row, inf), (taxed[row] + 1) / (taxed[ranked[0]] + 1))
    best = [row for row in sorted(losses, key=losses.__getitem__)[:most] if losses[row] <= _HOPELESS]
    return [{name: int(count[row]) for name, count in along.items()} for row in best]


def _counts(blocks: int, cores: int) -> Array:
    """The numbers of cores of which each shortens the longest share."""
    wanted = np.arange(1, min(blocks, cores) + 1)
    counts: Array = np.unique(np.ceil(blocks / np.ceil(blocks / wanted)))
    if len(counts) <= _MAX_COUNTS:
        return counts
    return counts.take(np.unique(np.geomspace(1, len(counts), _MAX_COUNTS).round().astype(int) - 1))


def _scores(model: CostModel, along: Mapping[str, Array], shares: Mapping[str, Array]) -> list[Count]:
    """The time if each core's share were one tile: with no tensor off chip, with weights alone, and with all."""
    pipeline, target = model.pipeline, model.target
    shape_of = cache(lambda value: tile_shape(pipeline.tiling, value, shares))
    computing = sum(model.run(stage, shape_of).work for stage in pipeline.stages.values())
    moving: dict[bool, Count] = {False: 0, True: 0}
    buffered: Count = 0
    for value in (x for x in pipeline.values.values() if x in (*pipeline.operands, *pipeline.results)):
        own, constant = pipeline.tiling.dims_of(value), value in pipeline.constants
        distinct = prod(int(pipeline.tiling.dims[name].size) / shares[name] for name in along if name in own)
        cores = prod((count for name, count in along.items() if name not in own), start=distinct)
        boxes = [Boxes(shape_of(value), distinct, cores)]
        cost = model.transfer("load", value, Storage("dram", constant, None), boxes, target.dma.multicast)
        moving[constant], buffered = moving[constant] + cost.work, buffered + cost.buffer_bytes / cores
    # Of equal times, the smaller operands for each core win: they are read again less often when memory is short.
    slim = 1 + 0.01 * np.log(buffered + 1) + np.zeros_like(next(iter(along.values())))
    both = moving[True] + moving[False]
    return [
        slim * (reduce(larger, times) + 0.05 * both)
        for times in ([computing], [computing, moving[True]], [computing, both])
    ]
