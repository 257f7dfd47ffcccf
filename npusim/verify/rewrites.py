"""Checks that one graph computes the same as another, region by region."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Data, Op, Value, definition
from npusim.ops.bounds import real
from npusim.verify.budgets import Budget, Budgets
from npusim.verify.codes import has_codes
from npusim.verify.findings import MAX_FAULTS, Finding, Findings, Mismatch
from npusim.verify.graphs import Flat, Held, Reference, run
from npusim.verify.ideal import ideal_lowering
from npusim.verify.judge import Judge
from npusim.verify.links import Link, Linker, Links, sketches
from npusim.verify.probes import PROBES, REAL, Prober
from npusim.verify.regions import RegionPair
from npusim.verify.signatures import content, derivation, leaves, outline, signature
from npusim.verify.weights import WeightTracer

_WITNESS = "single weights"
_UNSTABLE = (
    "it is right in real arithmetic, but its own rounding ruins the result where the source's does not"
)
_UNSURE = 0.25  # a check that could miss an error of this size is worth a note
_UNSEEN_FACTOR = 2.0**-9  # the tolerance of an f16 weight, within which a folded factor can hide
_MAX_REPRIEVES = 12  # larger regions in which a difference may vanish

_Trial = tuple[str, Sequence[Data]]  # the name of some inputs, and their data


@dataclass(eq=False)
class _Suspect:
    """A difference that later ops may yet undo, as a softmax undoes a shift."""

    first: Mismatch
    place: int
    trials: int = 0
    visible: float = 0.25  # a check with a blunter bound than this would not see it


def compare(
    source: Flat,
    lowered: Flat,
    inputs: Held,
    lossy: bool,
    budgets: Budgets,
    known: Mapping[Value, Array] | None = None,
) -> Findings:
    """`known` has sketches of the source's values if `lowered` is another model, whose names may mean nothing."""

    def walk(weights: WeightTracer) -> Findings:
        linker = Linker(source.graph, lowered.graph, weights, keeps_widening=known is not None)
        regions = _RegionWalk(source, lowered, inputs, weights, linker, budgets, known is not None)
        if known is None and not (found := regions.run(linker.by_name(), reprieves=0)).mismatches:
            return found
        try:
            links = linker.by_value(inputs, known or sketches(source.graph, inputs))
        except NpusimError:  # the lowering cannot run on these inputs, and its regions will show where
            links = linker.by_name()
        return regions.run(links, _MAX_REPRIEVES)

    found = walk(weights := WeightTracer(source.graph, lossy))
    if (
        known
        and found.mismatches
        and found.residue < _UNSEEN_FACTOR
        and _lacks_constants(found.mismatches[0].region)
    ):
        # Weights with a factor near 1 folded in look like mere roundings of the source's, so it seems lost.
        again = walk(weights.untraced())
        return found if again.mismatches else again
    return found


def _lacks_constants(region: RegionPair) -> bool:
    theirs, ours = (
        sum(x.type.size > 1 for x in graph.constants) for graph in (region.source, region.lowered)
    )
    return theirs > ours


class _RegionWalk:
    def __init__(
        self,
        source: Flat,
        lowered: Flat,
        inputs: Held,
        weights: WeightTracer,
        linker: Linker,
        budgets: Budgets,
        foreign: bool,
    ) -> None:
        self.source, self.lowered, self.weights = source, lowered, weights
        self.linker, self.budgets, self.foreign = linker, budgets, foreign
        self.reference, self.prober = Reference(source.graph, inputs), Prober(source, inputs)

    def run(self, links: Links, reprieves: int) -> Findings:
        """Goes on after each fault, since every region takes its inputs from the source."""
        self.found, self.passed = Findings(links), set[Hashable]()
        places, start = list(self._places(links)), 0
        unconfirmed: set[Value] = set()  # wrong values, whose links may be wrong too
        while len(self.found.mismatches) < (MAX_FAULTS if reprieves else 1):
            before = dict(links)
            if not (suspect := self._first_fault(places, start, reprieves)):
                break
            start, region = suspect.place + 1, suspect.first.region
            links |= {x: before[x] for x, _, _ in places[suspect.place :] if x in before} | {
                region.value: region.link
            }
            later = {x for x, _, _ in places[start:]}
            self.found.losses = [loss for loss in self.found.losses if loss[0].value not in later]
            if not self.found.mismatches:
                self.found.residue = 4 * suspect.visible
            if not self.found.mismatches or self._stands_alone(suspect.first, unconfirmed):
                self.found.mismatches.append(self._with_need(suspect.first) if reprieves else suspect.first)
            unconfirmed.add(region.value)
        return self.found

    def _stands_alone(self, mismatch: Mismatch, unconfirmed: set[Value]) -> bool:
        """After a fault, values are linked by little more than their likeness. A region that is cut wrongly
        reads other values than its source, or follows one that has failed under a guessed link."""
        region, guessed = mismatch.region, self.linker.is_guess
        if any(set(region.source_ops) <= set(x.region.source_ops) for x in self.found.mismatches):
            return False
        if any(guessed(x) for x in unconfirmed.intersection(region.inputs)):
            return False
        if not any(map(guessed, (region.value, *(x for x in region.inputs if x.producer)))):
            return True
        return (
            not region.one_sided
            and bool(region.theirs.ops)
            and len(region.theirs.ops) <= len(region.ours.ops)
        )

    def _with_need(self, mismatch: Mismatch) -> Mismatch:
        """With the budget that would cover every probe, not just the first that fails."""
        judge = self._judge(mismatch.region)
        findings = [judge(cuts) for probe in (REAL, *PROBES) for _, cuts in self._again(judge, probe)]
        needed = max((x.needed or np.inf for x in findings if x.reason), default=np.inf)
        return replace(mismatch, finding=replace(mismatch.finding, needed=needed))

    def _judge(self, region: RegionPair) -> Judge:
        budget = self.budgets.of([*region.theirs.ops, *region.ours.ops])
        budget += Budget(absolute=sum(definition(op.kind).error for op in region.ours.ops))
        return Judge(region, self.weights, self.foreign, budget)

    def _first_fault(
        self, places: list[tuple[Value, Link, bool]], start: int, reprieves: int
    ) -> _Suspect | None:
        """A region that fails may only have been cut in the wrong place. So its link is dropped, and it is a
        fault unless the larger regions after it pass, with bounds that are sharp enough to have seen it."""
        links = self.found.links
        linked = Counter(link.source for link in links.values())
        suspects: dict[Op, _Suspect] = {}
        for place, (value, link, is_output) in enumerate(places[start:], start):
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
            suspect = min(earlier, key=lambda x: x.place, default=_Suspect(mismatch, place))
            suspect.trials += 1
            suspect.visible = min(suspect.visible, mismatch.finding.error / 4)
            hopeless = mismatch.finding.final or (earlier and mismatch.finding.resolution >= suspect.visible)
            if is_output or op is None or hopeless or suspect.trials > reprieves:
                return suspect
            suspects[op] = suspect
            linked -= Counter([links.pop(value).source])
        return None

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
        judge, found = self._judge(region), self.found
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
            if probe == REAL and finding.instability:
                found.unstable.append(Mismatch(region, probe, Finding(_UNSTABLE, finding.instability), cuts))
        if (judge.declares_loss or judge.budget != Budget()) and region.theirs.ops:
            *cuts, want = self.reference.read([*region.cuts, region.link.source])
            found.losses.append((region, judge.loss(cuts, want)))
        return None

    def _trials(self, judge: Judge) -> Iterator[_Trial]:
        """The inputs that no region of this structure has passed. A key is entered once all of its have."""
        region = judge.region
        if (key := (_derivations(judge), judge.budget)) not in self.passed:
            yield from self._real(judge)
            self.passed.add(key)
        prefix = self.prober.prefix(region.cuts, bool(region.one_sided))
        inputs = list(prefix.inputs.values())
        context = signature(prefix, lambda x: None if x.recipe else inputs.index(x))
        # Scales and zero points differ from layer to layer, and no probe depends on them.
        form = judge.signatures((lambda x: None) if has_codes(region.lowered) else outline, ideal=False)
        if (form, context, judge.budget) not in self.passed:
            self.found.distinct += 1
            yield from self.prober.inputs(prefix, PROBES)
            self.passed.add((form, context, judge.budget))

    def _real(self, judge: Judge) -> Iterator[_Trial]:
        cuts = self.reference.read(judge.region.cuts)
        yield REAL, cuts
        if witness := judge.witness(cuts):
            yield _WITNESS, witness

    def _again(self, judge: Judge, probe: str) -> Iterator[_Trial]:
        """The inputs of one name."""
        if probe not in PROBES:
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
