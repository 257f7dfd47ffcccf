"""Assertions that take no tolerance, since they derive their own."""

from collections.abc import Mapping
from typing import Any

from npusim.ir import Data, Extents, Graph, bind_extents, resolve_extents
from npusim.ops.bounds import enclose
from npusim.ops.reference import widen
from npusim.ops.samples import sample_inputs
from npusim.runtime import Executable
from npusim.verify import Verdict, verify
from npusim.verify.blame import blame
from npusim.verify.graphs import Flat
from npusim.verify.inputs import chosen_extents, model_inputs, renamed, valid
from npusim.verify.kernels import narrowed, outside
from npusim.verify.rewrites import compare
from npusim.verify.trace import bound_to

NamedData = Mapping[str, Data]


def assert_verified(graph: Graph, lowered: Graph | None = None, **arguments: Any) -> Verdict:
    """`verify` finds no fault in any pass or kernel, or in `lowered`. It takes the arguments of `verify`."""
    __tracebackhide__ = True
    verdict = verify(graph, lowered, **{"with_cycles": False} | arguments)
    if verdict.fault:
        raise AssertionError(str(verdict.fault))
    return verdict


def assert_same_values(
    source: Graph,
    lowered: Graph,
    inputs: NamedData | None = None,
    extents: Extents = None,
    lossy: bool = False,
) -> None:
    """A rewritten graph computes what its source does. It may only add casts and quantisers if `lossy`."""
    __tracebackhide__ = True
    sizes = chosen_extents(source, extents)
    given = model_inputs(source, inputs or {}, sizes, seed=0)
    before, after = Flat.of(source, sizes), Flat.of(renamed(lowered, source), sizes)
    if mismatch := compare(before, after, bound_to(before.graph.inputs, given), lossy).mismatch:
        raise AssertionError(str(blame("rewrite", mismatch, before, after, given)))


def assert_within_bound(graph: Graph, inputs: NamedData, outputs: NamedData, extents: Extents = None) -> None:
    """Outputs that anything computed for a short graph lie within the bound derived for it."""
    __tracebackhide__ = True
    fixed = bind_extents(graph, resolve_extents(graph, extents))
    bounds = enclose(fixed, [valid(inputs[name], x) for name, x in fixed.inputs.items()])
    for (name, x), bound in zip(fixed.outputs.items(), bounds):
        got = valid(outputs[name], x)
        if got.shape != x.shape:
            raise AssertionError(f"the output '{name}' has the shape {got.shape}, not {x.shape}")
        if reason := outside(bound, got):
            raise AssertionError(f"the output '{name}': {reason}")


def assert_agrees(graph: Graph, inputs: NamedData | None = None, extents: Extents = None) -> None:
    """The kernels run a short graph, as written, within its bound. Inputs default to seeded ones."""
    __tracebackhide__ = True
    inputs = {**sample_inputs(graph, extents=extents), **(inputs or {})}
    copies = {name: narrowed(widen(inputs[name]), x) for name, x in graph.inputs.items()}  # states change
    assert_within_bound(graph, inputs, Executable(graph).run(copies, None, extents), extents)
