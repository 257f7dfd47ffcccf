"""Judges whether a value of a quantised lowering stands for one of the source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npusim.ir import Array, Data, Graph, Op, Value
from npusim.ir.traits import is_product, primitives
from npusim.ops.bounds import real
from npusim.verify.findings import Finding, Mismatch
from npusim.verify.graphs import computing
from npusim.verify.integer.agreement import Agreement
from npusim.verify.integer.state import Suspect
from npusim.verify.integer.trial import Trial, keeps_codes
from npusim.verify.links import Link
from npusim.verify.measure import rms, scale_of, sketch
from npusim.verify.params import (
    QuantParams,
    is_code,
    operand_params,
)
from npusim.verify.probes import REAL
from npusim.verify.regions import RegionPair

_NEAR = 2.0**-5  # a float this near a value of the source is worth a closer look
_MAX_NOISE = 0.25  # the most of a result that roundings inside a region may excuse


@dataclass(frozen=True, eq=False)
class Match:
    """A value of the lowering beside one of the source."""

    trial: Trial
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
            op.sources == x.producer.sources for op in self.trial.sides.source.users.get(x, ())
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
        budget = trial.sides.budgets.of([*self.region.source_ops, *trial.ops])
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
            shaken = trial.sides.shadow.shaken(self.piece, trial.anchors, trial.stored, rng)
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

    def is_harmed_by(self, suspect: Suspect) -> bool:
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
        finished = not any(map(keeps_codes, self.trial.sides.lowered.users.get(self.trial.value, ())))
        in_doubt = self.trial.tensor.suspects or self.trial.has_untried
        return bool(decisive) and finished and not in_doubt and self.agreement.is_sparse

    @property
    def may_be_partial(self) -> bool:
        """A sum inside a region, which lacks only a small term, is within the region's noise of the whole."""
        trial = self.trial
        goes_on = [op.kind for op in trial.sides.lowered.users.get(trial.value, ())] == ["add"]
        is_inner = bool(trial.tensor.suspects) and not is_code(trial.value)
        return goes_on and is_inner and not self.agreement.holds

    @property
    def is_certain(self) -> bool:
        """For a wrong value: whether the ops after it can still be checked against this link."""
        stated = not (self.link.params and self.link.params.uncertainty)
        return stated and (self.agreement.is_sparse or (all(self.same_structure) and self.distance[0] < 16))

    def mismatch(self, regions: Mapping[Value, RegionPair]) -> Mismatch:
        trial, finding = self.trial, self.agreement.finding()
        culprit = next(iter(computing(trial.ops) or trial.ops[-1:]), None)
        if misread := self._misread():
            culprit, finding = misread[0], Finding(f"{misread[1]}, and so {finding.reason}", finding.error)
        elif unfinished := self._unfinished(regions):
            culprit = unfinished
        cuts = [trial.anchors[x].decoded for x in self.region.cuts]
        return Mismatch(self.region, REAL, finding, cuts, culprit)

    def _unfinished(self, regions: Mapping[Value, RegionPair]) -> Op | None:
        """The op of an earlier region that has left out the end of its node, such as a bias."""
        first = next(iter(computing(self.piece.ops)), None)
        for cut in self.trial.tensor.cuts:
            before, region = cut.link.source.producer, regions.get(cut.value)
            while region and not region.theirs.ops and len(region.inputs) == 1:
                region = regions.get(next(iter(region.inputs)))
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
