"""What matmul and convolution share: their kernels, and how a product is cut into chunks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import Array, Held, Op, Value
from npusim.kernels import matmul_float
from npusim.kernels.isa import current_isa
from npusim.kernels.jit import Kernel
from npusim.kernels.panels import STRIP
from npusim.runtime.panels import Matrices, Panels, pack
from npusim.runtime.plan import Plan
from npusim.runtime.steps import nest_of
from npusim.runtime.views import Axis
from npusim.runtime.words import Word, ceil_div, maximum, minimum

_LEFT_BYTES = 192 << 10  # of a block's rows, which every panel reads again from the second-level cache
_SUMS = 24 << 10  # accumulators in a block
_MOST_ROWS = 144
_LEAST_WORK = 48 << 10  # multiply-adds: a chunk with fewer is not worth a thread's while


class Multiplier(NamedTuple):
    """A matrix kernel, with its right-hand operand and the arguments that are its own."""

    kernel: Kernel
    panels: Panels
    arguments: dict[str, Any]
    height: int = matmul_float.HEIGHTS[0]  # of its tallest tile
    row_bytes: int = 4 * matmul_float.DEPTH_BLOCK  # how much of each row it goes over at a time
    scratch: int = 0


class Rows(NamedTuple):
    """The left matrix. Row `i` lies `i * stride` bytes from `address`, or else as far as `table` says."""

    address: Word
    capacity: int
    valid: Word
    stride: int
    table: Word = 0


def multiply(
    plan: Plan,
    op: Op,
    multiplier: Multiplier,
    batch: Sequence[Axis],
    rows: Rows,
    columns: Word,
    depth: int,
    order: Sequence[int],
) -> None:
    """Adds the step. `batch` has strides in both matrices, then in the result's rows and columns.

    The kernel sees the result, and any start, transposed by `order`.
    """
    start = plan.arranged(plan.view(op.operands[-1]).transpose(order)).address if op.attrs["resume"] else 0
    epilogue = plan.epilogue(op.result, order=order)
    panels = multiplier.panels
    loops, matrices = nest_of(batch, [rows.address, panels.matrices.address, 0, 0])
    height, strip = multiplier.height, STRIP * current_isa().lanes

    most_rows = min(_MOST_ROWS, rows.capacity, max(4 * height, _LEFT_BYTES // max(1, multiplier.row_bytes)))
    most_rows = max(1, -(-most_rows // height)) * height
    count = maximum(rows.valid, 1)
    block_rows = ceil_div(count, ceil_div(count, most_rows) * height) * height
    down = matrices * ceil_div(rows.valid, block_rows)

    # Cut the columns finely enough to keep all threads busy to the end, if there is work enough.
    strips = ceil_div(columns, strip)
    balanced = strips * down // maximum(plan.threads * 12 - 12, 1)
    least = ceil_div(_LEAST_WORK, minimum(count, block_rows) * max(1, strip * depth))
    widest = minimum(maximum(balanced, least), _SUMS // strip // block_rows)
    across = ceil_div(strips, widest)
    block_columns = ceil_div(strips, maximum(across, 1)) * strip

    product = (
        *(loops, rows.stride, rows.table, panels.panel_bytes, rows.valid, columns),
        *(block_rows, block_columns, start, int(op.result.shape[order[-1]]), epilogue.address),
    )
    scratch = 4 * _SUMS + multiplier.scratch
    plan.call(multiplier.kernel, down * across, scratch, product=product, **multiplier.arguments)


def lookup(plan: Plan, array: Array) -> Word:
    """The address of a table that the lowering has worked out."""
    key = ("lookup", array.dtype, array.tobytes())
    if key not in plan.memo:
        recipe = Held(array)
        plan.memo[key] = plan.view(Value(recipe.type, "table", recipe=recipe)).address
    address: Word = plan.memo[key]
    return address


def float_multiplier(plan: Plan, op: Op, right: Matrices, depth: Word, places: Array) -> Multiplier:
    """`places` says where in a row each k lies, in elements."""
    return Multiplier(
        matmul_float.float_matmul(right.type.dtype.value, op.attrs["acc"].value),
        pack(plan, right),
        {"depth": depth, "places": lookup(plan, places.astype(np.int32))},
    )
