"""A quick way to the codes of a quantiser, which knows when it is wrong.

What comes before the rounding is nearly a straight line in the tensors, so a multiply-add for each gives the
code with 16 bits of fraction. The line carries a bound on its distance from what the chain's own steps give.
Only where a value lies that close to a tie must the chain itself be run, so no bit changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import F32, I32, U8, U16, Val
from npusim.kernels.elementwise.elementary import lane_bits
from npusim.kernels.elementwise.fixed_point import scale_parts
from npusim.kernels.elementwise.terms import Term

Operands = Mapping[Term, Val]

TOGETHER = 4
"""The vectors whose codes are found at once, and fill one."""

_ROUNDOFF = 2.0**-24  # of one float32 operation, relative to its result
_UNDERFLOW = 2.0**-100  # More than a product can lose by it, even after multiplying a 32-bit integer.
_ONE = 2.0**16
_BYTES = {"i8": (-128, 127), "u8": (0, 255)}


class _Line(NamedTuple):
    """The sum of `offset` and of each term times its slope. At most one term is wider than a byte."""

    slopes: dict[Term, Val]
    offset: Val
    size: Val  # No partial sum is greater, the wide term aside.
    error: Val  # Likewise.
    drift: int = 0  # The roundings that the wide term has met, here or in the chain.
    is_bare: bool = False

    @property
    def is_wide(self) -> bool:
        return any(term.dtype not in _BYTES for term in self.slopes)

    def plus(self, other: "_Line") -> "_Line":
        offset = self.offset + other.offset
        error = self.error + other.error + abs(offset) * _ROUNDOFF
        size, drift = self.size + other.size, self.drift + other.drift
        return _Line(self.slopes | other.slopes, offset, size, error, drift)

    def scaled(self, factor: Val, how: Callable[[Val, Val], Val] = Val.__mul__) -> "_Line":
        slopes = {term: how(slope, factor) for term, slope in self.slopes.items()}
        size, error = (how(x, abs(factor)) for x in (self.size, self.error))
        line = _Line(slopes, how(self.offset, factor), size, error + _UNDERFLOW, self.drift)
        # A lone term with a slope of 1 takes a factor as it is.
        return line if self.is_bare and how is Val.__mul__ else line.rounded()

    def rounded(self, by: float = 0) -> "_Line":
        """After one more float32 rounding, and an absolute error of `by`."""
        return self._replace(error=self.size.fma(_ROUNDOFF, self.error + by), drift=self.drift + self.is_wide)

    def provided(self, holds: Val) -> "_Line":
        return self._replace(error=holds.select(self.error, math.nan))


def _is_fixed(term: Term) -> bool:
    return all(x.is_parameter for x in term.operands)


def _float(term: Term, operands: Operands) -> Val:
    return term.evaluate(operands).to(F32)


def _line(term: Term, parameters: Operands) -> _Line:
    """What cannot be seen through is a term of its own, which the chain's steps work out."""
    zero = next(iter(parameters.values())).to(F32).like(0)
    if _is_fixed(term):
        value = _float(term, parameters)
        line = _Line({}, value, abs(value), zero)
    elif term.dtype in _BYTES:
        return _Line({term: zero.like(1)}, zero, zero.like(255), zero)
    elif found := _through(term, parameters):
        # Integers are exact, unless they wrap or saturate.
        return found.rounded() if term.dtype == "f32" else found.provided(found.size < 2**30)
    else:
        line = _Line({term: zero.like(1)}, zero, zero, zero, is_bare=True)
    return line if term.dtype == "f32" else line.rounded()


def _through(term: Term, parameters: Operands) -> _Line | None:
    line = None
    match term.kind, term.terms:
        case "cast", (x,) if x.dtype in _BYTES:
            line = _line(x, parameters)
        case "add" | "sub", (x, y):
            left, right = _line(x, parameters), _line(y, parameters)
            if not (left.is_wide and right.is_wide) and left.slopes.keys().isdisjoint(right.slopes):
                negated = {term: -slope for term, slope in right.slopes.items()}
                line = left.plus(
                    right if term.kind == "add" else right._replace(slopes=negated, offset=-right.offset)
                )
        case "mul", (x, y) if _is_fixed(y):
            line = _line(x, parameters).scaled(_float(y, parameters))
            line = line if y.dtype == "f32" else line.rounded()
        case "div", (x, y) if _is_fixed(y) and term.dtype == "f32":
            divisor = _float(y, parameters)  # A huge one could hide that the chain overflows before it.
            line = _line(x, parameters).scaled(divisor, Val.__truediv__).provided(abs(divisor) < 2.0**64)
        case "apply_scale", _:
            line = _scaled(term, parameters)[0].rounded(0.75)  # The most that double rounding moves it.
    return None if line and line.is_wide and term.dtype != "f32" else line


def _scaled(term: Term, parameters: Operands) -> tuple[_Line, Val | None]:
    """An `apply_scale` before it rounds, and how far double rounding moves a positive operand first."""
    x, multiplier, shift = term.terms
    factor, nudge = scale_parts(multiplier.evaluate(parameters), shift.evaluate(parameters).to(I32))
    line, rounding = _line(x, parameters).scaled(factor).rounded(), term.attrs["rounding"]
    return line.rounded() if rounding == "float" else line, nudge if rounding == "double" else None


class _Rounding(NamedTuple):
    """The parts of a chain that gives codes."""

    steps: Term  # An `apply_scale`, or else a quotient whose dividend has the limits.
    low: Term
    high: Term
    zero: Term
    dtype: str
    moved: Term | None = None  # What is added to the codes, as u8.

    @staticmethod
    def of(chain: Term) -> "_Rounding | None":
        match chain:
            case Term(kind="add", terms=(Term(kind="cast", terms=(codes,)), moved)) if moved.is_parameter:
                return (found := _Rounding.of(codes)) and found._replace(moved=moved)
            case Term(kind="cast", terms=(Term(kind="add", terms=(inside, zero)),)) if chain.dtype in _BYTES:
                quotient = inside.terms[0] if inside.kind == "round" else None
                match quotient.terms[0] if quotient else inside:
                    case Term(kind="min", terms=(Term(kind="max", terms=(x, low)), high)):
                        return _Rounding(
                            x / quotient.terms[1] if quotient else x, low, high, zero, chain.dtype
                        )
        return None

    def line(self, parameters: Operands) -> tuple[_Line, list[Val], list[Val]]:
        """What is rounded, how far a negative and a positive term are moved first, and the limits."""
        limits = [_float(x, parameters) for x in (self.low, self.high)]
        if self.steps.kind == "div":
            divisor = _float(self.steps.terms[1], parameters)
            line = _line(self.steps, parameters).provided((divisor > 0) & (limits[0] <= limits[1]))
            return line, [], [(x / divisor).intrinsic("rint") for x in limits]
        (line, nudge), zero = _scaled(self.steps, parameters), _float(self.zero, parameters)
        least, greatest = _BYTES[self.dtype]  # Beyond these the codes would wrap.
        line = line.provided(
            (limits[0] <= limits[1]) & (limits[0] + zero >= least) & (limits[1] + zero <= greatest)
        )
        if nudge is not None and not line.is_wide:
            line, nudge = line._replace(error=line.error + abs(nudge)), None
        # Under a ReLU, it does not matter which way a negative result was moved.
        return (
            line,
            [(limits[0] < 0).select(x, abs(x)) for x in (() if nudge is None else (-nudge, nudge))],
            limits,
        )


def rounds_to_bytes(chain: Term) -> bool:
    return _Rounding.of(chain) is not None


class Estimate(NamedTuple):
    """A line in steps of 2**-16, for the columns of one, two or four vectors. It gives codes as u8."""

    slopes: list[Val]
    starts: list[Val]  # One, or those for a negative term and for any other.
    doubt: Val  # Fractions below this may belong to the code before.
    low: Val
    high: Val
    moved: Val  # What makes those codes the chain's own.

    @staticmethod
    def of(chain: Term, parameters: Operands) -> tuple[list[Term], "Estimate"]:
        """The terms that the slopes multiply, and the line."""
        rounding = _Rounding.of(chain)
        assert rounding
        (line, nudges, limits), least = rounding.line(parameters), _BYTES[rounding.dtype][0]
        zero, slopes = _float(rounding.zero, parameters) - least, [x * _ONE for x in line.slopes.values()]
        low, high = ((x + zero).max(0).min(255) for x in limits)
        offset, reach = line.offset + zero, abs(low - zero).max(abs(high - zero)) + 1
        # The offset rounds up to three times, and the running sum once for each term: last below 2**24.
        sums = abs(offset) * 3 + (abs(offset) + line.size) * (len(slopes) - 1) + 136
        error = (reach + line.size).fma(line.drift, sums).fma(_ROUNDOFF, line.error)
        for slope in slopes:
            error = slope.fma(0, error)  # NaN if it has overflowed
        # The line runs this far ahead, so that only a small fraction casts doubt on the whole part.
        margin = error * (1.01 * _ONE)
        usable = (margin < _ONE / 8) & (reach < 1024) & zero.intrinsic("floor").eq(zero)
        start = usable.select(offset.fma(_ONE, margin + _ONE / 2), math.nan)  # A NaN leaves no fraction.
        starts = [nudge.fma(_ONE, start) for nudge in nudges] or [start]
        low, high = (x.to(I32).to(U8) for x in (low, high))
        moved = (rounding.moved.evaluate(parameters) if rounding.moved else low.like(0)) + -least
        doubt = usable.select(margin.fma(2, 1), 1).to(I32)
        return list(line.slopes), Estimate(slopes, starts, doubt, low, high, moved)

    def ready(self, hold: bool) -> "Estimate":
        """In the form that `codes` takes. To `hold` it keeps LLVM from moving a part of its making into a loop."""
        lanes = self.doubt.code.isa.lanes

        def held(x: Val) -> Val:
            return joined([part.pinned() for part in _registers(x)]) if hold else x

        limits = (joined([x] * (TOGETHER * lanes // x.lanes)) for x in (self.low, self.high, self.moved))
        doubt = reduce(Val.max, _registers(self.doubt)).bitcast(U16)
        return Estimate(
            list(map(held, self.slopes)), list(map(held, self.starts)), *map(held, (doubt, *limits))
        )

    def codes(self, pieces: Sequence[Sequence[Val]]) -> tuple[Val, Val]:
        """From the terms of pieces that make up `TOGETHER` vectors: their codes, and whether any is in doubt."""
        isa = self.doubt.code.isa
        fixed = [isa.truncate(x) for terms in pieces for x in _registers(self._steps(terms))]
        codes = isa.saturated_upper_halves(fixed).max(self.low).min(self.high) + self.moved
        least = reduce(Val.min, (x.bitcast(U16) for x in fixed))
        return codes.pinned(), lane_bits(least < self.doubt).ne(0)

    def _steps(self, terms: Sequence[Val]) -> Val:
        total, *nudged = self.starts
        for x, slope in zip(terms, self.slopes):
            total = x.to(F32).fma(slope, (x < 0).select(total, *nudged) if nudged else total)
        return total


def _registers(x: Val) -> list[Val]:
    lanes = x.code.isa.lanes * 32 // x.kind.bits
    return [x.shuffle(range(first, first + lanes)) for first in range(0, x.lanes, lanes)]
