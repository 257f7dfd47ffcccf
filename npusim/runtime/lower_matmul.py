"""Matrix products of every kind of operand."""

import numpy as np

from npusim.ir import F32, U8, Op
from npusim.kernels import matmul_integer, matmul_staged
from npusim.kernels.isa import current_isa
from npusim.kernels.panels import panel_width
from npusim.runtime.integers import IntegerProduct, copy_biased
from npusim.runtime.lower_quantised import packed_rows, weight_layout
from npusim.runtime.panels import Matrices, Panels, Variable, columns_first, matrices_of, pack, readable
from npusim.runtime.plan import Plan, lowers
from npusim.runtime.products import Multiplier, Rows, float_multiplier, multiply
from npusim.runtime.views import Axis, View, axes_of, dense_strides, host_bytes, merged
from npusim.runtime.words import ceil_div

_FEW_ROWS = 24  # Packing a matrix costs as much as multiplying several rows by it.
_FEW_COLUMNS = 2


@lowers("matmul")
def matmul(plan: Plan, op: Op) -> None:
    (a, b), order = op.operands[:2], list(range(op.result.rank))
    if b.type.quantised:
        left, multiplier = (_quantised if a.type.quantised else _weight_only)(plan, op)
    elif not a.type.is_float:
        left, multiplier = _integers(plan, op)
    elif op.result.shape[-1] <= _FEW_COLUMNS < op.result.shape[-2] // 8:
        # Columns lie in the lanes, and would leave most of them empty. The transposed product fills them.
        order[-2:] = order[:-3:-1]
        left = plan.arranged(plan.view(b).transpose(columns_first(b.rank, op.attrs["transpose_b"])), F32)
        multiplier = _floats(plan, op, left, matrices_of(plan, a, transposed=True))
    else:
        left = plan.rows(a, F32)
        multiplier = _floats(plan, op, left, matrices_of(plan, b, op.attrs["transpose_b"]))

    result = plan.at(0, op.result.type).transpose(order)
    shape, sizes = result.shape[:-1], result.sizes[:-1]
    right = multiplier.panels.matrices.broadcast(shape[:-1], sizes[:-1])
    views = [
        left.without(len(left.shape) - 1).broadcast(shape, sizes),
        View(right.address, right.dtype, shape, (*right.strides, 0), sizes),
        View(0, U8, shape, dense_strides(shape), sizes),  # Each row's number is its address here.
        View(0, U8, shape, (0,) * len(shape), sizes),
    ]
    # Batch axes that share one right-hand matrix just make more rows.
    batch = merged(axes_of(views))
    down = batch.pop() if batch and batch[-1].strides[1:3] == (0, 1) else Axis(1, 1, (0,))
    rows = Rows(left.address, down.capacity, down.size, down.strides[0])
    multiply(plan, op, multiplier, batch, rows, result.sizes[-1], int(a.shape[-1]), order)


def _floats(plan: Plan, op: Op, left: View, right: Matrices) -> Multiplier:
    depth = left.shape[-1]
    few_rows = op.result.type.size * depth <= _FEW_ROWS * right.type.size
    if not (isinstance(right, Variable) and few_rows and op.attrs["acc"] is F32):
        return float_multiplier(plan, op, right, left.sizes[-1], np.arange(depth))
    (view,), isa = readable(plan, right.parts), current_isa()
    starts = view.transpose(range(right.type.rank - 2))
    return Multiplier(
        matmul_staged.unpacked_matmul(view.dtype.value),
        Panels(starts, panel_width(isa) * view.strides[-2] * view.itemsize),
        {"plain": (view.sizes[-1], *view.strides[-2:])},
        scratch=matmul_staged.staging_bytes(isa.lanes),
    )


def _integers(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    a, b = op.operands[:2]
    view, product = plan.view(a), IntegerProduct.of(a.dtype, matrices_of(plan, b, op.attrs["transpose_b"]))
    # Kernels read four values at a time, so a ragged row needs some memory after it.
    if not (view.dtype is product.dtype and view.has_dense_rows and view.shape[-1] % 4 == 0):
        if (key := ("bytes", a, product.dtype)) not in plan.memo:
            address = plan.buffer(host_bytes(view.shape, product.dtype) + 8)
            plan.memo[key] = View(address, product.dtype, view.shape, dense_strides(view.shape), view.sizes)
            copy_biased(plan, view, plan.memo[key], product.bias)
        view = plan.memo[key]
    return view, product.multiplier(plan, ceil_div(view.sizes[-1], 4), np.arange(0, view.shape[-1], 4))


def _weight_only(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    a, b = op.operands[:2]
    layout = weight_layout(b)
    return plan.rows(a, F32), Multiplier(
        matmul_staged.weight_only_matmul(layout.format.bits, layout.format.zero, op.attrs["acc"].value),
        pack(plan, matrices_of(plan, b, transposed=True)),
        {"groups": layout.groups},
        scratch=matmul_staged.staging_bytes(current_isa().lanes),
    )


def _quantised(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    a, b = op.operands[:2]
    layout, format = weight_layout(b), b.type.format
    group = "row" if format.group is None else "run" if layout.padded == layout.run else "runs"
    return packed_rows(plan, a, layout), Multiplier(
        matmul_integer.quantised_matmul(format.bits, format.zero, layout.run, group),
        pack(plan, matrices_of(plan, b, transposed=True)),
        {"groups": layout.groups, "raw": int(op.attrs["raw"])},
        height=matmul_integer.heights(layout.dot)[0],
        row_bytes=layout.row_bytes,
    )
