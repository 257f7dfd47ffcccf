"""Assertions that take no tolerance, since they derive their own."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from npusim.ir import Data, Extents, Graph, bind_extents, interpret, resolve_extents
from npusim.ops.bounds import enclose, real, roundoff
from npusim.ops.reference import widen
from npusim.ops.samples import sample_inputs
from npusim.runtime import Executable
from npusim.verify import Verdict, verify
from npusim.verify.blame import blame
from npusim.verify.budgets import Budgets
from npusim.verify.graphs import Flat
from npusim.verify.inputs import chosen_extents, model_inputs, valid
from npusim.verify.integer import compare_integer, requantises
from npusim.verify.interfaces import adapted
from npusim.verify.kernels import narrowed, outside
from npusim.verify.measure import scale_of, worst_place
from npusim.verify.rewrites import compare
from npusim.verify.sampled import Overflows, Sampler, Spread
from npusim.verify.trace import bound_to

NamedData = Mapping[str, Data]

_WIDE = 2.0**-8  # a derived bound of this part of the largest value could hide a fault


def assert_verified(graph: Graph, lowered: Graph | None = None, **arguments: Any) -> Verdict:
    """`verify` finds no fault in any pass or kernel, or in `lowered`. It takes the arguments of `verify`."""
    __tracebackhide__ = True
    verdict = verify(graph, lowered, **{"with_cycles": False} | arguments)
    if verdict.faults:
        raise AssertionError("\n".join(map(str, verdict.faults)))
    return verdict


def assert_same_values(
    source: Graph,
    lowered: Graph,
    inputs: NamedData | None = None,
    extents: Extents = None,
    lossy: bool = False,
    allow: Mapping[str, str | float] | None = None,
) -> None:
    """A rewritten graph computes what its source does. It may only add casts and quantisers if `lossy`."""
    __tracebackhide__ = True
    sizes = chosen_extents(source, extents)
    given = model_inputs(source, inputs or {}, sizes, seed=0)
    before, after = Flat.of(source, sizes), Flat.of(adapted(lowered, source)[0], sizes)
    held = bound_to(before.graph.inputs, given)
    if lossy and requantises(before.graph, after.graph):
        found = compare_integer(before, after, held, Budgets(allow), bool(inputs))
    else:
        found = compare(before, after, held, lossy, Budgets(allow))
    if faults := blame("rewrite", found.mismatches, before, after, given):
        raise AssertionError("\n".join(map(str, faults)))


def assert_within_bound(graph: Graph, inputs: NamedData, outputs: NamedData, extents: Extents = None) -> None:
    """Outputs that anything computed lie within the bound derived for them. Where a deep graph makes that wide,
    they also lie within a sampled one. It fails if even that would accept zeros."""
    __tracebackhide__ = True
    for name in _check_bounds(graph, inputs, outputs, extents):
        raise AssertionError(
            f"rounding alone can ruin the output '{name}', so no bound could fail; check a shorter graph, or "
            "give more of its tensors to verify(graph, dump=...)"
        )


def _check_bounds(graph: Graph, inputs: NamedData, outputs: NamedData, extents: Extents) -> list[str]:
    """Gives the outputs for which the check says nothing."""
    __tracebackhide__ = True
    fixed, blunt = bind_extents(graph, resolve_extents(graph, extents)), []
    given = [widen(valid(inputs[name], x)) for name, x in fixed.inputs.items()]
    sampler, overflows = Sampler(), Overflows()
    spreads = cache(lambda step: interpret(fixed, map(Spread.exactly, given), step, Spread.of_constant))
    for index, ((name, x), bound) in enumerate(zip(fixed.outputs.items(), enclose(fixed, given))):
        got = valid(outputs[name], x)
        if got.shape != x.shape:
            raise AssertionError(f"the output '{name}' has the shape {got.shape}, not {x.shape}")
        if reason := outside(bound, got):
            raise AssertionError(f"the output '{name}': {reason}")
        wide = bound.radius > _WIDE * scale_of(real(got))
        if (lost := wide & ~np.isfinite(real(got))).any():
            wide = wide & ~(lost & np.isinf(spreads(overflows)[index].deviation()))
        if not wide.any():
            continue
        spread, unit = spreads(sampler)[index], roundoff(sampler.held_in(x))[0]
        want = real(spread.centre)
        if (excess := np.where(wide, spread.excess(real(got), unit), 0)).any():
            at = worst_place(excess)
            raise AssertionError(
                f"the output '{name}': {np.count_nonzero(excess):,} of {excess.size:,} values lie outside their "
                f"sampled bound: {list(at)} is {real(got)[at]:.9g} and should be {want[at]:.9g}"
            )
        if (
            wide.mean() > 0.5
            and np.nan_to_num(want).any()
            and not spread.excess(np.zeros_like(want), unit).any()
        ):
            blunt.append(name)
    return blunt


def assert_agrees(graph: Graph, inputs: NamedData | None = None, extents: Extents = None) -> None:
    """The kernels run a short graph, as written, within its bound. Inputs default to seeded ones."""
    __tracebackhide__ = True
    inputs = {**sample_inputs(graph, extents=extents), **(inputs or {})}
    copies = {name: narrowed(widen(inputs[name]), x) for name, x in graph.inputs.items()}  # states change
    _check_bounds(graph, inputs, Executable(graph).run(copies, None, extents), extents)
