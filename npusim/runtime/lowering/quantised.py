"""Conversions to and from groupwise formats."""

from typing import Any

import ml_dtypes
import numpy as np

from npusim.ir import F32, U8, Op, Value
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.matrix import quantise
from npusim.kernels.matrix.panels import CodeLayout, code_layout, round_up
from npusim.ops.experts import LINEARS
from npusim.ops.matmul import sums_codes
from npusim.runtime.lowering.panels import matrices_of, pack, with_dense_rows
from npusim.runtime.lowering.registry import lowers
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import walk, walk_rows
from npusim.runtime.planning.views import View, dense_strides, host_bytes


def weight_layout(value: Value) -> CodeLayout:
    return code_layout(value.type.format, value.shape[-1])


@lowers("quantize")
def quantize(plan: Plan, op: Op) -> None:
    """Goes straight to the layout of each product that reads the result."""
    x, result = plan.rows(op.operands[0]), op.result
    users = plan.graph.users[result]
    products = [user for user in users if user.kind in LINEARS and user.operands[1] is not result]
    products = [user for user in products if sums_codes(result.type, user.operands[1].type)]
    for product in products:
        packed_rows(plan, result, weight_layout(product.operands[1]), x)
    if len(products) < len(users) or plan.is_output(result):
        format, depth = result.type.format, x.shape[-1]
        row = format.encoding
        kind = "integer" if row.affine else "mx" if row.scales else "float"
        x = x if (row.slot, kind) == (8, "integer") else plan.rows(op.operands[0], F32)
        info = ml_dtypes.finfo(row.dtype or np.float32)
        levels = (
            int(np.float32(format.level_range[1]).view(np.int32)),
            row.bits,
            info.nmant,
            info.minexp + 127,
        )
        kernel, views = quantise.quantise_rows(x.dtype.value, row.slot, kind), [x, *plan.output_parts(result)]
        _over_rows(plan, kernel, views, depth=depth, size=format.group_size(depth), levels=levels)


def packed_rows(plan: Plan, value: Value, layout: CodeLayout, floats: View | None = None) -> View:
    """The bytes of quantised activations as `layout` wants them, made from their `floats` if given."""
    bits, point = layout.dot.bits, 1 if layout.format.zero == "point" else layout.bias
    key = ("packed rows", value, bits, point)
    if key not in plan.memo:
        sources = [floats, floats] if floats else with_dense_rows(plan, plan.parts(value))
        *rows, _ = sources[0].shape
        shape = (*rows, round_up(layout.row_bytes, 64) | 64)  # An odd number of lines spreads over the cache.
        target = View(plan.buffer(host_bytes(shape, U8)), U8, shape, dense_strides(shape), sources[0].sizes)
        kernel = quantise.pack_rows(floats.dtype.value if floats else "i8", bits, layout.run)
        _over_rows(plan, kernel, [*sources, target], groups=layout.groups, point=point)
        plan.memo[key] = target
    view: View = plan.memo[key]
    return view


@lowers("dequantize")
def dequantize(plan: Plan, op: Op) -> None:
    if op.result.dtype is F32:
        dequantise_into(plan, op.operands[0], plan.output(op.result))
    else:
        plan.copy(as_floats(plan, op.operands[0]), plan.output(op.result))


def as_floats(plan: Plan, value: Value) -> View:
    """Any float or quantised value as float32, with its last axis contiguous."""
    if not value.type.quantised:
        return plan.rows(value, F32)
    target = plan.at(plan.buffer(host_bytes(value.shape, F32)), value.type.with_element(F32))
    dequantise_into(plan, value, target)
    return target


def dequantise_into(plan: Plan, value: Value, target: View) -> None:
    layout, parts = weight_layout(value), with_dense_rows(plan, plan.parts(value))
    kernel = quantise.dequantise_rows(*layout.variant)
    _over_rows(plan, kernel, [*parts[:2], parts[-1], target], groups=layout.groups)


def gather_quantised(plan: Plan, op: Op) -> None:
    """Takes indices that have been checked, and are i64 from 0."""
    (table, indices), target = op.operands, plan.output(op.result)
    layout, panels = weight_layout(table), pack(plan, matrices_of(plan, table, transposed=True))
    rows = walk([plan.view(indices), target.without(indices.rank)], 4 * table.shape[-1])
    held: dict[str, Any] = {"table": panels.matrices.address, "apart": panels.apart, "groups": layout.groups}
    plan.call(quantise.gather_rows(*layout.variant), rows.chunks, rows=rows, **held)


def _over_rows(plan: Plan, kernel: Kernel, views: list[View], **arguments: Any) -> None:
    rows = walk_rows(views, 2 * views[0].shape[-1] + 64)
    plan.call(kernel, rows.chunks, rows=rows, **arguments)
