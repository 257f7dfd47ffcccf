"""Bounds of ops that add or multiply many terms: from the accumulator, the length and the magnitudes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from npusim.ir import F32, Array, Data, DType, Op, definition
from npusim.ops.bounds.arithmetic import Arithmetic, roundoff
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound, real
from npusim.ops.reductions import LANES
from npusim.ops.reference import evaluate_op
from npusim.quant import Quantised

# Beside the sum itself: a zero point or offset, each operand's scale, and the accumulator that it starts from.
_EXTRA_STEPS = 4


def _apply(op: Op, operands: Sequence[Data]) -> Array:
    """The op on real numbers, whatever its dtypes."""
    reference = definition(op.kind).reference
    assert reference
    return np.asarray(reference(op, *operands))


def _finite_size(x: Array) -> Array:
    size = np.abs(x)
    return size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0.0)


def _term_sizes(x: Enclosure) -> Data:
    """The magnitudes of an operand. A kernel may sum a code and its zero apart, so their sizes add up."""
    if isinstance(x, Bound):
        return _finite_size(x.middle)
    size = x.format.group_size(x.length)
    scales, zeros = np.abs(x.scales.astype(np.float64)), x.unpacked_zeros()
    sizes = np.abs(x.unpacked_codes().astype(np.float64)) * np.repeat(scales, size, -1)[..., : x.length]
    if zeros is not None:
        apart = np.abs(zeros.astype(np.float64)) * (scales if x.format.zero == "point" else 1)
        sizes += np.repeat(apart, size, -1)[..., : x.length]
    return _finite_size(sizes)


def _steps(op: Op, operands: Sequence[Enclosure]) -> Any:
    """The most roundings that one term passes through."""
    shape = op.operands[0].shape
    if op.kind == "matmul":
        first = operands[0]
        if op.operands[0].type.quantised:
            return 2 * op.operands[0].type.format.groups(shape[-1]) + _EXTRA_STEPS  # codes sum exactly
        assert isinstance(first, Bound)
        # Adding a zero is exact, so a sparse row has a tight bound.
        return np.count_nonzero((first.low != 0) | (first.high != 0), axis=-1, keepdims=True) + _EXTRA_STEPS
    if op.kind == "conv":
        return prod(op.operands[1].shape[1:]) + 1
    if op.kind == "pool":
        return prod(op.attrs["window"])
    if op.kind == "scatter":
        return op.operands[1].shape[0]
    length = shape[op.attrs["axis"]]
    if op.kind == "reduce" and op.attrs["kind"] == "sum" and op.attrs["axis"] == len(shape) - 1:
        return -(-length // LANES) + LANES.bit_length()  # along one lane, then down the tree
    return length + LANES


def _accumulator(op: Op) -> DType:
    return op.result.dtype if op.kind == "scatter" else DType(op.attrs.get("acc", F32))


def _per_term(op: Op, operands: Sequence[Enclosure], terms: Sequence[Any]) -> Array:
    """The op on other terms. Indices stay, and an integer accumulator takes the scales of its product."""
    if op.kind == "scatter":
        return _apply(op, [terms[0], as_bound(operands[1]).low, terms[2]])
    if op.kind == "matmul" and len(terms) == 3 and op.operands[2].dtype.is_integer:
        a, b = operands[:2]
        if not (isinstance(a, Quantised) and isinstance(b, Quantised)):
            return np.full(op.result.shape, np.inf)
        return _apply(op, [*terms[:2], terms[2] * np.abs(a.scales * b.scales.astype(np.float64).T)])
    return _apply(op, terms)


def summed(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    """For an op whose result is a sum of its operands' elements, or of products of them."""
    dtype = op.result.dtype
    doubts = [x.radius if isinstance(x, Bound) and not x.exact else None for x in operands]
    exact = all(doubt is None for doubt in doubts)
    middles = [x.middle if isinstance(x, Bound) else x for x in operands]
    if exact and not dtype.is_float:
        return Bound.exactly(real(evaluate_op(op, middles)[0]))
    sizes = [_term_sizes(x) for x in operands]
    if exact:
        value, spread = _apply(op, middles), np.zeros(())
    else:
        sizes = [np.asarray(size, np.float64) for size in sizes]
        value = _per_term(op, operands, [as_bound(x).middle.astype(np.float64) for x in operands])
        spread = _per_term(op, operands, [s if d is None else s + d for s, d in zip(sizes, doubts)])
    size = _per_term(op, operands, sizes)
    spread = spread if exact else np.maximum(spread - size, 0)
    if not dtype.is_float:
        lost = ~(np.abs(value) + spread <= min(dtype.range[1], 2**52)) | op.operands[0].type.quantised
        low, high = (np.where(lost, 0, end).astype(np.int64) for end in (value - spread, value + spread))
        return Bound(low, high).unless(lost, dtype)
    bound = arithmetic.summed(value, size, spread, _steps(op, operands), _accumulator(op))
    return arithmetic.rounded(bound, dtype)


def multiplied(op: Op, operands: Sequence[Bound], arithmetic: Arithmetic) -> Bound:
    """For a running product."""
    dtype, acc = op.result.dtype, _accumulator(op)
    if not dtype.is_float:
        bound = Bound.exactly(real(evaluate_op(op, [x.low for x in operands])[0]))
        return bound.unless(any(x.uncertain.any() for x in operands), dtype)
    value = _per_term(op, operands, [x.middle for x in operands])
    sizes = [_finite_size(x.middle) + x.radius for x in operands]
    size, steps = _per_term(op, operands, sizes), _steps(op, operands)
    # Unlike a sum, a product has no cancellation to excuse: every factor's rounding shows in full.
    error = size * (1 + replace(arithmetic, typed=True).growth(steps, acc)) - _finite_size(value)
    # The factors above 1 bound every partial product, and magnify what an underflow loses.
    peak = _per_term(op, operands, [np.maximum(factor, 1) for factor in sizes])
    if not arithmetic.typed:
        return Bound.around(value, error)
    bound = Bound.around(value, error + steps * roundoff(acc)[1] * peak)
    lost = ~np.isfinite(value) | ~(peak * (1 + arithmetic.growth(steps, acc)) <= acc.range[1])
    return arithmetic.rounded(bound.unless(lost), dtype)
