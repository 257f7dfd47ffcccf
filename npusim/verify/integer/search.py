"""Finds the value of the source that a value of a quantised lowering stands for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Value
from npusim.ir.walk import cone
from npusim.ops.bounds import real
from npusim.verify.integer.match import Match
from npusim.verify.integer.trial import Trial
from npusim.verify.links import Link, compatible, layouts
from npusim.verify.measure import sketch
from npusim.verify.params import (
    fitted_params,
    is_code,
    is_read_two_ways,
    stated_params,
)


def match_with(trial: Trial, theirs: Value) -> Match:
    """With a given value of the source, as an output is."""
    piece = cone([theirs], trial.anchors)
    return Match(trial, Link(theirs), piece, trial.sides.shadow.value(piece, trial.anchors, trial.stored))


def best_match(trial: Trial) -> Match | None:
    """The nearest value of the source that follows from the same anchors."""
    ours, shadow, found = trial.value, trial.sides.shadow, list[Match]()
    if is_read_two_ways(ours, trial.sides.lowered):
        return None
    candidates = [
        (x, piece)
        for x, piece in shadow.candidates(trial.tensor.cuts, trial.anchors, len(trial.tensor.products))
        if x.type.size == ours.type.size and not (x.type.quantised or ours.type.quantised)
        if compatible(ours, x) or (is_code(ours) and x.type.is_float)
    ]
    # Where the source has codes too, their scales hold, and no other may be fitted.
    fits = not any(is_code(x) and piece.ops for x, piece in candidates)
    for x, piece in sorted(candidates, key=lambda each: not is_code(each[0])) if ours.type.size else ():
        try:
            want = shadow.value(piece, trial.anchors, trial.stored)
        except NpusimError:  # an index is out of range
            continue
        options = [Match(trial, link, piece, want) for link in _links(trial, x, real(want), fits)]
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


def _links(trial: Trial, theirs: Value, want: Array, fits: bool) -> Iterator[Link]:
    ours = trial.value
    for perm in layouts(ours.shape, {theirs.shape}):
        link = Link(theirs, perm)
        if not (is_code(ours) and theirs.type.is_float):
            yield link
        elif stated := stated_params(ours, trial.sides.lowered):
            yield replace(link, params=stated)
        else:
            kept = [cut.link.params for cut in trial.tensor.cuts if not trial.tensor.products]
            yield from (
                replace(link, params=x) for x in kept if x and x.dtype is ours.dtype and not x.scale.ndim
            )
            samples = (sketch(x, 1 << 14) for x in (trial.data, link.as_lowered(want, ours.shape)))
            if fits and (fitted := fitted_params(ours, *samples)):
                inherited = [x.uncertainty for cut in trial.tensor.cuts if (x := cut.link.params)]
                uncertainty = float(np.hypot(fitted.uncertainty, max(inherited, default=0)))
                yield replace(link, params=replace(fitted, uncertainty=uncertainty))
            elif fits:
                trial.has_untried = True
