"""What matmul and convolution share: their kernels, and how a product is cut into chunks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import F32, I32, Array, DType, Held, Op, Value
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix import matmul_float
from npusim.kernels.matrix.panels import STRIP, round_up
from npusim.runtime.lowering.panels import Matrices, Panels, pack
from npusim.runtime.planning.arguments import Argument, ceil_div, maximum, minimum
from npusim.runtime.planning.epilogue import epilogue_of
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import nest_of
from npusim.runtime.planning.views import Axis

_LEFT_BYTES = 192 << 10  # of a block's rows, which every panel reads again from the second-level cache
_SUMS = 24 << 10  # accumulators in a block
_MOST_ROWS = 144
_SHALLOW = 256  # With no more terms in a sum, the time goes into waiting for the tensors of the epilogue.
_CHUNKS = 12  # for each further thread, so that all finish at about the same time
_LEAST_WORK = 48 << 10  # multiply-adds: a chunk with fewer is not worth a thread's while


class Multiplier(NamedTuple):
    """A matrix kernel, with its right-hand operand and the arguments that are its own."""

    kernel: Kernel
    panels: Panels
    arguments: dict[str, Any]
    height: int = matmul_float.HEIGHTS[0]  # of its tallest tile
    row_bytes: int = 1024  # how much of each row it goes over at a time
    scratch: int = 0
    stage: DType | None = None  # the sums that its tiles can finish themselves


class Rows(NamedTuple):
    """The left matrix. Row `i` lies `i * stride` bytes from `address`, or else as far as `table` says."""

    address: Argument
    capacity: int
    valid: Argument
    stride: int
    table: Argument = 0


class Routes(NamedTuple):
    """The tables of an indexed product, and the shape of the blocks that they were made for."""

    blocks: Argument
    results: Argument
    block: tuple[Argument, Argument]


def multiply(
    plan: Plan,
    op: Op,
    multiplier: Multiplier,
    batch: Sequence[Axis],
    rows: Rows,
    columns: Argument,
    depth: int,
    order: Sequence[int],
    routes: Routes | None = None,
) -> None:
    """Adds the step. `batch` has strides in both matrices, then in the result's rows and columns.

    The kernel sees the result, and any start, transposed by `order`.
    """
    start = (
        plan.arranged(plan.view(op.operands[-1]).transpose(order)).address if op.attrs.get("resume") else 0
    )
    epilogue = epilogue_of(
        plan,
        op.result,
        order=order,
        stage=None if routes else multiplier.stage,
    )
    panels = multiplier.panels
    loops, matrices = nest_of(batch, [rows.address, panels.matrices.address, 0, 0])
    block_rows, block_columns = (
        routes.block if routes else block_shape(multiplier, matrices, rows, columns, depth, plan.threads)
    )
    prefetched = [x for x in epilogue.matrices[::-1] if x[2] > 0] if depth <= _SHALLOW and not routes else []
    across = ceil_div(columns, block_columns)
    # Threads are dealt runs of chunks. Groups share the lines of their result, so they stay together.
    abreast = across * (batch[-1].size if batch and batch[-1].strides[3] else 1)
    product = (
        *(loops, rows.stride, rows.table, panels.apart, rows.valid, columns),
        *(block_rows, block_columns, abreast, start, int(op.result.shape[order[-1]]), epilogue.address),
        *[*prefetched, (0, 0, 0), (0, 0, 0)][:2],
        *(routes[:2] if routes else (0, 0)),
    )
    chunks = matrices * ceil_div(rows.valid, block_rows) * across
    weights, scratch = op.operands[1], (5 if multiplier.stage else 4) * _SUMS + multiplier.scratch
    streams = (
        (panels.matrices.address, panels.apart)
        if weights.type.quantised and weights.recipe and not routes
        else None
    )
    stage = {"stage": epilogue.stage if multiplier.stage is I32 else epilogue.float_stage}
    arguments = multiplier.arguments | (stage if multiplier.stage else {})
    plan.call(multiplier.kernel, chunks, scratch, streams, product=product, **arguments)


def block_shape(
    multiplier: Multiplier, matrices: Argument, rows: Rows, columns: Argument, depth: int, threads: Argument
) -> tuple[Argument, Argument]:
    """Blocks of even size, in whole tiles. Rows are cut to fit the cache, and columns to keep threads busy."""
    height, strip = multiplier.height, STRIP * current_isa().lanes
    fitting = max(4 * height, _LEFT_BYTES // max(1, multiplier.row_bytes))
    most_rows = round_up(max(1, min(_MOST_ROWS, rows.capacity, fitting)), height)
    valid, strips = maximum(rows.valid, 1), ceil_div(maximum(columns, 1), strip)
    down = ceil_div(valid, most_rows)
    block_rows = ceil_div(valid, down * height) * height

    balanced = matrices * down * strips // maximum((threads - 1) * _CHUNKS, 1)
    least = ceil_div(_LEAST_WORK, minimum(valid, block_rows) * max(1, strip * depth))
    widest = minimum(maximum(balanced, least), _SUMS // strip // block_rows)
    return block_rows, ceil_div(strips, ceil_div(strips, widest)) * strip


def lookup(plan: Plan, array: Array) -> Argument:
    """The address of a table that the lowering has worked out."""
    key = ("lookup", array.dtype, array.tobytes())
    if key not in plan.memo:
        recipe = Held(array)
        plan.memo[key] = plan.view(Value(recipe.type, "table", recipe=recipe)).address
    address: Argument = plan.memo[key]
    return address


def float_multiplier(plan: Plan, op: Op, right: Matrices, depth: Argument, places: Array) -> Multiplier:
    """`places` says where in a row each k lies, in elements."""
    return Multiplier(
        matmul_float.float_matmul(right.type.dtype.value, op.attrs["acc"].value),
        pack(plan, right),
        {"depth": depth, "places": lookup(plan, places.astype(np.int32))},
        row_bytes=4 * min(len(places), matmul_float.DEPTH_BLOCK),
        stage=F32,
    )
