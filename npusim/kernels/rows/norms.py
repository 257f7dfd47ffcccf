"""Softmax and the norms, over f32 rows. Each does just what its decomposition does, in the same order."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Float, Kernel, emitted, variants
from npusim.kernels.codegen.nest import Walk, vectors
from npusim.kernels.codegen.vector import F32, I32, Val
from npusim.kernels.elementwise.elementary import exp, log
from npusim.kernels.elementwise.regions import finish
from npusim.kernels.rows.reductions import LANES


class RowJob(NamedTuple):
    """A chunk's rows go through the scratch to the epilogue, unless `out` says where they belong."""

    rows: Walk  # The input, and the number of each row.
    length: Val
    epilogue: Val
    out: Val
    stride: Val  # Bytes from row to row, of `out` or else in the scratch.

    def each(self, e: Emitter) -> Iterator[tuple[Ptr, Ptr]]:
        """A loop that gives each row of the input, and the place for its result."""
        direct = self.out.ne(0)
        top, pending = e.var(0), e.var(0)

        def flush() -> None:
            with e.when(~direct):
                finish(e, self.epilogue, e.pointer(e.scratch, F32), self.stride, top, pending, 0, self.length)
            pending.set(0)

        for x, row in self.rows.each(e, 2):
            with e.when(row.ne(top + pending)):  # An extent leaves gaps between the rows.
                flush()
                top.set(row)
            place = direct.select(self.out + row * self.stride, e.scratch + pending * self.stride)
            yield e.pointer(x, F32), e.pointer(place, F32)
            pending.set(pending + 1)
        flush()


def _sum(e: Emitter, x: Ptr, length: Val, term: Callable[[Val], Val], keep: Ptr | None = None) -> Val:
    """The sum of `term` over a row, in the lanes of `reduce`. The terms are stored in `keep`, if given."""
    total = e.var(e.const(0, F32, LANES))
    for i, lanes, count in vectors(e, length, 2 * LANES, LANES):
        terms = term((x + i).load(lanes, count))
        if keep is not None:
            (keep + i).store(terms, count)
        if count is None:
            for half in terms.halves():
                total.set(total + half)
        else:
            total.set(total + (e.iota(lanes) < count.to(I32)).select(terms, 0))
    return total.reduce(operator.add)


def _peak(e: Emitter, x: Ptr, length: Val) -> Val:
    """The greatest element. It may miss a NaN, but that reaches the whole row through the sum."""
    peak = e.var(e.const(-math.inf, F32, LANES))
    for i, lanes, count in vectors(e, length, 2 * LANES, LANES):
        values = (x + i).load(lanes, count, fill=-math.inf)
        peak.set(peak.max(Val.max(*values.halves()) if count is None else values))
    return peak.reduce(Val.max)


def _map(e: Emitter, x: Ptr, out: Ptr, length: Val, function: Callable[[Val], Val]) -> None:
    for i, lanes, count in vectors(e, length, 4 * e.lanes, e.lanes):
        (out + i).store(function((x + i).load(lanes, count)), count)


@variants(logarithm=(False, True))
def softmax(logarithm: bool) -> Kernel:
    def one_row(e: Emitter, x: Ptr, out: Ptr, length: Val) -> None:
        peak = _peak(e, x, length)
        if logarithm:
            others = _sum(e, x, length, lambda value: (value - peak).eq(0).select(0, exp(value - peak)))
            excess = others + (_sum(e, x, length, lambda value: (value - peak).eq(0).to(F32)) - 1)
            rounded = excess + 1
            level = log(rounded) + (excess - (rounded - 1)) / rounded
            _map(e, x, out, length, lambda value: value - peak - level)
        else:
            factor = 1 / _sum(e, x, length, lambda value: exp(value - peak), keep=out)
            _map(e, out, out, length, lambda weight: weight * factor)

    @emitted
    def kernel(e: Emitter, rows: RowJob) -> None:
        for x, out in rows.each(e):
            one_row(e, x, out, rows.length)

    return kernel


@variants(centred=(False, True))
def normalise(centred: bool) -> Kernel:
    """Layer norm if `centred`, else RMS norm. Gamma and beta belong to the epilogue."""

    def one_row(e: Emitter, x: Ptr, out: Ptr, length: Val, epsilon: Val) -> None:
        mean = _sum(e, x, length, lambda value: value) / length.to(F32) if centred else None

        def centre(value: Val) -> Val:
            return value if mean is None else value - mean

        squares = _sum(e, x, length, lambda value: centre(value) * centre(value))
        factor = 1 / (squares / length.to(F32) + epsilon).intrinsic("sqrt")
        _map(e, x, out, length, lambda value: centre(value) * factor)

    @emitted
    def kernel(e: Emitter, rows: RowJob, epsilon: Float) -> None:
        for x, out in rows.each(e):
            one_row(e, x, out, rows.length, epsilon)

    return kernel
