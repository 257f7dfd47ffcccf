"""The product with the matrices that each row chooses, and the rest of a mixture of experts."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from npusim.ir import F32, I32, I64, Array, Builder, Data, DType, Op, TensorType, Value, require
from npusim.ops.bounds.arithmetic import Arithmetic
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound
from npusim.ops.declare import ACCUMULATED, FREE, primitive
from npusim.ops.idioms import sliced
from npusim.ops.matmul import product_bound, product_types
from npusim.ops.movement import check_indices
from npusim.ops.routing import by_expert
from npusim.ops.tiling.rules import UNTILED
from npusim.quant import Quantised

LINEARS = ("matmul", "indexed_matmul")
"""The kinds that multiply rows by matrices in the ways of `product_types`."""


def _indexed_type(
    x: TensorType,
    w: TensorType,
    indices: TensorType,
    *,
    acc: DType = F32,
    to: DType | None = None,
    skew: float = 0.0,
) -> TensorType:
    require(
        w.rank == 3 and w.shape == w.capacity and w.size,
        "expected matrices as [experts, N, K], of fixed size",
    )
    require(x.is_float or x.quantised, "expected float or quantised rows")
    require(indices.rank and indices.dtype in (I32, I64), "expected i32 or i64 indices with an axis")
    shapes = [(*indices.shape[:-1], slots, w.shape[2]) for slots in (1, indices.shape[-1])]
    require(x.shape in shapes, f"expected rows of {list(shapes[0])} or {list(shapes[1])}")
    require(0 <= skew <= 16, "the skew must be from 0 to 16")
    return TensorType((*indices.shape, w.shape[1]), product_types(x, w, acc, to)[1])


def _indexed_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    x, w, indices = operands[0], operands[1], as_bound(operands[2])
    known = Bound.exactly(np.where(indices.uncertain, 0, indices.low))
    return product_bound(op, (x, w, known), arithmetic).unless(indices.uncertain[..., None])


@primitive(
    "indexed_matmul",
    "matrix",
    _indexed_type,
    ulps=ACCUMULATED,
    bound=_indexed_bound,
    tiling=UNTILED,
    cost=FREE,
    macs=lambda op, shapes: prod(shapes[0]) * shapes[1][-1],
    scheduled_as=by_expert,
)
def _indexed_matmul(op: Op, x: Data, w: Data, indices: Array) -> Any:
    """`x[..., s, :] @ w[indices[..., s]]'` with the sums of `matmul`, for `w` of `[E, N, K]`. One row of `x` may
    serve all of a token's slots `s`. Only the chosen matrices are read. Timing takes the popularity of the
    matrix of rank r to be in proportion to `r ** -skew`."""
    check_indices(op, indices, w.shape[0])
    rows = np.broadcast_to(x.dequantise() if isinstance(x, Quantised) else x, (*indices.shape, x.shape[-1]))
    chosen, result = indices.astype(np.int64) % w.shape[0], np.zeros((*indices.shape, w.shape[1]))
    for expert in np.unique(chosen):
        matrix = w[(expert,)]
        result[chosen == expert] = (
            rows[chosen == expert] @ (matrix.dequantise() if isinstance(matrix, Quantised) else matrix).T
        )
    return result


def with_slots(b: Builder, x: Value) -> Value:
    """A token's row, to serve all its slots."""
    return b.reshape(x, shape=(*x.shape[:-1], 1, x.shape[-1]))


def top_k(b: Builder, scores: Value, count: int) -> tuple[Value, Value]:
    """The greatest scores of each row, and their places."""
    best, places = (
        sliced(b, x, -1, 0, count) for x in b.emit("sort", [scores], {"descending": True}).results
    )
    return best, b.cast(places, to=I32)


def picked(b: Builder, scores: Value, places: Value) -> Value:
    """The scores at some places of each row."""
    hits = b.eq(b.reshape(places, shape=(*places.shape, 1)), b.iota(size=scores.shape[-1]))
    sums = b.reduce(b.select(hits, with_slots(b, scores), b.scalar(0, scores.dtype)), kind="sum", axis=-1)
    return b.reshape(sums, shape=places.shape)


def expert_linear(
    b: Builder, rows: Value, weights: Value, chosen: Value, biases: Value | None, to: DType | None = None
) -> Value:
    y = b.indexed_matmul(rows, weights, chosen, to=to)
    return b.add(y, b.gather(biases, chosen)) if biases else y


def clamped_swiglu(b: Builder, gate: Value, up: Value, alpha: float, beta: float, limit: float) -> Value:
    """`swish(gate) * (up + beta)`, as gpt-oss has it. The gate is held below the limit, and `up` within it."""
    return b.mul(b.swish(b.min(gate, limit), alpha=alpha), b.add(b.max(b.min(up, limit), -limit), beta))


def weighted_sum(b: Builder, results: Value, weights: Value) -> Value:
    """Each token's results from its experts, `[..., slots, N]`, as one row."""
    terms = b.mul(results, b.reshape(weights, shape=(*weights.shape, 1)))
    return b.reshape(b.reduce(terms, kind="sum", axis=-2), shape=(*results.shape[:-2], results.shape[-1]))
