"""Decides whether the two sides of a region agree on one set of inputs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import F32, Array, Data, Graph, Op, Value
from npusim.ir.traits import primitives
from npusim.ir.walk import cone
from npusim.ops.bounds import ALGEBRA, Bound, enclose, real, roundoff
from npusim.ops.reference import constant_data, round_to
from npusim.runtime import Executable
from npusim.verify.budgets import Budget
from npusim.verify.findings import Finding
from npusim.verify.graphs import rounded_step, run, stream
from npusim.verify.ideal import Ideal, changes_quantisers, ideal_lowering, ideal_source
from npusim.verify.kernels import execute
from npusim.verify.measure import relative_error, scale_of, worst_place
from npusim.verify.outputs import UNSTABLE
from npusim.verify.overflow import spills_in
from npusim.verify.probes import one_hot
from npusim.verify.regions import ACCUMULATOR, RegionPair
from npusim.verify.signatures import content, signature
from npusim.verify.weights import WeightTracer, coarsest

_UNIT = roundoff(F32)[0]
_BLUNT = 2.0**-12  # a worst-case bound wider than this part of the result is backed by a sampled one
_DRAWS, _MARGIN, _LEAST_SAMPLE = 3, 8, 16


class _Side:
    """One side in real arithmetic. Its constants are read once, for all the inputs that it is given."""

    def __init__(self, ideal: Ideal, other: Ideal) -> None:
        self.graph = ideal.graph
        shared = set(map(content, other.graph.constants))
        self.inexact = {
            x: ideal.tolerance[x]
            for x in self.graph.constants
            if x in ideal.tolerance and content(x) not in shared
        }
        self.constant = cache(constant_data)
        self.tolerance = cache(lambda x: real(self.inexact[x].array()))

    def value(self, cuts: Sequence[Data], constant: Callable[[Value], Data] | None = None) -> Array:
        given = dict(zip(self.graph.inputs.values(), cuts))
        steps = stream(self.graph, given, constant=constant or self.constant)
        return next(real(data) for value, data in steps if value is self.graph.outputs["out"])

    def bound(self, cuts: Sequence[Data]) -> Bound:
        def constant(x: Value) -> Data | Bound:
            return (
                Bound.around(real(self.constant(x)), self.tolerance(x))
                if x in self.inexact
                else self.constant(x)
            )

        return enclose(self.graph, cuts, ALGEBRA, constant)[0]

    def shaken(self, cuts: Sequence[Data], seed: int, sign: int) -> Array:
        """The value with each input moved by a rounding, and each constant by most of its tolerance."""
        rng = np.random.default_rng(seed)

        def shake(x: Array, tolerance: Array) -> Array:
            push = rng.uniform(-0.5, 0.5, x.shape)
            return np.asarray(x + sign * tolerance * (push + np.copysign(0.5, push)))

        moved = {x: shake(real(self.constant(x)), self.tolerance(x)) for x in self.inexact}
        floats = [isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in cuts]
        cuts = [shake(real(x), _UNIT * real(x)) if is_float else x for x, is_float in zip(cuts, floats)]
        return self.value(cuts, lambda x: moved[x] if x in moved else self.constant(x))


class Judge:
    """`foreign` says that the lowering is another model, whose casts are all that it can declare."""

    def __init__(self, region: RegionPair, weights: WeightTracer, foreign: bool, budget: Budget) -> None:
        self.budget = budget
        self.region, self._weights, self._foreign = region, weights, foreign
        ideals = [make(region.source, region.lowered, weights) for make in (ideal_source, ideal_lowering)]
        self._theirs, self._ours = _Side(*ideals), _Side(*ideals[::-1])
        self.ideal_graphs = self._theirs.graph, self._ours.graph

    def signatures(self, constant: Callable[[Value], Hashable], ideal: bool) -> tuple[Hashable, ...]:
        graphs = self.ideal_graphs if ideal else (self.region.source, self.region.lowered)
        return tuple(signature(graph, lambda x: constant(x) if x.recipe else x.name) for graph in graphs)

    @cached_property
    def declares_casts(self) -> bool:
        region = self.region
        if not (self._weights.lossy and region.narrows):
            return False
        pairs = [(region.value, region.link), *region.inputs.items()]
        ends = [(x.dtype, link.source.dtype) for x, link in pairs if x.type.is_float]
        return not self._foreign or any(theirs is F32 or ours is not theirs for ours, theirs in ends)

    @cached_property
    def declares_loss(self) -> bool:
        source, lowered, weights = self.region.source, self.region.lowered, self._weights
        if not weights.lossy:
            return False
        rounded = (
            weights.loses(x) or (x.recipe and not weights.restored(x) and coarsest(x.recipe).type.quantised)
            for x in lowered.constants
        )
        return self.declares_casts or changes_quantisers(source, lowered) or any(rounded)

    @cached_property
    def _same_algebra(self) -> bool:
        theirs, ours = self.signatures(content, ideal=True)
        return theirs == ours

    @property
    def is_plain(self) -> bool:
        """Whether the sides are the same ops but for what is declared, so that no values are needed."""
        return self._same_algebra and (self.declares_casts or not self.region.narrows)

    def loss(self, cuts: Sequence[Data], want: Data) -> float:
        lowered = self.region.lowered
        if not self.region.narrows[ACCUMULATOR]:
            return relative_error(self._rounded(lowered, cuts), want)
        # The reference sums exactly, so only the kernels can say what an f16 accumulator loses.
        return relative_error(execute(Executable(lowered), dict(zip(lowered.inputs, cuts)))[0], want)

    def difference(self, cuts: Sequence[Data]) -> float:
        """The error in real arithmetic, whatever rounding may explain of it."""
        try:
            return relative_error(self._ours.value(cuts), self._theirs.value(cuts))
        except NpusimError:
            return np.inf

    def witness(self, cuts: Sequence[Data]) -> list[Data] | None:
        """Inputs that pick out single weights, if some could not be traced to the source's. Each must then be
        right to within its own step. The first one-hot row, or the first index, picks the worst."""
        graph = self._ours.graph
        unknown = [x for x in self._ours.inexact if x.rank >= 2 and x.type.size >= _LEAST_SAMPLE]
        if not unknown or self.region.one_sided:
            return None
        given, columns = dict(zip(graph.inputs.values(), cuts)), {}
        for ours, theirs in product(unknown, self._theirs.graph.constants):
            if theirs.type == ours.type and ours.rank == 2:
                excess = _gap(real(self._ours.constant(ours)), real(self._theirs.constant(theirs)))
                row, columns[ours.shape[1]] = divmod(
                    int((excess - self._ours.tolerance(ours)).argmax()), ours.shape[1]
                )
                lookups = [
                    op.operands[1] for op in graph.users[ours] if op.kind == "gather" and not op.attrs["axis"]
                ]
                given |= {x: np.full(x.shape, row) for x in cone(lookups).inputs.values()}
        rng = np.random.default_rng(0)
        return [
            one_hot(rng, x.shape, columns.get(x.shape[-1])) if x.type.is_float and x.rank > 1 else data
            for x, data in given.items()
        ]

    def __call__(self, cuts: Sequence[Data]) -> Finding:
        try:
            want = self._theirs.value(cuts)
        except NpusimError:  # an index out of range: the source means nothing on these inputs
            return Finding()
        try:
            with np.errstate(all="ignore"):
                found = Finding() if self._same_algebra else self._algebra(cuts, want)
                return found if found.reason or self.declares_casts else self._rounding(cuts, want, found)
        except NpusimError as error:
            return Finding(f"it fails where the source does not: {error}", np.inf)

    def _algebra(self, cuts: Sequence[Data], want: Array) -> Finding:
        """Compares the sides in real arithmetic."""
        got = self._ours.value(cuts)
        meant = np.isfinite(want)
        cures_nan = bool((np.isnan(want) & ~np.isnan(got)).any())
        allowed = _UNIT * np.abs(want) if want.dtype.kind == "f" else 0
        gaps = np.maximum(_gap(got, want) - self.budget.allowed(want), 0)
        apart = ~np.isnan(want) & (got != want) & ~(meant & (gaps <= allowed))
        if not apart.any():
            return Finding(cures_nan=cures_nan)
        theirs, ours, error = self._theirs.bound(cuts), self._ours.bound(cuts), relative_error(got, want)
        radius = theirs.radius + ours.radius
        if self.budget != Budget():
            apart &= ~(gaps <= radius)
        wrong = apart & (theirs.misses(ours) | (meant & ~np.isfinite(got) & ~theirs.unknown))
        if wrong.any():
            # Where the source itself overflows, a folded constant may have done so already.
            wrong &= ~meant | np.isfinite(self._rounded(self.region.source, cuts))
        resolution = _usual(radius, want)
        if wrong.any():
            misses = np.where(wrong, np.nan_to_num(_gap(got, want), nan=np.inf, posinf=np.inf), 0)
            at, actual = worst_place(misses), self._rounded(self.region.lowered, cuts)
            reason = (
                f"{wrong.sum():,} of {wrong.size:,} values differ by more than rounding explains: "
                f"{list(at)} is {actual[at]:.8g} and should be {want[at]:.8g}"
            )
            if not abs(actual[at] - got[at]) <= misses[at] / 4 and np.isfinite(misses[at]):
                reason += (
                    f", and a difference of {misses[at]:.3g} remains without the rounding that is declared"
                )
            return Finding(reason, error or 1.0, resolution, needed=float(misses.max()))
        if resolution > _BLUNT and want.dtype.kind == "f" and meant.sum() >= _LEAST_SAMPLE:
            # Float64 has errors of its own, which show where a value is all that cancellation has left.
            noise = (_MARGIN * self._noise(cuts, want, got) + 2.0**-26 * np.nan_to_num(radius, posinf=0))[
                meant
            ]
            if np.quantile(gaps[meant], 0.75, method="lower") > np.quantile(noise, 0.75, method="higher"):
                reason = "the values differ by far more than the rounding of its constants moves them"
                return Finding(reason, error, resolution, needed=float(_gap(got, want)[meant].max()))
            resolution = min(resolution, _usual(noise, want[meant]))
        return Finding(resolution=resolution, cures_nan=cures_nan)

    def _noise(self, cuts: Sequence[Data], want: Array, got: Array) -> Array:
        """A worst-case bound grows with every op, until it allows anything. This is what errors really do."""
        noise = _UNIT * np.abs(want)
        for side, still in ((self._theirs, want), (self._ours, got)):
            for seed in range(_DRAWS):
                for sign in (1, -1):
                    noise = np.maximum(noise, _gap(side.shaken(cuts, seed, sign), still))
        return np.asarray(np.nan_to_num(noise, nan=np.inf))

    def _rounding(self, cuts: Sequence[Data], want: Array, found: Finding) -> Finding:
        """Compares the sides in their own types, where no declared cast excuses a difference."""
        region, result = self.region, self.region.link.source
        if not result.type.is_float:
            return found
        got, (unit, spacing) = self._rounded(region.lowered, cuts), roundoff(result.dtype)
        broken = ~np.isfinite(got) & (np.abs(want) < result.dtype.range[1] / 2)
        if broken.any() and np.isfinite(self._rounded(region.source, cuts))[broken].any():
            return Finding("it gives inf or NaN where the source gives a finite result", np.inf)
        if self.declares_loss or (self._foreign and not region.theirs.ops):
            return found
        if not region.narrows:
            error = relative_error(got, want) if self.budget == Budget() else 0.0
            worse = error > UNSTABLE and error > 64 * relative_error(self._rounded(region.source, cuts), want)
            return replace(found, instability=error) if worse else found
        if region.narrows[ACCUMULATOR]:
            return Finding(
                "it sums in f16 where the source does not, and declares no loss",
                self.loss(cuts, want),
                final=True,
            )
        held = self._typed(cuts)
        overflows = spills_in(region.lowered, held) and not spills_in(region.source, held)
        if self._foreign and not overflows and not any(map(_is_half_sum, primitives(region.lowered.ops))):
            return found  # another format need not say in which type an activation is worked out
        (allowed,) = enclose(region.source, held)
        allowed_gap = (
            2 * (allowed.radius + self._ours.bound(held).radius) + 2 * unit * np.abs(allowed.middle) + spacing
        )
        if not (np.isfinite(allowed.middle) & (_gap(got, allowed.middle) > allowed_gap)).any():
            return found
        harm = "overflows" if overflows else "loses precision"
        return Finding(
            f"it {harm} in a half type where the source widens, and declares no loss",
            relative_error(got, allowed.middle),
            final=True,
        )

    def _typed(self, cuts: Sequence[Data]) -> list[Data]:
        return [
            round_to(real(data), x.dtype) if x.type.is_float else data
            for x, data in zip(self.region.cuts, cuts)
        ]

    def _rounded(self, graph: Graph, cuts: Sequence[Data]) -> Array:
        return real(run(graph, dict(zip(graph.inputs.values(), self._typed(cuts))), rounded_step)[0])


def _usual(errors: Array, want: Array) -> float:
    """What nine in ten errors stay below, over the largest value."""
    errors = np.where(np.isfinite(want), errors, 0)
    return float(np.quantile(errors, 0.9, method="higher") / scale_of(want))


def _gap(got: Array, want: Array) -> Array:
    return np.asarray(np.abs(got.astype(np.float64) - want.astype(np.float64)))


def _is_half_sum(op: Op) -> bool:
    return op.kind == "reduce" and op.attrs["kind"] == "sum" and op.operands[0].dtype.bits == 16
