"""Matrix products of every kind of operand."""

from collections.abc import Callable

import numpy as np

from npusim.ir import F32, I8, I16, I32, U8, Builder, DType, Op, Value
from npusim.ir.rewrite import Match, op
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix import matmul_integer, matmul_staged
from npusim.kernels.matrix.matvec import matvec
from npusim.kernels.matrix.panels import panel_width
from npusim.ops.matmul import sums_codes
from npusim.runtime.lowering.integers import IntegerProduct
from npusim.runtime.lowering.panels import (
    Matrices,
    Panels,
    Variable,
    columns_first,
    matrices_of,
    pack,
    readable,
)
from npusim.runtime.lowering.products import Multiplier, Rows, float_multiplier, multiply
from npusim.runtime.lowering.quantised import as_floats, packed_rows, weight_layout
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.planning.arguments import ceil_div
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.region import computed_in
from npusim.runtime.planning.views import Axis, View, axes_of, dense_strides, has_extent, host_bytes, merged

_FEW_ROWS = 24  # Packing a matrix costs as much as multiplying several rows by it.
_VECTORS = {F32: 2, I32: 4}  # So few rows are multiplied one at a time.
_LEAST_DOT = 32  # Integer vectors put k in the lanes, so it must fill them.


@host_op
def matmul_i32(b: Builder, x: Value, w: Value, *, transpose_b: bool, acc: DType) -> Value:
    """`x` is `[..., M, K]` and `w` is `[..., N, K]`. The attributes are those of the `matmul` that it runs as."""
    left, right = (*x.shape[:-1], 1, x.shape[-1]), (*w.shape[:-2], 1, *w.shape[-2:])
    sums = b.reduce(b.mul(b.reshape(x, shape=left), b.reshape(w, shape=right)), kind="sum", axis=-1)
    return b.reshape(sums, shape=sums.shape[:-1])


def _sums_rows_by_columns(m: Match) -> bool:
    x, w, total = m["x"], m["w"], m.root
    if x.dtype is not I32 or min(x.rank, w.rank) < 3 or total.attrs["axis"] != total.result.rank - 1:
        return False
    return x.shape[-2] == w.shape[-3] == 1 and x.shape[-1] == w.shape[-1] and not any(map(has_extent, (x, w)))


@host_rule(op("reduce", op("mul", "x", "w"), kind="sum", raw=False, resume=False), _sums_rows_by_columns)
def multiply_integers(b: Builder, m: Match) -> Value:
    """No matrix engine takes i32, so such a product arrives as all its terms and their sums."""
    x, w = m["x"].shape, m["w"].shape
    left, right = b.reshape(m["x"], shape=x[:-2] + x[-1:]), b.reshape(m["w"], shape=w[:-3] + w[-2:])
    return b.reshape(b.op(matmul_i32, left, right, transpose_b=True, acc=I32), shape=m.root.result.shape)


@lowers("matmul", matmul_i32, has_epilogue=True)
def matmul(plan: Plan, op: Op) -> None:
    (a, b), order = op.operands[:2], list(range(op.result.rank))
    if b.type.quantised:
        left, multiplier = with_quantised_weights(plan, op)
    else:
        *_, height, width = op.result.shape
        if width <= _VECTORS[computed_in(a.dtype)] < height // 8 and (
            a.type.is_float or a.shape[-1] >= _LEAST_DOT
        ):
            # Columns lie in the lanes, and would leave most of them empty. The transposed product fills them.
            order[-2:] = order[:-3:-1]
            left = plan.view(b).transpose(columns_first(b.rank, op.attrs["transpose_b"]))
            matrices = matrices_of(plan, a, transposed=True)
        else:
            left, matrices = plan.view(a), matrices_of(plan, b, op.attrs["transpose_b"])
        left, multiplier = _plain(plan, op, left, matrices)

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


def _plain(plan: Plan, op: Op, left: View, right: Matrices) -> tuple[View, Multiplier]:
    depth, wide = left.shape[-1], computed_in(left.dtype)
    if left.dtype is I32:
        return _rows(plan, left, I32), float_multiplier(plan, op, right, depth, np.arange(depth))
    rows = op.result.type.size * depth / max(1, right.type.size)  # that meet each matrix
    if isinstance(right, Variable) and op.attrs["acc"] is F32:
        if rows <= _VECTORS[wide] and not op.attrs["resume"]:
            return _rows(plan, left, F32 if wide is F32 else I16), _unpacked(plan, matvec, right, scratch=0)
        if rows <= _FEW_ROWS and wide is F32:
            scratch = matmul_staged.staging_bytes(current_isa().lanes)
            return _rows(plan, left, F32), _unpacked(plan, matmul_staged.unpacked_matmul, right, scratch)
    if wide is F32:
        return _rows(plan, left, F32), float_multiplier(plan, op, right, left.sizes[-1], np.arange(depth))
    product = IntegerProduct.of(I8 if left.zero else left.dtype, right)
    # Kernels read four values at a time, so a ragged row needs some memory after it.
    left = _rows(plan, left, product.dtype, product.bias, ragged=depth % 4 != 0)
    return left, product.multiplier(plan, ceil_div(left.sizes[-1], 4), np.arange(0, depth, 4))


def _rows(plan: Plan, view: View, dtype: DType, bias: int = 0, ragged: bool = False) -> View:
    """The left operand as a kernel reads it. Products of one operand share the copy."""
    if (view.dtype, view.zero) == (dtype, bias) and view.has_dense_rows and not ragged:
        return view
    if (key := ("rows", plan.overwrites, view, dtype, bias)) not in plan.memo:
        address = plan.buffer(host_bytes(view.shape, dtype) + 8)
        plan.memo[key] = View(address, dtype, view.shape, dense_strides(view.shape), view.sizes, bias)
        plan.copy(view, plan.memo[key])
    rows: View = plan.memo[key]
    return rows


def _unpacked(plan: Plan, kernel: Callable[[str], Kernel], right: Variable, scratch: int) -> Multiplier:
    (view,) = readable(plan, right.parts)
    starts = view.transpose(range(right.type.rank - 2))
    return Multiplier(
        kernel(view.dtype.value),
        Panels(starts, panel_width(current_isa()) * view.strides[-2] * view.itemsize),
        {"plain": (view.sizes[-1], *view.strides[-2:])},
        scratch=scratch,
    )


def with_quantised_weights(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    return (_quantised if sums_codes(*(x.type for x in op.operands[:2])) else _weight_only)(plan, op)


def _weight_only(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    a, b = op.operands[:2]
    layout = weight_layout(b)
    return as_floats(plan, a), Multiplier(
        matmul_staged.weight_only_matmul(*layout.variant, op.attrs["acc"].value),
        pack(plan, matrices_of(plan, b, transposed=True)),
        {"groups": layout.groups},
        scratch=matmul_staged.staging_bytes(current_isa().lanes),
    )


def _quantised(plan: Plan, op: Op) -> tuple[View, Multiplier]:
    a, b = op.operands[:2]
    layout, format = weight_layout(b), b.type.format
    group = "row" if format.group is None else "run" if layout.padded == layout.run else "runs"
    return packed_rows(plan, a, layout), Multiplier(
        matmul_integer.quantised_matmul(*layout.variant, layout.run, group),
        pack(plan, matrices_of(plan, b, transposed=True)),
        {"groups": layout.groups, "raw": int(op.attrs.get("raw", 0))},
        height=matmul_integer.heights(layout.dot)[0],
        row_bytes=layout.row_bytes,
    )
