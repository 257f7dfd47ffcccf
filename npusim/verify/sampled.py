"""How far right arithmetic may stray over many ops, found by doing it with random rounding errors.

A derived bound takes the worst case of every op, and after a few layers it allows anything. This one is sampled,
and grows only as errors really do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isinf, sqrt

import numpy as np

from npusim.ir import F16, F32, Array, Data, DType, Op, Value, decomposition, definition, interpret
from npusim.ir.traits import is_composite, ulps
from npusim.ops.bounds import enclose_op, real, roundoff
from npusim.ops.reference import constant_data, evaluate_op, round_to
from npusim.verify.measure import HUGE, sketch

MARGIN = 16  # times the largest error seen, within which a right result must lie
_DRAWS = 4
_STEPS = ("round", "floor", "ceil")


@dataclass(frozen=True, eq=False)
class Spread:
    """A tensor in real arithmetic, and as several runs with rounding errors give it."""

    centre: Data
    draws: Sequence[Data]
    jumps: bool = False
    """Whether a run has rounded a code or decided a comparison the other way."""

    @staticmethod
    def exactly(data: Data) -> "Spread":
        return Spread(data, [data] * _DRAWS)

    @staticmethod
    def of_constant(x: Value) -> "Spread":
        return Spread.exactly(constant_data(x))

    @property
    def is_exact(self) -> bool:
        return all(draw is self.centre for draw in self.draws)

    def deviation(self) -> Array:
        centre, found = real(self.centre), np.zeros(self.centre.shape)
        for draw in () if self.is_exact else self.draws:
            found = np.maximum(found, gaps(real(draw), centre))
        return np.asarray(found)

    def tolerance(self, unit: float) -> Array:
        """Of each element. `unit` is the relative rounding error of the type that holds the result."""
        centre, deviation = real(self.centre), self.deviation()
        if centre.dtype.kind != "f":
            return deviation
        size = np.nan_to_num(np.abs(centre), posinf=0)
        if self.jumps:
            return np.asarray(deviation + MARGIN * unit * (size + typical(size)))
        # A few runs may all miss one element by chance, but hardly its whole row.
        rows = np.where(size < HUGE, deviation, 0).mean(-1, keepdims=True) if size.ndim and size.size else 0
        return np.asarray(MARGIN * np.maximum(np.maximum(deviation, rows), unit * (size + typical(size))))

    def excess(self, got: Array, unit: float, budget: Array | float = 0.0) -> Array:
        """How far each element lies outside its tolerance."""
        tolerance, apart = self.tolerance(unit), gaps(got, real(self.centre))
        with np.errstate(invalid="ignore"):
            excess = np.where(np.isinf(tolerance), 0, np.maximum(apart - tolerance - budget, 0))
        # After one code has flipped, others flip anywhere. So only their size and their number can be judged.
        if self.jumps and excess.max() <= 2 * tolerance.max() and excess.mean() <= 2 * tolerance.mean():
            return np.zeros_like(excess)
        return excess


def gaps(got: Array, want: Array) -> Array:
    """Absolute differences. Equal infinities, and two NaNs, do not differ."""
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.asarray(np.abs(np.subtract(got, want, dtype=float)))
    if np.isfinite(apart).all():
        return apart
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.nan_to_num(apart, nan=np.inf, posinf=np.inf))


def typical(values: Array) -> float:
    """The size of an ordinary element, whatever zeros and masks lie beside it."""
    sizes = np.abs(sketch(values))
    sizes = sizes[(sizes > 0) & (sizes < HUGE)]
    return float(np.median(sizes)) if sizes.size else 0.0


class Sampler:
    """A step for `stream`. Every float is taken to be held no more finely than in `precision`."""

    def __init__(self, precision: DType = F32) -> None:
        self.precision, self.rng = precision, np.random.default_rng(0)

    def held_in(self, x: Value) -> DType:
        return max((x.dtype if x.type.is_float else F32, self.precision), key=roundoff)

    def __call__(self, op: Op, operands: Sequence[Spread]) -> Sequence[Spread]:
        if definition(op.kind).arithmetic:
            centres = [x.centre for x in operands]
            if all(x.is_exact for x in operands):
                return [Spread.exactly(evaluate_op(op, centres, rounded=True)[0])]
            # Such an op may jump anywhere, as a table does.
            pushed = (
                [real(x.centre) + sign * self._push(x) for x in operands] for sign in (1, -1) * (_DRAWS // 2)
            )
            centre, *draws = (evaluate_op(op, given, rounded=True)[0] for given in (centres, *pushed))
            return [Spread(centre, draws, jumps=True)]
        if is_composite(op):
            return interpret(decomposition(op), operands, self, Spread.of_constant)
        centres, lost = list(evaluate_op(op, [x.centre for x in operands])), ulps(op)
        if not lost and all(x.is_exact for x in operands):
            return list(map(Spread.exactly, centres))
        floats = [x.type.is_float for x in op.operands]
        decides = any(floats) and (op.kind in _STEPS or not op.results[0].type.is_float)
        pushes = [self._push(x) if decides and is_float else None for x, is_float in zip(operands, floats)]
        runs = []
        for index in range(_DRAWS):
            given = [
                x.draws[index] if y is None else real(x.centre) + (-1) ** index * y
                for x, y in zip(operands, pushes)
            ]
            runs.append(self._rounded(op, given, lost))
        spreads = [Spread(centre, draws) for centre, *draws in zip(centres, *runs)]
        jumps = any(x.jumps for x in operands) or (decides and bool(spreads[0].deviation().any()))
        return [Spread(x.centre, x.draws, jumps) for x in spreads]

    @staticmethod
    def _push(x: Spread) -> Array:
        """Enough to cross every threshold that the operand's error could cross."""
        deviation = np.nan_to_num(x.deviation(), posinf=0)
        return np.asarray(deviation * (1 if x.jumps else MARGIN / 4))

    def _noise(self, size: Array | float, shape: tuple[int, ...]) -> Array:
        return np.asarray(size * (self.rng.random(shape, np.float32) * 2 - 1))

    def _rounded(self, op: Op, operands: list[Data], lost: float) -> Sequence[Data]:
        result = op.results[0]
        if not (lost and result.type.is_float):
            return evaluate_op(op, operands)
        dtype, summed = self.held_in(result), 0.0
        (unit, spacing), largest = roundoff(dtype), dtype.range[1]
        if isinf(lost):
            acc = DType(op.attrs.get("acc", F32))
            largest = min(largest, acc.range[1])
            # Errors in the terms show even where the terms cancel.
            summed, lost = roundoff(acc)[0] * sqrt(_terms(op)), 0.5
            if isinstance(x := operands[0], np.ndarray) and x.dtype.kind == "f":
                operands = [
                    x * (1 + self._noise(summed + roundoff(self.precision)[0], x.shape)),
                    *operands[1:],
                ]
        exact, *others = evaluate_op(op, operands)
        values = real(exact)
        size = np.nan_to_num(np.abs(values), posinf=0)
        error = (2 * lost * unit + summed) * size + spacing
        if lost <= 0.5 and not summed:
            error = np.where(values == round_to(values, dtype), 0, error)  # which has nothing to round
        with np.errstate(invalid="ignore", over="ignore"):
            noisy = values + self._noise(error, values.shape)
            return np.where(np.abs(noisy) > largest, noisy * np.inf, noisy), *others


class Overflows(Sampler):
    """Its runs hold NaN wherever a partial sum of some order could overflow, and in all that follows from one.
    The total does not show that, so each sum's own derived bound is asked."""

    def __call__(self, op: Op, operands: Sequence[Spread]) -> Sequence[Spread]:
        spreads = super().__call__(op, operands)
        if op.attrs.get("acc") != F16 or not definition(op.kind).bound:
            return spreads
        (spread,), draws = spreads, []
        for index, draw in enumerate(spread.draws):
            (bound,) = enclose_op(op, [x.draws[index] for x in operands])
            draws.append(np.where(np.isinf(bound.radius), np.nan, real(draw)))
        return [Spread(spread.centre, draws, spread.jumps)]


def _terms(op: Op) -> float:
    """About how many terms each element of a result adds up."""
    shapes, macs = [x.shape for x in (op.results[0], *op.operands)], definition(op.kind).macs
    work = macs(op, shapes) if macs else op.operands[0].type.size
    return max(work / max(op.results[0].type.size, 1), 16)
