"""The indexed product: rows are sorted by expert, and each block of them meets one matrix where it lies."""

from dataclasses import replace
from math import prod

import numpy as np

from npusim.ir import F32, U8, Op
from npusim.kernels.matrix.blocks import ROUTE_WORDS
from npusim.kernels.matrix.routing import route
from npusim.runtime.lowering.matmul import with_quantised_weights
from npusim.runtime.lowering.movement import checked_indices
from npusim.runtime.lowering.panels import matrices_of
from npusim.runtime.lowering.products import Routes, Rows, block_shape, float_multiplier, multiply
from npusim.runtime.lowering.registry import lowers
from npusim.runtime.planning.arguments import maximum, minimum, product
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import nest
from npusim.runtime.planning.views import Axis, View, dense_strides

_WORD = 8  # bytes


@lowers("indexed_matmul", has_epilogue=True)
def indexed_matmul(plan: Plan, op: Op) -> None:
    x, w, _ = op.operands
    experts, columns, depth = w.shape
    if w.type.quantised:
        left, multiplier = with_quantised_weights(plan, op)
    else:
        left, multiplier = (
            plan.rows(x, F32),
            float_multiplier(plan, op, matrices_of(plan, w, True), depth, np.arange(depth)),
        )
    indices = plan.view(checked_indices(plan, replace(op, operands=op.operands[1:]), 0))
    shape, sizes = indices.shape, indices.sizes
    rows = left.without(len(shape)).broadcast(shape, sizes)
    # The last two count from 0, in bytes of the rows and in rows of the result.
    slots, total = nest([indices, rows._replace(address=0), View(0, U8, shape, dense_strides(shape), sizes)])

    tokens, used = Rows(0, prod(shape[:-1]), product(sizes[:-1]), 0), minimum(total, experts)
    block = block_shape(multiplier, used, tokens, columns, depth, plan.threads)
    blocks = minimum(total, used + total // maximum(block[0], 1))
    routes, sources, results = (plan.buffer(_WORD * words * prod(shape)) for words in (ROUTE_WORDS, 1, 1))
    plan.call(
        route, 1, _WORD * experts,
        slots=slots, total=total, experts=experts, matrix_bytes=multiplier.panels.matrices.strides[0],
        block_rows=block[0], blocks=blocks, routes=routes, sources=sources, results=results,
    )  # fmt: skip
    batch, sorted_rows = (
        [Axis(prod(shape), blocks, (0,) * 4)],
        Rows(left.address, tokens.capacity, block[0], 0, sources),
    )
    order = range(op.result.rank)
    multiply(plan, op, multiplier, batch, sorted_rows, columns, depth, order, Routes(routes, results, block))
