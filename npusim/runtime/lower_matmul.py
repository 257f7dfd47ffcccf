"""Matrix products of every kind of operand."""

import numpy as np

from npusim.ir import F32, U8, Op, Value
from npusim.kernels import matmul_float, matmul_integer
from npusim.kernels.isa import current_isa
from npusim.runtime.lower_quantised import packed_rows, weight_layout
from npusim.runtime.panels import matrix_panels
from npusim.runtime.plan import Plan, lowers
from npusim.runtime.products import Bytes, Multiplier, Rows, copy_biased, float_multiplier, multiply
from npusim.runtime.views import Axis, View, axes_of, dense_strides, host_bytes, merged
from npusim.runtime.words import ceil_div


@lowers("matmul")
def matmul(plan: Plan, op: Op) -> None:
    (a, b), small = op.operands[:2], False
    if a.type.quantised:
        left, multiplier = _quantised(plan, op)
    elif b.type.quantised:
        left, multiplier = _weight_only(plan, op)
    elif a.type.is_float:
        left = plan.rows(a, F32)
        multiplier = float_multiplier(plan, op, left.sizes[-1], np.arange(left.shape[-1]))
    else:
        held = Bytes.of(a.dtype, b)
        (left, multiplier), small = _integer(plan, a, held), held.dot.small
    panels = matrix_panels(plan, b, op.attrs["transpose_b"], small)

    shape, sizes = op.result.type.capacity[:-1], plan.sizes(op.result.shape[:-1])
    views = [
        left.without(a.rank - 1).broadcast(shape, sizes),
        panels.matrices.broadcast(shape[:-1], sizes[:-1]),
        View(0, U8, shape, dense_strides(shape), sizes),  # Each row's number is its address here.
        View(0, U8, shape, (0,) * len(shape), sizes),
    ]
    views[1] = views[1]._replace(strides=(*views[1].strides, 0))
    # Batch axes that share one right-hand matrix just make more rows.
    batch = merged(axes_of(views))
    down = batch.pop() if batch and batch[-1].strides[1:3] == (0, 1) else Axis(1, 1, (0,))
    rows = Rows(left.address, down.capacity, down.size, down.strides[0])
    multiply(plan, op, multiplier, batch, rows, panels, plan.size(op.result.shape[-1]), range(op.result.rank))


def _quantised(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    layout = weight_layout(op.operands[1])
    format = layout.format
    group = "row" if format.group is None else "run" if layout.padded == layout.run else "runs"
    kernel = matmul_integer.quantised_matmul(format.bits, format.zero, layout.run, group)
    arguments = {"groups": layout.groups, "raw": int(op.attrs["raw"])}
    multiplier = Multiplier(kernel, arguments, matmul_integer.heights(layout.dot)[0], layout.row_bytes)
    return packed_rows(plan, op.operands[0], layout), multiplier


def _weight_only(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    layout = weight_layout(op.operands[1])
    kernel = matmul_float.weight_only_matmul(layout.format.bits, layout.format.zero, op.attrs["acc"].value)
    tallest, row_bytes = matmul_float.HEIGHTS[0], 4 * matmul_float.DEPTH_BLOCK
    staging = matmul_float.staging_bytes(current_isa().lanes)
    return plan.rows(op.operands[0], F32), Multiplier(
        kernel, {"groups": layout.groups}, tallest, row_bytes, staging
    )


def _integer(plan: Plan, a: Value, held: Bytes) -> tuple[View, Multiplier]:
    view, key = plan.view(a), ("bytes", a, held)
    # Kernels read four values at a time, so a ragged row needs some memory after it.
    if not (view.dtype is held.dtype and view.has_dense_rows and view.shape[-1] % 4 == 0):
        if key not in plan.memo:
            address = plan.buffer(host_bytes(view.shape, held.dtype) + 8)
            plan.memo[key] = View(address, held.dtype, view.shape, dense_strides(view.shape), view.sizes)
            copy_biased(plan, view, plan.memo[key], held.bias)
        view = plan.memo[key]
    return view, held.multiplier(plan, ceil_div(view.sizes[-1], 4), np.arange(0, view.shape[-1], 4))
