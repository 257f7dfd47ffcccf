"""Bounds of elementwise ops. Exact operands give one exact result, unless the op is an elementary function."""

from collections.abc import Callable, Sequence
from itertools import product as corners
from typing import Any

import numpy as np

from npusim.ir import BOOL, Array, Op
from npusim.ir.traits import ulps
from npusim.ops.bounds.arithmetic import Arithmetic
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound, real
from npusim.ops.reference import evaluate_op, raw_result

IntervalRule = Callable[..., Bound]
"""`rule(op, *operands)` gives the range of an op's exact result over the intervals of its operands."""


def pointwise(rule: IntervalRule, op: Op, enclosures: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    dtype, operands = op.result.dtype, list(map(as_bound, enclosures))
    if all(x.exact for x in operands):
        bound = Bound.exactly(real(evaluate_op(op, [x.low for x in operands])[0]))
    else:
        bound = rule(op, *operands)
        for x in operands if rule is not choice else ():  # what may be NaN spoils the result
            bound = bound if x.exact or x.low.dtype.kind != "f" else bound.unless(x.unknown, dtype)
        if dtype.is_integer:
            bound = _wrapped(op, bound)
    if not ulps(op) or (rule is conversion and op.operands[0].type.is_float and not arithmetic.typed):
        return bound
    if ulps(op) >= 1:
        bound = arithmetic.approximated(op, bound, operands[0])
    return arithmetic.rounded(bound, dtype)


def _apply(op: Op, *operands: Array) -> Array:
    result = np.asarray(raw_result(op, *operands))
    return result if op.result.dtype is BOOL else result.astype(float if op.result.type.is_float else int)


def rising(op: Op, *operands: Bound) -> Bound:
    """For an op that never falls when an operand rises."""
    return Bound.hull([_apply(op, *(x.low for x in operands)), _apply(op, *(x.high for x in operands))])


def monotonic(op: Op, *operands: Bound) -> Bound:
    """For an op that is monotonic in each operand while the others stand still."""
    return Bound.hull([_apply(op, *corner) for corner in corners(*(x.ends for x in operands))])


def _wrapped(op: Op, bound: Bound) -> Bound:
    dtype = op.result.dtype
    if dtype.bits == 64:
        return bound
    least, span = dtype.range[0], 1 << dtype.bits
    laps = (bound.low - least) // span
    split = laps != (bound.high - least) // span
    return Bound(bound.low - laps * span, bound.high - laps * span).unless(split, dtype)


def _spans_zero(x: Bound) -> Array:
    """A bound from 0 to 0 counts, since the sign of its zero is unknown."""
    return np.asarray((x.low <= 0) & (x.high >= 0) & (not x.exact))


def magnitude(op: Op, x: Bound) -> Bound:
    sizes = Bound.hull([np.abs(end) for end in x.ends])
    return Bound(np.where(_spans_zero(x), 0, sizes.low), sizes.high)


def product(op: Op, x: Bound, y: Bound) -> Bound:
    if x is not y:
        return monotonic(op, x, y)
    size = magnitude(op, x)
    return Bound(size.low * size.low, size.high * size.high)


def quotient(op: Op, x: Bound, y: Bound) -> Bound:
    return monotonic(op, x, y).unless(_spans_zero(y), op.result.dtype)


def remainder(op: Op, x: Bound, y: Bound) -> Bound:
    quotients = Bound.hull([np.trunc(top / bottom) for top, bottom in corners(x.ends, y.ends)])
    return monotonic(op, x, y).unless(quotients.uncertain | _spans_zero(y), op.result.dtype)


def power(op: Op, x: Bound, y: Bound) -> Bound:
    if not op.result.type.is_float:
        return monotonic(op, x, y).unless(x.uncertain | y.uncertain, op.result.dtype)
    # The only turning point or pole is at 0, which may be reached from either side.
    zeros = [np.where(_spans_zero(x), zero, x.low) for zero in (-0.0, 0.0)]
    bound = Bound.hull([_apply(op, *corner) for corner in corners([*x.ends, *zeros], y.ends)])
    return bound.unless((x.low < 0) & y.uncertain)


def scrambled(op: Op, *operands: Bound) -> Bound:
    """For an op on bits. Between two integers it can give anything, but a bool has no values between its ends."""
    bound, dtype = monotonic(op, *operands), op.result.dtype
    for x in operands if dtype is not BOOL else ():
        bound = bound.unless(x.uncertain, dtype)
    return bound


def wave(op: Op, x: Bound) -> Bound:
    return Bound.around(_apply(op, x.middle), x.radius)  # the slope of a sine is at most 1


def equality(op: Op, x: Bound, y: Bound) -> Bound:
    return Bound((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def conversion(op: Op, x: Bound) -> Bound:
    if op.result.dtype is not BOOL:
        return monotonic(op, x)
    return Bound(~((x.low <= 0) & (x.high >= 0)), (x.low != 0) | (x.high != 0))


def choice(op: Op, condition: Bound, x: Bound, y: Bound) -> Bound:
    sides: Any = ((x.low, y.low), (x.high, y.high))
    return Bound.hull([np.where(holds, *side) for holds in condition.ends for side in sides])
