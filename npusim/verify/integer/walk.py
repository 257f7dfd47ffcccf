"""Runs a quantised lowering, and checks each of its tensors against the source on the lowering's own inputs.

Nothing is assumed of how a region computes, so multipliers, shifts and tables need no rules of their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Data, Graph, Op, Value
from npusim.ir.traits import is_product, only_moves, primitives
from npusim.ir.walk import cone
from npusim.ops.bounds import real
from npusim.ops.reference import evaluate_op
from npusim.verify.budgets import Budgets
from npusim.verify.findings import MAX_FAULTS, Finding, Mismatch
from npusim.verify.graphs import Evaluator, Held, computing, run, varying
from npusim.verify.integer.agreement import Agreement
from npusim.verify.integer.constants import Stored
from npusim.verify.integer.shadow import Anchor, Anchors, Shadow, jittered
from npusim.verify.links import Link, compatible, layouts
from npusim.verify.measure import relative_error, rms, scale_of, sketch
from npusim.verify.params import (
    QuantParams,
    fitted_params,
    is_code,
    is_read_two_ways,
    operand_params,
    stated_params,
)
from npusim.verify.probes import REAL
from npusim.verify.regions import RegionPair

_NEAR = 2.0**-5  # a float this near a value of the source is worth a closer look
_MAX_NOISE = 0.25  # the most of a result that roundings inside a region may excuse
_MAX_CODES, _MAX_PRODUCTS = 24, 2  # that a region may take in after a suspect, before it counts as a fault


@dataclass(frozen=True, eq=False)
class _Suspect:
    """Codes that match nothing in the source. They are wrong, or lie inside a region that is right as a whole."""

    value: Value
    place: int
    state: "_State"
    repaired: Array
    """The codes of the source's value that it is most like."""


@dataclass(frozen=True, eq=False)
class _Tensor:
    """A value of the lowering, with what lies between it and the anchors before it."""

    data: Data
    cuts: tuple[Anchor, ...]
    products: frozenset[Op] = frozenset()
    suspects: tuple[_Suspect, ...] = ()


@dataclass
class _State:
    live: dict[Value, _Tensor]
    regions: dict[Value, RegionPair] = field(default_factory=dict)
    losses: dict[Value, float] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)

    def copy(self) -> "_State":
        return _State(dict(self.live), dict(self.regions), dict(self.losses), list(self.mismatches))


class IntegerWalk:
    def __init__(self, source: Graph, lowered: Graph, inputs: Held, budgets: Budgets) -> None:
        self.source, self.lowered, self.budgets = source, lowered, budgets
        self.shadow, self.varying = Shadow(source), varying(lowered)
        self.inputs = {
            source.inputs[name]: Anchor(x, Link(source.inputs[name]), inputs[source.inputs[name]])
            for name, x in lowered.inputs.items()
        } | {
            x: Anchor(x, Link(x), inputs[x])
            for name, x in source.inputs.items()
            if name not in lowered.inputs
        }
        self.state = _State({cut.value: _Tensor(cut.data, (cut,)) for cut in self.inputs.values()})
        self._outputs = [(x, source.outputs[name]) for name, x in lowered.outputs.items()]
        self._condemned: set[Value] = set()

    def run(self, quantisers: int | None = None) -> None:
        """Checks every op, or stops once so many tensors of codes are linked."""
        ops, place = [op for op in self.lowered.ops if op.results[0] in self.varying], 0
        while place < len(ops) and len(self.state.mismatches) < MAX_FAULTS:
            if quantisers and sum(bool(x.link.params) for x in self.state.regions.values()) >= quantisers:
                return
            if suspect := self._step(ops[place], place):
                # Going back lets the ops after the fault be checked on their own.
                self._condemned.add(suspect.value)
                self.state, place = suspect.state, suspect.place
            else:
                place += 1
        for x, wanted in self._outputs:
            if x.producer is None or x not in self.varying:
                tensor = self.state.live.get(x) or _Tensor(run(cone([x]), {})[0], ())
                self._anchored(_Trial(self, x, tensor).match(wanted))

    def _step(self, op: Op, place: int) -> _Suspect | None:
        """Runs one op. Gives the earlier suspect that turns out to be at fault, if one does."""
        before, live = self.state.copy() if any(map(is_code, op.results)) else self.state, self.state.live
        read = [live[x] for x in op.operands if x in live]
        results = evaluate_op(op, [live[x].data if x in live else run(cone([x]), {})[0] for x in op.operands])
        cuts = tuple(dict.fromkeys(cut for x in read for cut in x.cuts))
        products = frozenset([op] if is_product(op) else ()).union(*(x.products for x in read))
        suspects = tuple(sorted({each for x in read for each in x.suspects}, key=lambda each: each.place))
        for x, data in zip(op.results, results):
            tensor = _Tensor(data, cuts, products, suspects)
            trial, wanted = _Trial(self, x, tensor), [theirs for ours, theirs in self._outputs if ours is x]
            matches = list(map(trial.match, wanted)) or list(filter(None, [trial.best()]))
            best, agrees = next(iter(matches), None), all(each.agrees for each in matches)
            if best and not wanted and best.may_be_partial:
                live[x] = tensor
            elif best and (agrees or wanted or x in self._condemned or best.is_surely_wrong):
                if guilty := next((each for each in suspects if not agrees or best.is_harmed_by(each)), None):
                    return guilty
                for each in matches:
                    live[x] = self._anchored(each)
            elif best and is_code(x) and not only_moves(op):
                since = len(products) - len(_products_at(suspects[0])) if suspects else 0
                if len(suspects) >= _MAX_CODES or since > _MAX_PRODUCTS:
                    return suspects[0]
                suspect = _Suspect(
                    x, place, before, np.rint(np.nan_to_num(best.agreement.want)).astype(np.int64)
                )
                live[x] = replace(tensor, suspects=(*suspects, suspect))
            else:
                live[x] = tensor
        for x in (*op.operands, *op.results):
            if x.producer and (self.lowered.users.get(x) or [op])[-1] is op:
                live.pop(x, None)
        return None

    def _anchored(self, match: "_Match") -> _Tensor:
        trial, state = match.trial, self.state
        state.regions[trial.value], trusted = match.region, all(cut.trusted for cut in trial.tensor.cuts)
        blamed = {op for each in state.mismatches for op in each.region.theirs.ops}
        if match.agrees:
            rounded = [self.shadow.rounded.get(x) for op in match.piece.ops for x in op.operands]
            own = relative_error(match.link.as_source(trial.data), match.want) if match.link.params else 0.0
            state.losses[trial.value] = max([own, *(x.error for x in rounded if x)])
        elif trusted and blamed.isdisjoint(match.piece.ops):
            state.mismatches.append(match.mismatch())
        # Codes that are only dequantised are as doubtful as they were.
        trusted = (trusted or bool(match.piece.ops)) if match.agrees else match.is_certain
        anchor = Anchor(trial.value, match.onward_link, trial.tensor.data, trusted)
        return _Tensor(anchor.data, (anchor,))

    def anchors(self, cuts: Sequence[Anchor]) -> Anchors:
        """All that the source may read. Where two stand for one value, a region's own goes first."""
        others = (cut for tensor in self.state.live.values() for cut in tensor.cuts)
        return self.inputs | {cut.link.source: cut for cut in (*others, *cuts)}


def _keeps_codes(op: Op) -> bool:
    """Whether an op only moves or clips codes, and so rounds nothing."""
    return only_moves(op) or op.kind in ("max", "min", "clip")


def _products_at(suspect: _Suspect) -> frozenset[Op]:
    op, live = suspect.value.producer, suspect.state.live
    assert op is not None
    return frozenset([op]).union(*(live[x].products for x in op.operands if x in live)) - {op}


class _Trial:
    """One value of the lowering, and the search for what it stands for."""

    def __init__(self, walk: IntegerWalk, value: Value, tensor: _Tensor) -> None:
        self.walk, self.value, self.tensor = walk, value, tensor
        self.anchors, self.data = walk.anchors(tensor.cuts), real(tensor.data)
        self.has_untried = False
        """Whether a value of the source could not be compared, since too few codes tell no scale for it."""

    @cached_property
    def piece(self) -> Graph:
        """The lowered ops back to the anchors."""
        return cone([self.value], {cut.value for cut in self.tensor.cuts})

    @cached_property
    def ops(self) -> list[Op]:
        return [op for op in self.piece.ops if op.results[0] in self.walk.varying]

    @cached_property
    def stored(self) -> list[Stored]:
        return [each for op in self.ops for each in Stored.among(op, self.walk.varying)]

    def match(self, theirs: Value) -> "_Match":
        """With a given value of the source, as an output is."""
        piece = cone([theirs], self.anchors)
        return _Match(self, Link(theirs), piece, self.walk.shadow.value(piece, self.anchors, self.stored))

    def best(self) -> "_Match | None":
        """The nearest value of the source that follows from the same anchors."""
        ours, shadow, found = self.value, self.walk.shadow, list[_Match]()
        if is_read_two_ways(ours, self.walk.lowered):
            return None
        candidates = [
            (x, piece)
            for x, piece in shadow.candidates(self.tensor.cuts, self.anchors, len(self.tensor.products))
            if x.type.size == ours.type.size and not (x.type.quantised or ours.type.quantised)
            if compatible(ours, x) or (is_code(ours) and x.type.is_float)
        ]
        # Where the source has codes too, their scales hold, and no other may be fitted.
        fits = not any(is_code(x) and piece.ops for x, piece in candidates)
        for x, piece in sorted(candidates, key=lambda each: not is_code(each[0])) if ours.type.size else ():
            try:
                want = shadow.value(piece, self.anchors, self.stored)
            except NpusimError:  # an index is out of range
                continue
            options = [_Match(self, link, piece, want) for link in self._links(x, real(want), fits)]
            found += options
            if match := next((each for each in options if each.is_exact and each.is_aligned), None):
                return match
        match = next((each for each in found if each.is_exact), None)
        # Codes match a value before a ReLU too, since they saturate. The one after it is nearer.
        found.sort(key=lambda each: (round(each.distance[0]), round(each.distance[1], 1)))
        near = [each for each in found[:3] if is_code(ours) or each.distance[0] < 1]
        match = match or next((x for x in near if x.agreement.holds), None)
        if match := match or next((x for x in near[:2] if x.agrees), None):
            # An erased tensor matches many values, and a product or a sum of it equals one of its operands.
            aligned = (x for x in found if x.distance[0] < 1 and x.is_aligned and x.agreement.holds)
            return match if match.is_aligned else next(aligned, match)
        return max(found, key=lambda each: each.same_structure, default=None) if is_code(ours) else None

    def _links(self, theirs: Value, want: Array, fits: bool) -> Iterator[Link]:
        ours = self.value
        for perm in layouts(ours.shape, {theirs.shape}):
            link = Link(theirs, perm)
            if not (is_code(ours) and theirs.type.is_float):
                yield link
            elif stated := stated_params(ours, self.walk.lowered):
                yield replace(link, params=stated)
            else:
                kept = [cut.link.params for cut in self.tensor.cuts if not self.tensor.products]
                yield from (
                    replace(link, params=x) for x in kept if x and x.dtype is ours.dtype and not x.scale.ndim
                )
                samples = (sketch(x, 1 << 14) for x in (self.data, link.as_lowered(want, ours.shape)))
                if fits and (fitted := fitted_params(ours, *samples)):
                    inherited = [x.uncertainty for cut in self.tensor.cuts if (x := cut.link.params)]
                    uncertainty = float(np.hypot(fitted.uncertainty, max(inherited, default=0)))
                    yield replace(link, params=replace(fitted, uncertainty=uncertainty))
                elif fits:
                    self.has_untried = True

    def jittered(self, rng: np.random.Generator | None) -> Array:
        """The value with each tensor of codes inside its region moved by one."""

        def step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
            results = evaluate_op(op, operands)
            return jittered(op, results, rng) if op in self.ops and self._is_inner(op) else results

        return self._again(step)

    def repaired(self, suspect: _Suspect) -> Array:
        """The value as it would be if a suspect had the source's codes."""
        return self._again(
            lambda op, x: [suspect.repaired] if op.results == (suspect.value,) else evaluate_op(op, x)
        )

    def _again(self, step: Evaluator) -> Array:
        return real(run(self.piece, {cut.value: cut.data for cut in self.tensor.cuts}, step)[0])

    def _is_inner(self, op: Op) -> bool:
        return not all(map(_keeps_codes, self.ops[self.ops.index(op) + 1 :]))

    @cached_property
    def has_inner_codes(self) -> bool:
        return any(is_code(op.results[0]) and self._is_inner(op) for op in self.ops)


@dataclass(frozen=True, eq=False)
class _Match:
    """A value of the lowering beside one of the source."""

    trial: _Trial
    link: Link
    piece: Graph
    want: Data

    @cached_property
    def region(self) -> RegionPair:
        cuts = {cut.value: cut.link for cut in self.trial.tensor.cuts}
        inputs = {x: cuts[x] for x in self.trial.piece.inputs.values()}
        return RegionPair(self.trial.value, self.link, self.piece, self.trial.piece, inputs)

    @property
    def same_structure(self) -> tuple[bool, bool, bool]:
        """Whether both sides have as many products, whether they read the same values, and whether a node ends."""
        x, products = self.link.source, sum(map(is_product, self.piece.ops))
        inside = x.producer and any(
            op.sources == x.producer.sources for op in self.trial.walk.source.users.get(x, ())
        )
        return products == len(self.trial.tensor.products), not self.region.one_sided, not inside

    @property
    def is_aligned(self) -> bool:
        """Whether both sides have as many products and as many inputs."""
        read = {link.source for link in self.region.inputs.values()}
        return self.same_structure[0] and len(self.piece.inputs) == len(read)

    @cached_property
    def _samples(self) -> tuple[Array, Array, Array]:
        """A few elements of both, and of the source's without saturation. They count in codes if there are any."""
        data, params = self.trial.data, self.link.params
        want = self.link.as_lowered(real(self.want), data.shape)
        if params is None:
            return sketch(data), sketch(want), sketch(want)
        scale, zero = (sketch(np.broadcast_to(x, data.shape)) for x in (params.scale, params.zero))
        with np.errstate(all="ignore"):
            steps = sketch(want) / scale + zero
        return sketch(data), np.clip(steps, *params.dtype.range), steps

    @cached_property
    def distance(self) -> tuple[float, float]:
        """The mean error of a sample, with and without saturation. Up to about 1, the two are alike."""
        got, *wanted = self._samples
        unit = max(1.0, np.ptp(got) / 256) if is_code(self.trial.value) else _NEAR * scale_of(wanted[0])
        with np.errstate(all="ignore"):
            gaps = [
                np.where(got == want, 0, np.nan_to_num(np.abs(got - want), nan=np.inf)) for want in wanted
            ]
            saturated, plain = (min(float(gap.mean() / unit), 1e9) for gap in gaps)
        return saturated, plain

    def _agreement(self, want: Data) -> Agreement:
        trial = self.trial
        budget = trial.walk.budgets.of([*self.region.source_ops, *trial.ops])
        return Agreement.of(trial.data, real(want), self.link, budget, is_code(trial.value))

    @cached_property
    def agreement(self) -> Agreement:
        return self._agreement(self.want)

    @property
    def is_exact(self) -> bool:
        """Whether no later value of the source could be nearer."""
        got, _, want = self._samples
        near = np.allclose(got, want, rtol=2.0**-18, atol=0.51 * bool(self.link.params), equal_nan=True)
        return near and bool(np.ptp(got) or got.size < 8) and not self.agreement.worst

    @cached_property
    def agrees(self) -> bool:
        if self.agreement.holds:
            return True
        agreement = self.agreement
        if self.trial.has_inner_codes and rms(agreement.excess) > _MAX_NOISE * self._size:
            return False
        return agreement.holds_within([move + self._own_error for move in self._moves])

    @cached_property
    def _moves(self) -> list[Array]:
        """Samples of what the roundings inside the region, and all that was fitted before it, do to the result."""
        trial, agreement, moves = self.trial, self.agreement, []
        for seed in range(2 if trial.data.size > 256 else 8):
            rng = np.random.default_rng(seed)
            shaken = trial.walk.shadow.shaken(self.piece, trial.anchors, trial.stored, rng)
            with np.errstate(invalid="ignore"):
                move = np.abs(np.subtract(self._agreement(shaken).want, agreement.want, dtype=float))
                if trial.has_inner_codes:
                    move = move + np.abs(
                        np.subtract(trial.jittered(rng if seed else None), trial.data, dtype=float)
                    )
            moves.append(move)
        return moves

    @property
    def onward_link(self) -> Link:
        """The link for the ops that follow. A scale was fitted as if each code had one rounding of its own.
        Larger errors e move many codes together, and so move a fit to the values v by up to |e| / |v|."""
        params = self.link.params
        if not (params and params.uncertainty and self.agrees and self._size) or self.agreement.holds:
            return self.link
        noise = rms(np.nan_to_num(np.stack(self._moves), posinf=0))
        return replace(self.link, params=replace(params, uncertainty=params.uncertainty + noise / self._size))

    def is_harmed_by(self, suspect: _Suspect) -> bool:
        """A region is right as a whole only if it needs a suspect's codes to differ from the source's."""
        if self.agreement.holds:
            return False
        return rms(self.trial.repaired(suspect) - self.agreement.want) < 0.7 * rms(
            self.trial.data - self.agreement.want
        )

    @property
    def _zero(self) -> Array | float:
        return self.link.params.zero if self.link.params else 0.0

    @cached_property
    def _size(self) -> float:
        return rms(self.agreement.want - self._zero)

    @cached_property
    def _own_error(self) -> Array | float:
        """What a fitted scale, and a table that interpolates 512 pieces, may add."""
        params, want = self.link.params, self.agreement.want
        error = np.abs(want - self._zero) * params.uncertainty if params else 0.0
        tables = (op for op in primitives(self.trial.ops) if op.kind == "table")
        return error + (np.ptp(want) / 1024 if any(op.operands[0].dtype.bits > 8 for op in tables) else 0)

    @property
    def is_surely_wrong(self) -> bool:
        """Codes that mostly agree after a product or a table are no step on the way to something else."""
        decisive = self.trial.tensor.products or any(op.kind == "table" for op in self.trial.ops)
        finished = not any(map(_keeps_codes, self.trial.walk.lowered.users.get(self.trial.value, ())))
        in_doubt = self.trial.tensor.suspects or self.trial.has_untried
        return bool(decisive) and finished and not in_doubt and self.agreement.is_sparse

    @property
    def may_be_partial(self) -> bool:
        """A sum inside a region, which lacks only a small term, is within the region's noise of the whole."""
        trial = self.trial
        goes_on = [op.kind for op in trial.walk.lowered.users.get(trial.value, ())] == ["add"]
        is_inner = bool(trial.tensor.suspects) and not is_code(trial.value)
        return goes_on and is_inner and not self.agreement.holds

    @property
    def is_certain(self) -> bool:
        """For a wrong value: whether the ops after it can still be checked against this link."""
        stated = not (self.link.params and self.link.params.uncertainty)
        return stated and (self.agreement.is_sparse or (all(self.same_structure) and self.distance[0] < 16))

    def mismatch(self) -> Mismatch:
        trial, finding = self.trial, self.agreement.finding()
        culprit = next(iter(computing(trial.ops) or trial.ops[-1:]), None)
        if misread := self._misread():
            culprit, finding = misread[0], Finding(f"{misread[1]}, and so {finding.reason}", finding.error)
        elif unfinished := self._unfinished():
            culprit = unfinished
        cuts = [trial.anchors[x].decoded for x in self.region.cuts]
        return Mismatch(self.region, REAL, finding, cuts, culprit)

    def _unfinished(self) -> Op | None:
        """The op of an earlier region that has left out the end of its node, such as a bias."""
        first = next(iter(computing(self.piece.ops)), None)
        for cut in self.trial.tensor.cuts:
            before, region = cut.link.source.producer, self.trial.walk.state.regions.get(cut.value)
            while region and not region.theirs.ops and len(region.inputs) == 1:
                region = self.trial.walk.state.regions.get(next(iter(region.inputs)))
            if first and before and region and first.sources == before.sources and is_product(before):
                return next(iter(computing(region.ours.ops)), None)
        return None

    def _misread(self) -> tuple[Op, str] | None:
        """A dequantiser whose scale or zero point is not that of its codes."""
        written: dict[Value, QuantParams | None] = {
            cut.value: cut.link.params for cut in self.trial.tensor.cuts
        }
        for op in self.trial.ops:
            params = written.get(op.operands[0]) if op.kind == "dequantize_linear" else None
            if (
                params
                and not params.uncertainty
                and (read := operand_params(*op.operands))
                and not read.equals(params)
            ):
                return op, f"its codes were made with {params}, but it reads them with {read}"
        return None
