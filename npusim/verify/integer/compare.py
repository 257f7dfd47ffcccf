"""When a lowering counts as quantised, the inputs that suit it, and its comparison with the source."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Graph, Op, Shape, Value
from npusim.ir.traits import is_elementwise, is_view, primitives
from npusim.ops.bounds import real
from npusim.verify.budgets import Budgets
from npusim.verify.findings import MAX_FAULTS, Findings
from npusim.verify.graphs import Flat, Held, varying
from npusim.verify.integer.ranges import Ranges, uses
from npusim.verify.integer.walk import IntegerWalk
from npusim.verify.links import Link
from npusim.verify.params import is_code, stated_params
from npusim.verify.regions import RegionPair

_FIRST = 12  # quantisers that have a say in which inputs suit a model
_AMPLITUDES = (1, 1 / 2, 1 / 4, 1 / 8)


def requantises(source: Graph, lowered: Graph) -> bool:
    """Whether a lowering has static quantisers or fixed-point arithmetic that its source lacks."""
    return bool(_roundings(lowered) - _roundings(source))


def _roundings(graph: Graph) -> Counter[str]:
    varies, counts = varying(graph), Counter[str]()
    for op in (op for op in graph.ops if op.results[0] in varies):
        counts["quantisers"] += _is_static_quantiser(op, varies)
        counts["fixed point"] += any(each.kind in ("apply_scale", "table") for each in primitives([op]))
    return counts


def _is_static_quantiser(op: Op, varies: set[Value]) -> bool:
    """Whether an op makes codes of floats with a constant scale, also if that is spelled out."""
    if op.kind == "quantize_linear":
        return varies.isdisjoint(op.operands[1:])
    step: Op | None = op if op.kind == "cast" and is_code(op.result) else None
    rounds = False
    while step and is_elementwise(step) and len(data := [x for x in step.operands if x in varies]) == 1:
        if rounds and step.kind != "cast":
            return True
        rounds, step = rounds or step.kind in ("round", "floor"), data[0].producer
    return False


def compare_integer(source: Flat, lowered: Flat, inputs: Held, budgets: Budgets, given: bool) -> Findings:
    """`given` says that the inputs are real ones, on which every range should do."""
    walk = IntegerWalk(source.graph, lowered.graph, inputs, budgets)
    walk.run()
    state = walk.state
    regions = list(state.regions.values())
    found = Findings({x: region.link for x, region in state.regions.items()}, state.mismatches)
    found.links |= {x: Link(source.graph.inputs[name]) for name, x in lowered.graph.inputs.items()}
    found.changed = sum(bool(region.theirs.ops or region.link.params) for region in regions)
    found.losses = [(state.regions[x], error) for x, error in state.losses.items()]
    # A wrong value tells nothing of its scale, and the scales fitted after it carry its error on.
    sound = [x for x in regions if x.value in state.losses and not (state.mismatches and _is_fitted(x))]
    places = {x: index for index, x in enumerate(state.regions)}
    found.mismatches += Ranges(source.graph, inputs, sound, walk.sides.shadow.rounded).mismatches(given)
    found.mismatches = sorted(found.mismatches, key=lambda x: places[x.region.value])[:MAX_FAULTS]
    return found


def _is_fitted(region: RegionPair) -> bool:
    return bool(region.link.params and region.link.params.uncertainty)


def suited_inputs(source: Graph, lowered: Graph, inputs: Held, free: Collection[str], seed: int) -> Held:
    """The inputs, with those that are `free` drawn so that the first quantisers' ranges are well used.

    All of those have a say, so a wrong scale on the input itself is outvoted.
    """
    spans = {source.inputs[name]: span for name in free if (span := _input_span(lowered, name))}
    if not spans:
        return inputs

    def drawn(amplitude: float, smooth: bool) -> Held:
        rng, made = np.random.default_rng(seed), dict(inputs)
        for x, (low, high) in spans.items():
            noise = _picture(rng, x.shape) if smooth else rng.standard_normal(x.shape)
            values = np.clip((low + high) / 2 + amplitude * (high - low) / 5 * noise, low, high)
            made[x] = real(values.astype(x.dtype.numpy))
        return made

    walk = IntegerWalk(source, lowered, drawn(1 / 2, smooth=True), Budgets())
    with suppress(NpusimError):
        walk.run(_FIRST)
    regions = [walk.state.regions[x] for x in walk.state.losses]

    def misfit(trial: Held) -> float:
        fills = [use.fill for use in uses(source, trial, regions) if not use.is_natural]
        return sum(min(abs(np.log2(fill or 1e-9) + 0.3) * (1 + (fill > 1)), 3) for fill in fills)

    others = (drawn(amplitude, smooth) for amplitude in _AMPLITUDES for smooth in (True, False))
    least, best = min(((misfit(trial), trial) for trial in others), key=lambda each: each[0])
    return best if least < misfit(inputs) - 1 else inputs


def _input_span(lowered: Graph, name: str) -> tuple[float, float] | None:
    """The range of the quantiser that reads an input."""
    pending = [lowered.inputs[name]] if name in lowered.inputs and lowered.inputs[name].type.is_float else []
    while pending:
        for op in lowered.users.get(pending.pop(), ()):
            if is_code(op.results[0]) and (params := stated_params(op.results[0], lowered)):
                return params.span
            pending += op.results if is_view(op) else ()
    return None


def _picture(rng: np.random.Generator, shape: Shape) -> Array:
    """Noise with as much in each octave, as pictures and spectrograms have. White noise overdrives edge filters."""
    total = np.zeros(shape)
    for block in (1 << octave for octave in range(max(shape, default=1).bit_length())):
        places = [np.arange(size) // (block if size > 4 else 1) for size in shape]
        total += rng.standard_normal([x[-1] + 1 if x.size else 0 for x in places])[np.ix_(*places)]
    return np.asarray((total - total.mean()) / (total.std() or 1))
