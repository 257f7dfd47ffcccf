"""How a target runs an indexed product: as a batch of plain ones, each of one expert and some of its rows.

Transfers follow the indices, so the rows, the matrices and the results of those blocks are views. There is room
for the blocks of any routing. Timing has no values, and counts those that the assumed routing fills.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from math import ceil, prod, sqrt
from typing import Any, Literal

import numpy as np

from npusim.ir import Array, Builder, Data, Extent, Graph, Op, Shape, TensorType
from npusim.ir.registry import OpDef, unlisted
from npusim.ops.bounds.walk import moved
from npusim.ops.declare import EXACT, FREE
from npusim.ops.movement import check_indices
from npusim.ops.tiling import valid_size
from npusim.ops.tiling.rules import UNTILED


@lru_cache
def popularity(experts: int, slots: int, skew: float) -> Array:
    """The chance that a token chooses each expert: by Zipf's law, except that none can be more than certain."""
    weights = np.arange(1.0, experts + 1) ** -skew
    for certain in range(min(slots, experts)):
        rest = (slots - certain) * weights[certain:] / weights[certain:].sum()
        if rest[0] <= 1:
            return np.concatenate([np.ones(certain), rest])
    return np.ones(experts)


def expected_experts(experts: int, slots: int, skew: float, tokens: int) -> float:
    """How many distinct experts so many tokens use, if each chooses by itself."""
    return float((1 - (1 - popularity(experts, slots, skew)) ** tokens).sum())


def _routed_type(
    x: TensorType,
    indices: TensorType,
    *,
    part: Literal["rows", "matrices", "results"],
    blocks: Shape,
    experts: int,
    skew: float,
) -> TensorType:
    lead = {"rows": blocks, "matrices": (blocks[0], x.shape[1]), "results": indices.shape}[part]
    return x.with_shape((*lead, x.shape[-1]))


def _routed(op: Op, x: Data, indices: Array) -> Data:
    """One side of the blocks. `indices` has only its valid entries, and the unused places repeat the first."""
    (count, height), experts = map(int, op.attrs["blocks"]), op.attrs["experts"]
    check_indices(op, indices, experts)
    chosen = indices.ravel() % experts
    order, rows = np.argsort(chosen, kind="stable"), np.bincount(chosen, minlength=experts)
    needed = -(-rows // height)
    places = np.empty_like(order)  # of each slot, among the rows of all blocks
    places[order] = (
        np.arange(len(order)) + ((needed.cumsum() - needed) * height - (rows.cumsum() - rows))[chosen[order]]
    )
    if op.attrs["part"] == "results":
        padding = [(0, size - valid) for size, valid in zip(op.operands[1].type.capacity, indices.shape)]
        return x[np.divmod(np.pad(places.reshape(indices.shape), padding), height)]
    slots = np.zeros(count * height, np.int64)
    slots[places] = np.arange(len(places))
    if op.attrs["part"] == "matrices":
        return x[(chosen[slots[::height]],)]
    *token, slot = np.unravel_index(slots.reshape(count, height), indices.shape)
    return x[(*token, slot % x.shape[-2])]


_ROUTED = unlisted(OpDef("routed", "view", "", _routed_type, _routed, EXACT, moved, UNTILED, FREE))


def by_expert(op: Op) -> Graph:
    return _by_expert(tuple(x.type for x in op.operands), tuple(op.attrs.items()))


@lru_cache(maxsize=256)
def _by_expert(types: tuple[TensorType, ...], settings: tuple[tuple[str, Any], ...]) -> Graph:
    b, attrs = Builder(), dict(settings)
    x, w, indices = (b.input(f"in{index}", type.shape, type.element) for index, type in enumerate(types))
    experts, slots, skew = w.shape[0], indices.shape[-1], attrs.pop("skew")
    tokens, blocks = prod(indices.shape[:-1]), (slots, 1)
    if tokens > 1:
        # A block is so tall that even the most popular expert seldom needs two.
        busiest = tokens * popularity(experts, slots, skew)[0]
        height = min(tokens, ceil(busiest + 3 * sqrt(busiest)))
        count, name = (
            min(tokens * slots, experts + tokens * slots // height),
            f"{indices.shape} of {experts} at {skew}",
        )
        blocks = Extent(count, f"blocks for {name}"), Extent(height, f"rows for {name}")
    layout = {"blocks": blocks, "experts": experts, "skew": skew}
    rows = b.emit(_ROUTED, (x, indices), {"part": "rows", **layout}, name="rows").result
    matrices = b.emit(_ROUTED, (w, indices), {"part": "matrices", **layout}, name="matrices").result
    products = b.matmul(rows, matrices, transpose_b=True, **attrs)
    results = b.emit(_ROUTED, (products, indices), {"part": "results", **layout}, name="results").result
    return b.build({"out0": b.concat(results, axis=0)})  # the copy puts them back in the order of the tokens


def routed_views(graph: Graph) -> list[Op]:
    """One view for each routing whose blocks are counted by extents."""
    views = (op for op in graph.ops if op.kind == _ROUTED and isinstance(op.attrs["blocks"][0], Extent))
    return list({op.attrs["blocks"]: op for op in views}.values())


def expected_blocks(views: Iterable[Op], extents: Mapping[str, int], whole: bool) -> dict[str, Any]:
    """The extents of the blocks under the assumed routing. Unless `whole`, the rows are their exact mean."""
    found: dict[str, Any] = {}
    for view in views:
        *tokens, slots = (valid_size(size, extents) for size in view.operands[1].shape)
        (blocks, rows), total = view.attrs["blocks"], prod(tokens) * slots
        used = round(expected_experts(view.attrs["experts"], slots, view.attrs["skew"], prod(tokens)))
        found[blocks.name] = used = max(used, -(-total // rows))
        found[rows.name] = -(-total // used) if whole else Fraction(total, used)
    return found
