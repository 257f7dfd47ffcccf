"""Checks that one graph computes the same as another, region by region."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Data, Op, Value
from npusim.ops.bounds import real
from npusim.verify.codes import bias_steps, has_codes
from npusim.verify.graphs import Flat, Held, Reference, run
from npusim.verify.ideal import ideal_lowering
from npusim.verify.judge import Finding, Judge
from npusim.verify.links import Link, Linker, Links, sketches
from npusim.verify.probes import PATTERNS, REAL, Prober
from npusim.verify.regions import RegionPair
from npusim.verify.signatures import content, derivation, leaves, outline, signature
from npusim.verify.weights import WeightTracer

_WITNESS = "single weights"
_UNSURE = 0.25  # a check that could miss an error of this size is worth a note
_UNSEEN_FACTOR = 2.0**-9  # the tolerance of an f16 weight, within which a folded factor can hide
_MAX_REPRIEVES = 12  # larger regions in which a difference may vanish

_Trial = tuple[str, Sequence[Data]]  # the name of some inputs, and their data


@dataclass(frozen=True)
class Mismatch:
    region: RegionPair
    probe: str
    finding: Finding
    cuts: Sequence[Data]


@dataclass(eq=False)
class _Suspect:
    """A difference that later ops may yet undo, as a softmax undoes a shift."""

    first: Mismatch
    place: int
    trials: int = 0
    visible: float = 0.25  # a check with a blunter bound than this would not see it


@dataclass
class Findings:
    links: Links
    mismatch: Mismatch | None = None
    residue: float = 0.0  # the least that the mismatch shrank to in larger regions
    changed: int = 0
    distinct: int = 0
    losses: list[tuple[RegionPair, float]] = field(default_factory=list)
    cured: list[RegionPair] = field(default_factory=list)  # these give numbers where the source gives NaN
    unsure: list[tuple[RegionPair, float]] = field(
        default_factory=list
    )  # with the error that could hide there


def compare(
    source: Flat, lowered: Flat, inputs: Held, lossy: bool, known: Mapping[Value, Array] | None = None
) -> Findings:
    """`known` has sketches of the source's values if `lowered` is another model, whose names may mean nothing."""
    weights = WeightTracer(source.graph, lossy, bias_steps(lowered.graph))
    found = _compare(source, lowered, inputs, weights, known)
    if (
        known
        and found.mismatch
        and found.residue < _UNSEEN_FACTOR
        and _lacks_constants(found.mismatch.region)
    ):
        # Weights with a factor near 1 folded in look like mere roundings of the source's, so it seems lost.
        again = _compare(source, lowered, inputs, weights.untraced(), known)
        return found if again.mismatch else again
    return found


def _lacks_constants(region: RegionPair) -> bool:
    theirs, ours = (
        sum(x.type.size > 1 for x in graph.constants) for graph in (region.source, region.lowered)
    )
    return theirs > ours


def _compare(
    source: Flat, lowered: Flat, inputs: Held, weights: WeightTracer, known: Mapping[Value, Array] | None
) -> Findings:
    foreign = known is not None
    linker = Linker(source.graph, lowered.graph, weights, keeps_widening=foreign)
    sweep = _RegionWalk(source, lowered, inputs, weights, linker, foreign)
    if not foreign and not (found := sweep.run(linker.by_name(), reprieves=0)).mismatch:
        return found
    try:
        links = linker.by_value(inputs, known or sketches(source.graph, inputs))
    except NpusimError:  # the lowering cannot run on these inputs, and its regions will show where
        links = linker.by_name()
    return sweep.run(links, _MAX_REPRIEVES)


class _RegionWalk:
    def __init__(
        self, source: Flat, lowered: Flat, inputs: Held, weights: WeightTracer, linker: Linker, foreign: bool
    ) -> None:
        self.source, self.lowered, self.weights = source, lowered, weights
        self.linker, self.foreign = linker, foreign
        self.reference, self.prober = Reference(source.graph, inputs), Prober(source, inputs)

    def run(self, links: Links, reprieves: int) -> Findings:
        """A region that fails may only have been cut in the wrong place. So its link is dropped, and it is a
        fault unless the larger regions after it pass, with bounds that are sharp enough to have seen it."""
        self.found, self.passed = Findings(links), set[Hashable]()
        linked = Counter(link.source for link in links.values())
        suspects: dict[Op, _Suspect] = {}
        for value, link, is_output in self._places(links):
            op, own = value.producer, links.get(value) == link
            if op and own and link.perm is None and link.source in self.linker.twins(value, links):
                continue
            region = RegionPair.at(value, link, links, linked, whole=own or value not in links)
            earlier = list(dict.fromkeys(suspects[x] for x in region.ours.ops if x in suspects))
            mismatch = self._check(region, earlier)
            if mismatch and not is_output and (better := self._relinked(region)):
                links[value] = better
                linked[better.source] += 1
                linked -= Counter([link.source])
                mismatch = self._check(RegionPair.at(value, better, links, linked, whole=True), earlier)
            if mismatch is None:
                continue
            suspect = min(earlier, key=lambda x: x.place, default=_Suspect(mismatch, len(suspects)))
            suspect.trials += 1
            suspect.visible = min(suspect.visible, mismatch.finding.error / 4)
            hopeless = mismatch.finding.final or (earlier and mismatch.finding.resolution >= suspect.visible)
            if is_output or op is None or hopeless or suspect.trials > reprieves:
                return replace(self.found, mismatch=suspect.first, residue=4 * suspect.visible)
            suspects[op] = suspect
            linked -= Counter([links.pop(value).source])
        return self.found

    def _relinked(self, region: RegionPair) -> Link | None:
        """After a loss or a fault, values only resemble the source's. From right inputs they equal them."""
        if not self.linker.is_guess(region.value):
            return None
        ideal = ideal_lowering(region.source, region.lowered, self.weights).graph
        try:
            (data,) = run(ideal, dict(zip(ideal.inputs.values(), self.reference.read(region.cuts))))
        except NpusimError:
            return None
        return self.linker.better(region.value, region.link, real(data))

    def _places(self, links: Links) -> Iterator[tuple[Value, Link, bool]]:
        """Each linked value in order, then each output that is not among them. Outputs are final."""
        outputs = {
            (x, Link(self.source.graph.outputs[name])): None for name, x in self.lowered.graph.outputs.items()
        }
        for op in self.lowered.graph.ops:
            yield from ((x, links[x], (x, links[x]) in outputs) for x in op.results if x in links)
        yield from ((x, link, True) for x, link in outputs if links.get(x) != link)

    def _check(self, region: RegionPair, earlier: Sequence[_Suspect]) -> Mismatch | None:
        """What shows the region to be wrong, or keeps it from clearing an earlier suspect."""
        judge, found = Judge(region, self.weights, self.foreign), self.found
        found.changed += 1
        for suspect in earlier:
            for probe, cuts in self._again(judge, suspect.first.probe):
                if (error := judge.difference(cuts)) >= suspect.visible:
                    return Mismatch(region, probe, Finding("the difference is still there", error), cuts)
                if (finding := judge(cuts)).reason or finding.resolution >= suspect.visible:
                    return Mismatch(
                        region, probe, finding if finding.reason else replace(finding, error=np.inf), cuts
                    )
        for probe, cuts in () if judge.is_plain else self._trials(judge):
            if (finding := judge(cuts)).reason:
                # Weights that give nearly the right values on real inputs are not misplaced, but wrong.
                if probe == _WITNESS and judge.difference(self.reference.read(region.cuts)) < _UNSURE:
                    finding = replace(finding, final=True)
                return Mismatch(region, probe, finding, cuts)
            if finding.cures_nan and region not in found.cured[-1:]:
                found.cured.append(region)
            if probe == REAL and finding.resolution > _UNSURE:
                found.unsure.append((region, finding.resolution))
        if judge.declares_loss and region.theirs.ops:
            *cuts, want = self.reference.read([*region.cuts, region.link.source])
            found.losses.append((region, judge.loss(cuts, want)))
        return None

    def _trials(self, judge: Judge) -> Iterator[_Trial]:
        """The inputs that no region of this structure has passed. A key is entered once all of its have."""
        region = judge.region
        if (key := _derivations(judge)) not in self.passed:
            yield from self._real(judge)
            self.passed.add(key)
        prefix = self.prober.prefix(region.cuts, bool(region.one_sided))
        inputs = list(prefix.inputs.values())
        context = signature(prefix, lambda x: None if x.recipe else inputs.index(x))
        # Scales and zero points differ from layer to layer, and no probe depends on them.
        form = judge.signatures((lambda x: None) if has_codes(region.lowered) else outline, ideal=False)
        if (form, context) not in self.passed:
            self.found.distinct += 1
            yield from self.prober.inputs(prefix, PATTERNS)
            self.passed.add((form, context))

    def _real(self, judge: Judge) -> Iterator[_Trial]:
        cuts = self.reference.read(judge.region.cuts)
        yield REAL, cuts
        if witness := judge.witness(cuts):
            yield _WITNESS, witness

    def _again(self, judge: Judge, probe: str) -> Iterator[_Trial]:
        """The inputs of one name."""
        if probe not in PATTERNS:
            return (trial for trial in self._real(judge) if trial[0] == probe)
        return self.prober.inputs(
            self.prober.prefix(judge.region.cuts, bool(judge.region.one_sided)), [probe]
        )


def _derivations(judge: Judge) -> Hashable:
    """Equal for regions that do the same to their inputs, and to weights that both sides have."""
    theirs, ours = ({part for x in graph.constants for part in _parts(x)} for graph in judge.ideal_graphs)
    numbers: dict[Hashable, int] = defaultdict(count().__next__)

    def part(found: Hashable) -> Hashable:
        return numbers[found] if found in theirs and found in ours else found

    def constant(x: Value) -> Hashable:
        if x.type.size == 1:
            return content(x)
        return part(content(x)) if x.small() is not None else derivation(x.recipe, part)

    # Whether values that only one side reads are equal is a matter of this very place.
    return (
        judge.signatures(constant, ideal=True),
        judge.signatures(outline, ideal=False),
        *judge.region.one_sided,
    )


def _parts(constant: Value) -> Iterator[Hashable]:
    assert constant.recipe is not None
    yield from [content(constant)] if constant.small() is not None else leaves(constant.recipe)
