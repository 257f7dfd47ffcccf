"""The tilings worth a look, as a table with one row for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import Array
from npusim.ops.tiling import SUMMED, Dim, Tiling
from npusim.schedule.plans import Pin
from npusim.schedule.spreads import spreads
from npusim.target import Target
from npusim.timing.costs import CostModel

_LEAST_STEP = 16  # of a product's rows and sum, unless memory is short or they are hardly longer
_MAX_IN_FAMILY = 160
_FEW_BLOCKS = 8
_EVERY_COUNT_UP_TO = 12  # tiles of a dimension; above that the counts that are tried thin out


class Effort(NamedTuple):
    """How widely each op is searched."""

    tilings: int = 2000
    along_sum: int = 12
    """The most steps that are tried for `k`."""
    spreads: int = 10
    uneven: bool = True
    """Whether tiles need neither fill the array nor come out even among the cores."""

    @classmethod
    def shared_by(cls, distinct_ops: int) -> "Effort":
        """A program of many distinct ops has less time for each, and their errors matter less."""
        return (
            cls()
            if distinct_ops <= 8
            else cls(1000, 8, 6, False)
            if distinct_ops <= 24
            else cls(500, 6, 3, False)
        )


class Candidates(NamedTuple):
    steps: dict[str, Array]
    cores: dict[str, Array]

    @property
    def rows(self) -> int:
        return len(next(iter(self.steps.values()), [0]))


def check_pin(tiling: Tiling, pin: Pin, target: Target) -> None:
    for dim in sorted(pin.dims):
        if dim not in tiling.dims:
            hint = suggest(dim, tiling.dims) if tiling.dims else "it cannot be cut at all"
            raise NpusimError(f"it cannot be cut along '{dim}'; {hint}")
    for dim, step in pin.tile.items():
        tiling.check_step(dim, step)
    if SUMMED in (pin.cores or ()) or SUMMED in pin.order[:-1]:
        raise NpusimError(f"the loop over {SUMMED} is the innermost and runs on one core, to keep the bits")
    if prod((pin.cores or {}).values()) > target.cores:
        raise NpusimError(f"the pin needs more than the target's {target.cores} cores")


def grains(tiling: Tiling, target: Target) -> dict[str, int]:
    """For each dimension, the size below which a tile leaves part of the array idle."""
    grain, matrix = dict.fromkeys(tiling.dims, 1), target.matrix
    for op in tiling.matrix_ops[:1]:
        depth = max(1, int(matrix.rate_of(target.operand_type(op)) * matrix.rows))
        m, n, k = {
            "weight": (matrix.stream_block, matrix.columns, depth),
            "input": (matrix.columns, matrix.stream_block, depth),
            "output": (matrix.rows, matrix.columns, max(1, depth // matrix.rows) * matrix.stream_block),
        }[matrix.dataflow]
        wanted = {"m": m, "n": n, SUMMED: k if op.kind != "attention" else 1}
        wanted |= zip("yx", matrix.position_block)
        if (
            op.kind == "conv"
            and op.attrs["groups"] > 1
            and not (matrix.packs_groups or matrix.depthwise_efficiency)
        ):
            del wanted["n"]
        grain |= {dim: size for dim, size in wanted.items() if dim in grain}
    return {name: lcm(dim.unit, grain[name]) for name, dim in tiling.dims.items()}


def orders(tiling: Tiling, pin: Pin, target: Target) -> list[tuple[str, ...]]:
    """Loop orders that differ in which operand of the product stays while the other one changes."""
    families = [family for family in _families(tiling) if family != [SUMMED]]
    if tiling.matrix_ops and len(families) > 2:  # batches of both operands gain nothing from being inside
        found = [(families[0], *rest) for rest in permutations(families[1:])]
    else:
        found = list(permutations(families))
    first = ("n",) if _positions_first(tiling, target) else ()
    outer = [dim for dim in dict.fromkeys((*pin.order, *first)) if dim != SUMMED]
    summed = [SUMMED] * (SUMMED in tiling.dims)
    flat = ([dim for family in order for dim in family if dim not in outer] for order in found)
    return list(dict.fromkeys((*outer, *rest, *summed) for rest in flat))


def candidates(model: CostModel, pin: Pin, effort: Effort, cramped: bool) -> Candidates:
    """With `cramped`, tiles may be far smaller than the array."""
    tiling, target = model.pipeline.tiling, model.target
    grain = {name: lcm(size, tiling.dims[name].shared) for name, size in grains(tiling, target).items()}
    pinned = {name: min(step, int(tiling.dims[name].size)) for name, step in pin.tile.items()}
    if not grain:
        return Candidates({}, {})
    units = {name: dim.unit for name, dim in tiling.dims.items()} | pinned
    blocks = {name: _ladder(dim, grain[name]) for name, dim in tiling.dims.items()}
    for name in blocks.keys() & {"m", SUMMED} if tiling.matrix_ops else ():
        blocks[name] = [step for step in blocks[name] if step >= min(_LEAST_STEP, blocks[name][-1] / 16)]
    ladders = [blocks]
    if cramped or effort.uneven:
        ladders.append({name: _fine_ladder(dim, grain[name], cramped) for name, dim in tiling.dims.items()})
    smallest = np.array([[min(units[name], int(dim.size))] for name, dim in tiling.dims.items()], float)
    base = np.hstack(
        [*(_tilings(tiling, x | {y: [pinned[y]] for y in pinned}, target, effort) for x in ladders), smallest]
    )
    tables = []
    for spread in (
        [pin.cores] if pin.cores is not None else spreads(model, units, grain | pinned, effort.spreads)
    ):
        for evened in (True, False) if effort.uneven and base.shape[1] <= effort.tilings / 2 else (True,):
            columns = []
            for (name, dim), steps in zip(tiling.dims.items(), base):
                wanted = spread.get(name, 1)
                if evened and wanted > 1 and name not in pinned:
                    steps = _evened(steps, dim, grain[name], wanted)
                tiles = np.ceil(int(dim.size) / steps)
                # A core that would shorten nobody's work is left idle.
                useful = (
                    np.ceil(tiles / np.ceil(tiles / wanted))
                    if pin.cores is None
                    else np.minimum(wanted, tiles)
                )
                columns += [steps, useful]
            tables.append(np.stack(columns))
    table = np.concatenate(tables, axis=1)
    _, distinct = np.unique(np.log(np.arange(len(table)) + np.pi) @ np.sqrt(table), return_index=True)
    table = table[:, np.sort(distinct)]
    return Candidates(dict(zip(tiling.dims, table[0::2])), dict(zip(tiling.dims, table[1::2])))


def _tilings(tiling: Tiling, ladders: dict[str, list[int]], target: Target, effort: Effort) -> Array:
    """A row of steps for each dimension, and a column for each tiling."""
    if _positions_first(tiling, target):
        batch, _, *image = map(int, tiling.matrix_ops[0].result.shape)
        most = max(1, target.policy.conv_positions // (batch * prod(image))) * target.matrix.columns
        ladders["n"] = [step for step in ladders["n"] if step <= most] or ladders["n"][:1]
    families = _families(tiling)
    options = [list(_staircase([ladders[dim] for dim in family])) for family in families]
    counts = [
        min(len(x), effort.along_sum if family == [SUMMED] else _MAX_IN_FAMILY)
        for family, x in zip(families, options)
    ]
    while prod(counts) > effort.tilings:
        counts[counts.index(max(counts))] -= 1
    steps: dict[str, Array] = {}
    for family, option, count, pick in zip(families, options, counts, np.indices(counts)):
        steps |= dict(zip(family, np.array(_thinned(option, count), float)[pick.ravel()].T))
    return np.stack([steps[name] for name in tiling.dims])


def _evened(steps: Array, dim: Dim, grain: int, cores: int) -> Array:
    """The smallest steps that need no more rounds of `cores` tiles than these do."""
    size = int(dim.size)
    share = np.ceil(size / (np.ceil(size / (steps * cores)) * cores))
    block = np.where(share >= grain, grain, dim.unit)
    even = np.minimum(np.ceil(share / block) * block, steps)
    return np.where((even % dim.shared == 0) | (dim.shared % even == 0), even, steps)


def _positions_first(tiling: Tiling, target: Target) -> bool:
    """Whether the target's compiler has a fixed way to tile this op."""
    convolves = any(op.kind == "conv" for op in tiling.matrix_ops)
    return bool(target.policy.conv_positions) and convolves and "n" in tiling.dims


def _families(tiling: Tiling) -> list[list[str]]:
    """Dimensions that play the same part in the product: batches, rows, columns and the sum."""
    operands = [tiling.dims_of(x) for op in tiling.matrix_ops[:1] for x in op.operands[:2]]
    families: dict[tuple[bool, ...], list[str]] = {}
    for dim in tiling.dims:
        families.setdefault((dim == SUMMED, *(dim not in dims for dims in operands)), []).append(dim)
    return [families[part] for part in sorted(families)]


def _ladder(dim: Dim, grain: int) -> list[int]:
    """Steps in whole grains, rising. Each is the smallest that makes its number of tiles, so tiles are even."""
    blocks = -(-int(dim.size) // grain)
    counts = {*range(1, _EVERY_COUNT_UP_TO + 1), blocks}
    counts |= {base << power for base in (2, 3) for power in range(blocks.bit_length())}
    parts = (
        _halvings(dim, grain) if dim.shared > 1 else ()
    )  # a tile may hold part of a run that shares an operand
    return _allowed(dim, {*parts, *(-(-blocks // count) * grain for count in counts)})


def _fine_ladder(dim: Dim, grain: int, cramped: bool) -> list[int]:
    size, steps = int(dim.size), {*_ladder(dim, grain), *(_halvings(dim, grain) if cramped else ())}
    if size <= _FEW_BLOCKS * grain:  # here the first and the last tile decide, and need not fill the array
        steps |= set(range(grain, size, grain))
        steps |= {-(-size // (count * dim.unit)) * dim.unit for count in range(2, _FEW_BLOCKS + 1)}
    return _allowed(dim, steps)


def _halvings(dim: Dim, grain: int) -> list[int]:
    return [dim.unit << power for power in range(grain.bit_length()) if dim.unit << power < grain]


def _allowed(dim: Dim, steps: Iterable[int]) -> list[int]:
    return sorted({min(step, int(dim.size)) for step in steps if dim.allows(step)})


def _staircase(ladders: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """Pieces that grow along the innermost dimension first, which keeps their rows long."""
    steps = [ladder[0] for ladder in ladders]
    yield tuple(steps)
    for index in reversed(range(len(ladders))):
        for step in ladders[index][1:]:
            steps[index] = step
            yield tuple(steps)


def _thinned(options: list[tuple[int, ...]], count: int) -> list[tuple[int, ...]]:
    """At most `count` options, with the first and the last, dropping where neighbours are closest."""
    options, sizes = list(options), list(map(prod, options))
    while len(options) > max(count, 2):
        crowded = min(range(1, len(sizes) - 1), key=lambda index: sizes[index + 1] / sizes[index - 1])
        del options[crowded], sizes[crowded]
    return options
