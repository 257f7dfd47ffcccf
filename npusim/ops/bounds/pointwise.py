"""Bounds of elementwise ops. Exact operands give one exact result, unless the op is an elementary function."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from npusim.ir import BOOL, Array, Op, definition
from npusim.ops.bounds.arithmetic import FUNCTION_ULPS, Arithmetic
from npusim.ops.bounds.interval import Bound, real
from npusim.ops.reference import evaluate_op

# These only choose or move a value, so they have nothing to round.
_EXACT = {"max", "min", "neg", "abs", "select", "floor", "ceil", "round"}
_RISING = {"add", "max", "min", "floor", "ceil", "round", "sqrt", "exp", "log", "erf", "tanh", "and", "or"}


def pointwise(op: Op, operands: list[Bound], arithmetic: Arithmetic) -> Bound:
    dtype = op.result.dtype
    if all(x.exact for x in operands):
        bound = Bound.exactly(real(evaluate_op(op, [x.low for x in operands])[0]))
    else:
        bound = _SPECIAL.get(op.kind, _corners)(op, *operands)
        if op.kind != "select":
            for x in operands:
                bound = bound if x.exact or x.low.dtype.kind != "f" else bound.unless(x.unknown, dtype)
        if dtype.is_integer:
            bound = _wrapped(op, bound)
    if not dtype.is_float or op.kind in _EXACT:
        return bound
    if op.kind == "cast" and op.operands[0].type.is_float and not arithmetic.typed:
        return bound
    if op.kind in FUNCTION_ULPS:
        bound = arithmetic.approximated(op.kind, bound, operands[0])
    return arithmetic.rounded(bound, dtype)


def _apply(op: Op, *operands: Array) -> Array:
    """The op's result before integers wrap."""
    reference = definition(op.kind).reference
    assert reference
    result = np.asarray(reference(op, *operands))
    return result if op.result.dtype is BOOL else result.astype(float if op.result.type.is_float else int)


def _corners(op: Op, *operands: Bound) -> Bound:
    """For an op that is monotonic in each operand while the others stand still."""
    if op.kind in _RISING:
        return Bound.hull([_apply(op, *(x.low for x in operands)), _apply(op, *(x.high for x in operands))])
    return Bound.hull([_apply(op, *corner) for corner in product(*(x.ends for x in operands))])


def _wrapped(op: Op, bound: Bound) -> Bound:
    dtype = op.result.dtype
    if dtype.bits == 64:
        return bound
    least, span = dtype.range[0], 1 << dtype.bits
    laps = (bound.low - least) // span
    split = laps != (bound.high - least) // span
    return Bound(bound.low - laps * span, bound.high - laps * span).unless(split, dtype)


def _spans_zero(x: Bound) -> Array:
    """A bound from 0 to 0 counts, since the sign of its zero is in doubt."""
    return np.asarray((x.low <= 0) & (x.high >= 0) & (not x.exact))


def _magnitude(x: Bound) -> Bound:
    sizes = Bound.hull([np.abs(end) for end in x.ends])
    return Bound(np.where(_spans_zero(x), 0, sizes.low), sizes.high)


def _multiply(op: Op, x: Bound, y: Bound) -> Bound:
    if x is not y:
        return _corners(op, x, y)
    size = _magnitude(x)
    return Bound(size.low * size.low, size.high * size.high)


def _divide(op: Op, x: Bound, y: Bound) -> Bound:
    return _corners(op, x, y).unless(_spans_zero(y), op.result.dtype)


def _remainder(op: Op, x: Bound, y: Bound) -> Bound:
    quotients = Bound.hull([np.trunc(top / bottom) for top, bottom in product(x.ends, y.ends)])
    return _corners(op, x, y).unless(quotients.uncertain | _spans_zero(y), op.result.dtype)


def _power(op: Op, x: Bound, y: Bound) -> Bound:
    if not op.result.type.is_float:
        return _corners(op, x, y).unless(x.uncertain | y.uncertain, op.result.dtype)
    # The only turning point or pole is at 0, which may be reached from either side.
    zeros = [np.where(_spans_zero(x), zero, x.low) for zero in (-0.0, 0.0)]
    bound = Bound.hull([_apply(op, base, power) for base, power in product([*x.ends, *zeros], y.ends)])
    return bound.unless((x.low < 0) & y.uncertain)


def _wave(op: Op, x: Bound) -> Bound:
    return Bound.around(_apply(op, x.middle), x.radius)  # the slope of a sine is at most 1


def _equal(op: Op, x: Bound, y: Bound) -> Bound:
    return Bound((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def _cast(op: Op, x: Bound) -> Bound:
    if op.result.dtype is not BOOL:
        return _corners(op, x)
    return Bound(~((x.low <= 0) & (x.high >= 0)), (x.low != 0) | (x.high != 0))


def _select(op: Op, condition: Bound, x: Bound, y: Bound) -> Bound:
    sides: Any = ((x.low, y.low), (x.high, y.high))
    return Bound.hull([np.where(holds, *side) for holds in condition.ends for side in sides])


_SPECIAL: dict[str, Callable[..., Bound]] = {
    "abs": lambda op, x: _magnitude(x),
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "sin": _wave,
    "cos": _wave,
    "eq": _equal,
    "cast": _cast,
    "select": _select,
}
