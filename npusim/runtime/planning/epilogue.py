"""What becomes of a kernel's raw results: a stage in its tiles, a region after them, or one and then the other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import F32, I32, DType, Op, Value
from npusim.ir.rewrite import number
from npusim.kernels.elementwise.chains import FINISHER
from npusim.kernels.matrix.output_stage import settle
from npusim.runtime.planning.arguments import Argument
from npusim.runtime.planning.output_stage import Requantiser, is_by_column, spread
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.region import Node, Region
from npusim.runtime.planning.selection import Choice, as_chain
from npusim.runtime.planning.views import View, axes_of, host_bytes, merged


class Epilogue(NamedTuple):
    address: Argument  # For `regions.finish`, or 0 if a stage does it all.
    matrices: Sequence[tuple[Argument, int, int]] = ()  # See `Region.matrices`.
    direct: tuple[Argument, int] | None = (
        None  # If it would only store: where to, and the bytes from row to row.
    )
    stage: tuple[Any, ...] = ((0, 0), 0, 0, 0, 0)  # An `OutputStage`.
    float_stage: tuple[Any, ...] = (0,) * 7


def epilogue_of(
    plan: Plan, value: Value, split: int = -1, order: Sequence[int] | None = None, stage: DType | None = None
) -> Epilogue:
    """Rounds a kernel's raw results to `value`, runs its followers, and stores.

    The kernel sees the value transposed by `order`. Its rows are the axes before `split`, counted by
    capacity, and its columns are the rest. A kernel that is offered followers must split at the last axis.
    `stage` is the dtype of the sums that its tiles can finish themselves.
    """
    order = range(value.rank) if order is None else order
    followers, plan.followers = plan.followers, []
    raw, kept = F32 if value.type.is_float else I32, plan.needed_later(followers, value)
    staged = value.dtype is stage and value.type.size > 0
    if staged and raw is F32 and (finished := _finished(plan, value, followers, kept, order)):
        return finished
    choices = plan.choices(followers, kept)
    if staged and value not in kept and (requantiser := Requantiser.find(value, choices, order[-1])):
        return _requantised(plan, requantiser, choices, kept, order)
    region = Region()
    _add(plan, region, choices, {value: region.cast(Node(raw), value.dtype)}, kept, order)
    epilogue = Epilogue(region.epilogue(plan, order, split), region.matrices(order, split))
    if followers or value.dtype is not raw or not (stored := plan.view(value).transpose(order)).is_dense:
        return epilogue
    return epilogue._replace(direct=(stored.address, host_bytes(stored.shape[split:], raw)))


def _add(
    plan: Plan,
    region: Region,
    choices: Sequence[Choice],
    nodes: dict[Value, Node],
    kept: Sequence[Value],
    order: Sequence[int],
) -> None:
    nodes = plan.trace(region, choices, nodes)
    for each in kept:
        region.store(nodes[each], plan.place(each, order))


def _matrix(view: View, order: Sequence[int]) -> tuple[Argument, int] | None:
    """The address and the stride of a tensor whose rows are evenly spaced and have no gaps."""
    *rows, columns = (axis._replace(size=axis.capacity) for axis in axes_of([view.transpose(order)]))
    down = merged(rows)
    dense = columns.capacity == 1 or columns.strides[0] == view.itemsize
    return (view.address, down[0].strides[0] if down else 0) if dense and len(down) <= 1 else None


def _requantised(
    plan: Plan, first: Requantiser, choices: Sequence[Choice], kept: Sequence[Value], order: Sequence[int]
) -> Epilogue:
    codes, rest, region = first.choice.ops[-1].result, [x for x in choices if x is not first.choice], Region()
    _add(plan, region, rest, {codes: Node(codes.dtype)}, kept, order)
    key = ("output stage", first.chain, first.columns, *(x.recipe for x in first.parameters))
    table = plan.weight(max(first.parameters, key=lambda x: x.type.size), key, first.table), first.pitch
    stage = table, settle(first.chain).address, plan.table(table)
    if not rest and codes in kept and (target := _matrix(plan.view(codes), order)):
        return Epilogue(0, stage=(*stage, *target))
    return Epilogue(region.epilogue(plan, order, -1), region.matrices(order, -1), stage=(*stage, 0, 0))


def _finished(
    plan: Plan, sums: Value, followers: Sequence[Op], kept: Sequence[Value], order: Sequence[int]
) -> Epilogue | None:
    """If the followers are just what a `FloatStage` does."""
    choice = as_chain(FINISHER, followers, sums)
    result = followers[-1].result if followers else sums
    if not choice or list(kept) != [result]:
        return None
    _, bias, residual, *limits = choice.operands
    made, (low, high) = {sums, *(op.result for op in followers)}, map(number, limits)
    if residual in made or not is_by_column(bias, order[-1] - sums.rank) or low is None or high is None:
        return None
    if not low < high or high == 0 or (low == 0 and np.signbit(low)):
        return None
    added: tuple[Argument, int] | None = (0, 0)
    if any(residual in op.operands for op in followers):
        added = _matrix(plan.view(residual).broadcast(sums.type.capacity, plan.sizes(sums.shape)), order)
    if not added or not (target := _matrix(plan.place(result, order), order)):
        return None
    columns = sums.type.capacity[order[-1]]
    # A ReLU makes -0 positive. A bias of +0 in place of -0 does that for it.
    zero = np.float32(0.0 if low == 0 else -0.0)
    biases = plan.weight(
        bias, ("bias", columns, low == 0), lambda: np.add(x := spread(bias, columns), zero, out=x)
    )
    return Epilogue(0, [(*added, 4)] if added[1] else [], float_stage=(*target, biases, *added, low, high))
