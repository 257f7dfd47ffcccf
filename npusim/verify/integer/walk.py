"""Runs a quantised lowering, and checks each of its tensors against the source on the lowering's own inputs.

Nothing is assumed of how a region computes, so multipliers, shifts and tables need no rules of their own.
"""

from dataclasses import replace

import numpy as np

from npusim.ir import Graph, Op, Value
from npusim.ir.traits import is_product, only_moves
from npusim.ir.walk import cone
from npusim.ops.reference import evaluate_op
from npusim.verify.budgets import Budgets
from npusim.verify.findings import MAX_FAULTS
from npusim.verify.graphs import Held, run, varying
from npusim.verify.integer.match import Match
from npusim.verify.integer.search import best_match, match_with
from npusim.verify.integer.shadow import Anchor, Shadow
from npusim.verify.integer.state import Sides, State, Suspect, Tensor
from npusim.verify.integer.trial import Trial
from npusim.verify.links import Link
from npusim.verify.measure import relative_error
from npusim.verify.params import (
    is_code,
)

_MAX_CODES, _MAX_PRODUCTS = 24, 2  # that a region may take in after a suspect, before it counts as a fault


class IntegerWalk:
    def __init__(self, source: Graph, lowered: Graph, inputs: Held, budgets: Budgets) -> None:
        self.sides = Sides(source, lowered, budgets, Shadow(source), varying(lowered))
        self.inputs = {
            source.inputs[name]: Anchor(x, Link(source.inputs[name]), inputs[source.inputs[name]])
            for name, x in lowered.inputs.items()
        } | {
            x: Anchor(x, Link(x), inputs[x])
            for name, x in source.inputs.items()
            if name not in lowered.inputs
        }
        self.state = State({cut.value: Tensor(cut.data, (cut,)) for cut in self.inputs.values()})
        self._outputs = [(x, source.outputs[name]) for name, x in lowered.outputs.items()]
        self._condemned: set[Value] = set()

    def run(self, quantisers: int | None = None) -> None:
        """Checks every op, or stops once so many tensors of codes are linked."""
        ops, place = [op for op in self.sides.lowered.ops if op.results[0] in self.sides.varying], 0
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
            if x.producer is None or x not in self.sides.varying:
                tensor = self.state.live.get(x) or Tensor(run(cone([x]), {})[0], ())
                self._anchored(match_with(self._trial(x, tensor), wanted))

    def _step(self, op: Op, place: int) -> Suspect | None:
        """Runs one op. Gives the earlier suspect that turns out to be at fault, if one does."""
        before, live = self.state.copy() if any(map(is_code, op.results)) else self.state, self.state.live
        read = [live[x] for x in op.operands if x in live]
        results = evaluate_op(op, [live[x].data if x in live else run(cone([x]), {})[0] for x in op.operands])
        cuts = tuple(dict.fromkeys(cut for x in read for cut in x.cuts))
        products = frozenset([op] if is_product(op) else ()).union(*(x.products for x in read))
        suspects = tuple(sorted({each for x in read for each in x.suspects}, key=lambda each: each.place))
        for x, data in zip(op.results, results):
            tensor = Tensor(data, cuts, products, suspects)
            trial, wanted = self._trial(x, tensor), [theirs for ours, theirs in self._outputs if ours is x]
            matches = [match_with(trial, theirs) for theirs in wanted] or list(
                filter(None, [best_match(trial)])
            )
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
                suspect = Suspect(
                    x, place, before, np.rint(np.nan_to_num(best.agreement.want)).astype(np.int64)
                )
                live[x] = replace(tensor, suspects=(*suspects, suspect))
            else:
                live[x] = tensor
        for x in (*op.operands, *op.results):
            if x.producer and (self.sides.lowered.users.get(x) or [op])[-1] is op:
                live.pop(x, None)
        return None

    def _anchored(self, match: Match) -> Tensor:
        trial, state = match.trial, self.state
        state.regions[trial.value], trusted = match.region, all(cut.trusted for cut in trial.tensor.cuts)
        blamed = {op for each in state.mismatches for op in each.region.theirs.ops}
        if match.agrees:
            rounded = [self.sides.shadow.rounded.get(x) for op in match.piece.ops for x in op.operands]
            own = relative_error(match.link.as_source(trial.data), match.want) if match.link.params else 0.0
            state.losses[trial.value] = max([own, *(x.error for x in rounded if x)])
        elif trusted and blamed.isdisjoint(match.piece.ops):
            state.mismatches.append(match.mismatch(state.regions))
        # Codes that are only dequantised are as doubtful as they were.
        trusted = (trusted or bool(match.piece.ops)) if match.agrees else match.is_certain
        anchor = Anchor(trial.value, match.onward_link, trial.tensor.data, trusted)
        return Tensor(anchor.data, (anchor,))

    def _trial(self, value: Value, tensor: Tensor) -> Trial:
        """The source may read any live anchor. Where two stand for one value, the region's own goes first."""
        others = (cut for live in self.state.live.values() for cut in live.cuts)
        anchors = self.inputs | {cut.link.source: cut for cut in (*others, *tensor.cuts)}
        return Trial(self.sides, anchors, value, tensor)


def _products_at(suspect: Suspect) -> frozenset[Op]:
    op, live = suspect.value.producer, suspect.state.live
    assert op is not None
    return frozenset([op]).union(*(live[x].products for x in op.operands if x in live)) - {op}
