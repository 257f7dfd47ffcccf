"""The tilings worth a look, as a table with one row for each."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import isqrt, lcm, prod
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import Array, Extent
from npusim.ops.tiling import SUMMED, Dim, Tiling
from npusim.schedule.plans import Pin
from npusim.target import Target

_MAX_TILINGS = 2500
_MAX_IN_FAMILY = 160
_FEW_BLOCKS = 8
_EVERY_COUNT_UP_TO = 12  # tiles of a dimension; above that the counts that are tried thin out


class Candidates(NamedTuple):
    steps: dict[str, Array]
    cores: dict[str, Array]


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


def candidates(tiling: Tiling, pin: Pin, target: Target, fine: bool) -> Candidates:
    """With `fine`, tiles may be smaller than the array."""
    grain = grains(tiling, target)
    ladders = {
        name: [min(pin.tile[name], int(dim.size))]
        if name in pin.tile
        else _ladder(dim, grain[name], target, fine)
        for name, dim in tiling.dims.items()
    }
    if _positions_first(tiling, target):
        batch, _, *image = map(int, tiling.matrix_ops[0].result.shape)
        passes = max(1, target.policy.conv_positions // (batch * prod(image)))
        ladders["n"] = [step for step in ladders["n"] if step <= passes * target.matrix.columns] or ladders[
            "n"
        ][:1]
    families = _families(tiling)
    options = [
        _thinned(list(_staircase([ladders[dim] for dim in family])), _MAX_IN_FAMILY) for family in families
    ]
    while prod(map(len, options)) > _MAX_TILINGS:
        longest = max(range(len(options)), key=lambda index: len(options[index]))
        options[longest] = _thinned(options[longest], len(options[longest]) * 9 // 10)
    spreads = [pin.cores] if pin.cores is not None else _spreads(tiling, grain, target.cores)

    *picks, spread = (index.ravel() for index in np.indices([*map(len, options), len(spreads)]))
    steps, cores = {}, {}
    useful = np.ones(len(spread), bool)
    for family, option, pick in zip(families, options, picks):
        for dim, column in zip(family, np.array(option, float).T):
            steps[dim] = column[pick]
            tiles = np.ceil(int(tiling.dims[dim].size) / steps[dim])
            wanted = np.array([entry.get(dim, 1) for entry in spreads], float)[spread]
            # A core that would shorten nobody's work only takes bandwidth from the others.
            cores[dim] = (
                np.ceil(tiles / np.ceil(tiles / wanted)) if pin.cores is None else np.minimum(wanted, tiles)
            )
            useful &= (wanted == 1) | (tiles > 1) | (pin.cores is not None)
    return Candidates(*({dim: column[useful] for dim, column in side.items()} for side in (steps, cores)))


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


def _ladder(dim: Dim, grain: int, target: Target, fine: bool) -> list[int]:
    """Steps, rising. Each is the smallest that makes its number of tiles, so tiles are even."""
    size, grain = int(dim.size), lcm(grain, dim.shared)
    blocks = -(-size // grain)
    counts = {*range(1, _EVERY_COUNT_UP_TO + 1), blocks}
    counts |= {base << power for base in (2, 3) for power in range(blocks.bit_length())}
    counts |= {count * target.cores for count in counts if count & (count - 1) == 0 or count == 3}
    steps = {dim.unit, *(-(-blocks // count) * grain for count in counts)}
    if blocks <= _FEW_BLOCKS:  # here the first and the last tile decide, and need not fill the array
        steps |= set(range(grain, size, grain))
        steps |= {-(-size // (count * dim.unit)) * dim.unit for count in range(2, _FEW_BLOCKS + 1)}
    if fine or dim.shared > 1 or blocks < target.cores:
        steps |= {dim.unit << power for power in range(grain.bit_length()) if dim.unit << power < grain}
    return sorted({min(step, size) for step in steps if dim.allows(step)})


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


def _spreads(tiling: Tiling, grain: dict[str, int], cores: int) -> list[dict[str, int]]:
    """Ways to deal out work: none, along one dimension, or along two."""
    blocks = {name: -(-dim.size // grain[name]) for name, dim in tiling.dims.items() if name != SUMMED}
    # An extent may turn out short at run time, and would then leave cores idle.
    fixed = [name for name in blocks if not isinstance(tiling.dims[name].size, Extent)]
    usable = fixed if tiling.matrix_ops and any(blocks[name] >= cores for name in fixed) else list(blocks)
    dims = sorted(usable, key=lambda name: -blocks[name])[:3]
    spreads: list[dict[str, int]] = [{}, *({dim: cores} for dim in dims if cores > 1)]
    spreads += [{dim: cores - 1} for dim in dims[:2] if 2 < cores <= _FEW_BLOCKS]  # it may divide more evenly
    root = isqrt(cores)
    factors = [factor for factor in range(2, root + 1) if cores % factor == 0 or factor == root][-2:]
    for first, second in permutations(dims[:2], 2):
        spreads += [{first: factor, second: cores // factor} for factor in factors]
    return [spread for index, spread in enumerate(spreads) if spread not in spreads[:index]]
