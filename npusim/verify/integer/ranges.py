"""Judges each quantiser's range against what its format must cost on the same values."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npusim.ir import I8, Array, Data, Graph, Op, Value
from npusim.ir.traits import only_moves
from npusim.ir.walk import cone
from npusim.ops.bounds import real
from npusim.ops.reference import evaluate_op
from npusim.verify.findings import Finding, Mismatch
from npusim.verify.graphs import Held, run, stream
from npusim.verify.integer.constants import Rounded, constant_array
from npusim.verify.measure import HUGE, relative_error, rms, rms_error
from npusim.verify.params import QuantParams
from npusim.verify.probes import REAL
from npusim.verify.regions import RegionPair

# The ranges of sigmoid, softmax, tanh and ReLU6, which converters fix whatever the samples show.
_NATURAL = ((0, 1), (-1, 1), (0, 6))
_GROSS = 0.3  # a tensor that loses this much of itself is destroyed
_FAR_OUTSIDE, _FAR_INSIDE = 4, 1 / 48  # fills that no difference between inputs explains
_LEAST_HARM = 0.01  # no quantiser is at fault for an output that is this near
_MAX_TRIED = 6  # suspects whose harm is worked out one by one


@dataclass(frozen=True, eq=False)
class Use:
    """How the source's values use the range of one quantiser."""

    region: RegionPair
    params: QuantParams
    low: float
    high: float
    size: int
    clipped: float
    """The share of the values that lie outside the range."""
    error: float
    sound_error: float
    """That of a range that just holds the values. Both are rms errors, as parts of the tensor."""

    @staticmethod
    def of(region: RegionPair, data: Array) -> "Use":
        params = region.link.params
        assert params is not None
        values = region.link.as_lowered(data, region.value.shape)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not max(-low, high) < HUGE:
            values = np.where(np.abs(values) < HUGE, values, 0)
            low, high = float(values.min(initial=0)), float(values.max(initial=0))
        sound, (least, greatest) = QuantParams.spanning(low, high, params.dtype), params.span
        step, size = float(np.abs(params.scale).max()), rms(values) or 1.0
        outside = np.count_nonzero((values < least - step) | (values > greatest + step)) / max(values.size, 1)
        # A sample may sit on the codes by chance, which no other input would.
        unavoidable = max(rms(sound.rounded(values) - values), float(sound.scale) / 8) / size
        return Use(
            region,
            params,
            low,
            high,
            values.size,
            outside,
            rms(params.rounded(values) - values) / size,
            unavoidable,
        )

    @property
    def fill(self) -> float:
        """How far the values reach into the range: 1 at its nearer end, and more where they are clipped."""
        least, greatest = self.params.span
        step = float(np.abs(self.params.scale).max())
        return max(self.high / max(greatest, step), self.low / min(least, -step))

    @property
    def is_natural(self) -> bool:
        return not self.clipped and any(np.allclose(self.params.span, x, atol=0.02 * x[1]) for x in _NATURAL)

    @property
    def is_erased(self) -> bool:
        return self.size >= 32 and self.fill < _FAR_INSIDE and self.error > _GROSS and self.is_suspect(False)

    def is_suspect(self, typical: bool) -> bool:
        """`typical` says that the inputs are like those that the ranges were chosen for."""
        if self.is_natural or (self.error < 3 * self.sound_error and self.fill <= _FAR_OUTSIDE):
            return False
        clipped = self.clipped * self.size
        if typical and clipped and self._is_misplaced:
            return True
        # The extremes of a few values say little about those of other inputs.
        if self.size < 32:
            most = self.clipped > 0.4 and clipped >= 8
            coarse = self.size >= 4 and self.fill < (1 / 16 if typical and self.size >= 16 else 1 / 64)
            return self.fill > 6 or (typical and most) or coarse
        if not typical:
            return (self.fill > _FAR_OUTSIDE and self.clipped > 0.05) or self.fill < _FAR_INSIDE
        least = 1 / 5 if self.size >= 256 else 1 / 10
        return (self.clipped > 0.005 and clipped >= 16) or self.clipped > 0.3 or not least < self.fill < 2.5

    @property
    def _is_misplaced(self) -> bool:
        """Whether the range clips on one side of 0 and is idle on the other, as a wrong zero point leaves it.
        A symmetric quantiser has no choice."""
        least, greatest = self.params.span
        other, reach = (-least, -self.low) if self.high > greatest else (greatest, self.high)
        if other < (greatest - least) / 5 or abs(least + greatest) < (greatest - least) / 64:
            return False
        return (self.size >= 16 and reach < other / 4) or (
            self.size >= 32 and reach < 0.7 * other and self.error > 0.07
        )

    def applied(self, data: Array, sound: bool) -> Array:
        link, params = self.region.link, self.params
        if sound and not self.is_natural and self.error > self.sound_error:
            params = QuantParams.spanning(self.low, self.high, params.dtype)
        return link.from_lowered(params.rounded(link.as_lowered(data, self.region.value.shape)))

    def complaint(self) -> str:
        least, greatest = self.params.span
        sound = QuantParams.spanning(self.low, self.high, self.params.dtype)
        used = (
            np.ptp(
                np.rint(
                    self.params.steps(
                        np.array([self.low, self.high]).reshape(2, *[1] * self.params.scale.ndim)
                    )
                ),
                axis=0,
            ).max()
            + 1
        )
        harm = (
            f"clips {self.clipped:.1%} of its tensor"
            if self.fill > 1
            else f"leaves its tensor only {used:.0f} of its codes"
        )
        return (
            f"the quantiser {harm}. With {self.params} it holds {least:.4g} to {greatest:.4g}, and the values "
            f"lie from {self.low:.4g} to {self.high:.4g}, for which {sound} would do"
        )


def _rescaled_parts(regions: Sequence[RegionPair]) -> set[Value]:
    """Codes that are rescaled only to be moved into a larger tensor. The range is that tensor's and is judged
    there, since a ReLU after it may live in the range, and other readers of the part never see it."""
    readers = Counter(part for x in regions for part in x.inputs)
    rescaled = {x.value for x in regions if not x.theirs.ops and readers[x.value] == 1}
    joins = (x for x in regions if x.link.params and len(x.inputs) > 1 and all(map(only_moves, x.ours.ops)))
    return rescaled.intersection(part for x in joins for part in x.inputs)


def uses(source: Graph, inputs: Held, regions: Sequence[RegionPair]) -> list[Use]:
    """Of each distinct quantiser, from the source alone, so that one bad range does not spoil the next."""
    by_value: dict[Value, list[RegionPair]] = {}
    parts = _rescaled_parts(regions)
    for region in (each for each in regions if each.value not in parts):
        params, before = (
            region.link.params,
            [link.params for x, link in region.inputs.items() if x not in parts],
        )
        if params and not any(x is params for x in before):
            others = by_value.setdefault(region.link.source, [])
            others += [] if any(x.link.params and x.link.params.equals(params) for x in others) else [region]
    made = stream(cone(by_value), inputs)
    return [Use.of(region, real(data)) for x, data in made for region in by_value.get(x, ())]


class Ranges:
    def __init__(
        self, source: Graph, inputs: Held, regions: Sequence[RegionPair], weights: Mapping[Value, Rounded]
    ) -> None:
        self._source, self._inputs, self._regions, self._weights = source, inputs, regions, weights
        self._uses = uses(source, inputs, regions)

    def mismatches(self, given: bool) -> Iterator[Mismatch]:
        """A poor range is a fault only if the outputs suffer: what follows it may ignore what it loses. One that
        erases its tensor always is, since one input may hardly depend on a branch that others need."""
        fitting = sum(0.35 < x.fill < 1.5 or x.is_natural for x in self._uses)
        typical = given or fitting >= max(1, 0.8 * (len(self._uses) - 1))
        # Outputs may hardly depend on drawn inputs, and so cannot tell that one is destroyed.
        lost = [
            x
            for x in self._uses
            if not x.region.link.source.producer and x.error > _GROSS and x.is_suspect(True)
        ]
        lost += [x for x in self._uses if typical and x not in lost and x.is_erased and not self._is_tied(x)]
        yield from (self._mismatch(x, f"It loses {x.error:.0%} of itself") for x in lost)
        suspects: list[Use | Value] = [*self._erased]
        suspects += sorted(
            (x for x in self._uses if x.is_suspect(typical) and x not in lost), key=lambda x: -x.error
        )
        if not suspects:
            return
        together = self._output_errors(suspects)
        if together.max() < _LEAST_HARM or all(together < 1.5 * (sound := self._output_errors([]))):
            return
        for suspect in suspects[:_MAX_TRIED]:
            errors = self._output_errors([suspect]) if suspects[1:] else together
            gross = not isinstance(suspect, Use) or suspect.error > _GROSS
            harmed = errors > np.maximum(_LEAST_HARM, (1.5 if gross else 2.5) * sound)
            # The mean hides a few values that lie far outside, such as the logit of the right class.
            harmed[1] &= isinstance(suspect, Use) and not gross and suspect.fill > _FAR_OUTSIDE
            if harmed.any():
                error, unavoidable = errors[harmed][0], sound[harmed][0]
                yield self._mismatch(
                    suspect, f"The outputs are off by {error:.1%}, where {unavoidable:.1%} is unavoidable"
                )

    def _is_tied(self, use: Use) -> bool:
        """Whether another tensor has the same range, as converters require of those that are joined."""
        return any(x is not use and x.params.equals(use.params) and not x.is_erased for x in self._uses)

    @cached_property
    def _erased(self) -> dict[Value, Array]:
        """The weights that use fewer values than 4-bit codes have, each as 8-bit codes would hold it."""
        found = {}
        for x, rounded in self._weights.items():
            stored = rounded.stored.value.type
            narrow = stored.quantised or stored.dtype.bits < 8 or stored.size < 64
            if rounded.error > 1 / 16 and not narrow and np.unique(rounded.values).size <= 12:
                weights = constant_array(x)
                if any(rounded.stored.reader in region.ours.ops for region in self._regions):
                    found[x] = QuantParams.spanning(weights.min(), weights.max(), I8).rounded(weights)
        return found

    def _mismatch(self, suspect: Use | Value, harm: str) -> Mismatch:
        op: Op | None
        if isinstance(suspect, Use):
            region, reason, error, op = suspect.region, suspect.complaint(), suspect.error, None
        else:
            rounded, weights = self._weights[suspect], constant_array(suspect)
            op, error = rounded.stored.reader, rounded.error
            region = next(x for x in self._regions if op in x.ours.ops)
            reason = (
                f"the quantiser of the weights '{suspect.name}' leaves them only {np.unique(rounded.values).size} "
                f"distinct values. They reach {np.abs(weights).max():.4g}, which should be the largest code"
            )
        cuts = run(cone(region.cuts), self._inputs)
        return Mismatch(region, REAL, Finding(f"{reason}. {harm}", error, cause="range"), cuts, op)

    @cached_property
    def _exact(self) -> list[Data]:
        return run(self._source, self._inputs)

    def _output_errors(self, kept: Sequence[Use | Value]) -> Array:
        """The rms and the largest, of the source with a sound quantiser in the place of each of the lowering's,
        except those `kept`."""
        changes: dict[Value, list[Callable[[Array], Array]]] = {}
        for use in self._uses:
            changes.setdefault(use.region.link.source, []).append(
                lambda data, use=use: use.applied(data, use not in kept)  # type: ignore[misc]
            )
        weights = {x: rounded.values for x, rounded in self._weights.items()}
        weights |= {x: sound for x, sound in self._erased.items() if x not in kept}

        def changed(x: Value, data: Data) -> Data:
            for change in changes.get(x, ()):
                data = change(real(data))
            return data

        def step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
            operands = [real(weights[x]) if x in weights else data for x, data in zip(op.operands, operands)]
            return list(map(changed, op.results, evaluate_op(op, operands)))

        outputs = run(self._source, {x: changed(x, data) for x, data in self._inputs.items()}, step)
        return np.array([max(map(measure, outputs, self._exact)) for measure in (rms_error, relative_error)])
