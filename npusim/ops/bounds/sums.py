"""Bounds of ops that add or multiply many terms: from the accumulator, the length and the magnitudes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npusim.ir import Array, Data, DType, Op
from npusim.ir.traits import index_operands
from npusim.ops.bounds.arithmetic import Arithmetic, roundoff
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound, real
from npusim.ops.reference import evaluate_op, raw_result
from npusim.quant import Quantised


def _finite_size(x: Array) -> Array:
    size = np.abs(x)
    return size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0.0)


def _term_sizes(x: Enclosure) -> Data:
    """The magnitudes of an operand. A kernel may sum a code and its zero apart, so their sizes add up."""
    if isinstance(x, Bound):
        return _finite_size(x.middle)
    scales, zeros = np.abs(x.spread(x.scales)), x.unpacked_zeros()
    sizes = np.abs(x.levels() * scales)
    if zeros is not None:
        sizes += np.abs(x.spread(zeros)) * (scales if x.format.zero == "point" else 1)
    return _finite_size(sizes)


def _per_term(op: Op, operands: Sequence[Enclosure], terms: Sequence[Any]) -> Array:
    """The op on other terms. Indices stay, and an integer accumulator takes the scales of its product."""
    terms = list(terms)
    for place in index_operands(op):
        terms[place] = as_bound(operands[place]).low
    if op.attrs.get("resume") and op.operands[0].type.quantised and op.operands[2].dtype.is_integer:
        a, b = operands[:2]
        if not (isinstance(a, Quantised) and isinstance(b, Quantised)):
            return np.full(op.result.shape, np.inf)
        terms[2] = terms[2] * np.abs(a.scales * b.scales.astype(np.float64).T)
    return np.asarray(raw_result(op, *terms))


def summed(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic, steps: Any, acc: DType) -> Bound:
    """For a sum of elements or of their products, in which a term is rounded to `acc` up to `steps` times."""
    dtype = op.result.dtype
    radii = [x.radius if isinstance(x, Bound) and not x.exact else None for x in operands]
    exact = all(radius is None for radius in radii)
    middles = [x.middle if isinstance(x, Bound) else x for x in operands]
    if exact and not dtype.is_float:
        return Bound.exactly(real(evaluate_op(op, middles)[0]))
    sizes = [_term_sizes(x) for x in operands]
    if exact:
        value, spread = np.asarray(raw_result(op, *middles)), np.zeros(())
    else:
        sizes = [np.asarray(size, np.float64) for size in sizes]
        value = _per_term(op, operands, [as_bound(x).middle.astype(np.float64) for x in operands])
        spread = _per_term(op, operands, [s if r is None else s + r for s, r in zip(sizes, radii)])
    size = _per_term(op, operands, sizes)
    spread = spread if exact else np.maximum(spread - size, 0)
    if not dtype.is_float:
        lost = ~(np.abs(value) + spread <= min(dtype.range[1], 2**52)) | op.operands[0].type.quantised
        low, high = (np.where(lost, 0, end).astype(np.int64) for end in (value - spread, value + spread))
        return Bound(low, high).unless(lost, dtype)
    bound = arithmetic.summed(value, size, spread, steps, acc)
    return arithmetic.rounded(bound, dtype)


def multiplied(op: Op, operands: Sequence[Bound], arithmetic: Arithmetic, steps: int, acc: DType) -> Bound:
    """For a running product."""
    dtype = op.result.dtype
    if not dtype.is_float:
        bound = Bound.exactly(real(evaluate_op(op, [x.low for x in operands])[0]))
        return bound.unless(any(x.uncertain.any() for x in operands), dtype)
    value = _per_term(op, operands, [x.middle for x in operands])
    sizes = [_finite_size(x.middle) + x.radius for x in operands]
    size = _per_term(op, operands, sizes)
    # Unlike a sum, a product has no cancellation to excuse: every factor's rounding shows in full.
    error = size * (1 + replace(arithmetic, typed=True).growth(steps, acc)) - _finite_size(value)
    # The factors above 1 bound every partial product, and magnify what an underflow loses.
    peak = _per_term(op, operands, [np.maximum(factor, 1) for factor in sizes])
    if not arithmetic.typed:
        return Bound.around(value, error)
    bound = Bound.around(value, error + steps * roundoff(acc)[1] * peak)
    lost = ~np.isfinite(value) | ~(peak * (1 + arithmetic.growth(steps, acc)) <= acc.range[1])
    return arithmetic.rounded(bound.unless(lost), dtype)
