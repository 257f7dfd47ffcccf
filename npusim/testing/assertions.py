"""Assertions that need no tolerance, since they derive their own."""

from collections.abc import Mapping

import numpy as np

from npusim.ir import Data, Graph, bind_extents, resolve_extents
from npusim.ops import evaluate
from npusim.ops.bounds import ALGEBRA, Bound, enclose, real
from npusim.ops.samples import sample_inputs

Tensors = Mapping[str, Data]
Extents = Mapping[str, int] | None


def _valid(data, shape):
    return data[tuple(map(slice, shape))] if shape else data


def _check(name, bound, got):
    if (wrong := bound.misses(got)).any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"output '{name}': {wrong.sum()} of {wrong.size} elements are out of bounds; "
            f"{list(at)} is {got.low[at]}, outside [{bound.low[at]}, {bound.high[at]}]"
        )


def assert_within_bound(graph: Graph, inputs: Tensors, outputs: Tensors, extents: Extents = None) -> None:
    """Outputs that anything computed for a short graph lie within the bound derived for it."""
    fixed = bind_extents(graph, resolve_extents(graph, extents))
    bounds = enclose(fixed, [_valid(inputs[name], value.shape) for name, value in fixed.inputs.items()])
    for (name, value), bound in zip(fixed.outputs.items(), bounds):
        got = real(_valid(outputs[name], value.shape))
        assert got.shape == value.shape, f"output '{name}' has the shape {got.shape}, not {value.shape}"
        _check(name, bound, Bound.exactly(got))


def assert_agrees(graph: Graph, inputs: Tensors | None = None, extents: Extents = None) -> None:
    """The kernels run a short graph, as written, within its bound. Inputs default to seeded ones."""
    from npusim.runtime import Executable

    inputs = {**sample_inputs(graph, extents=extents), **(inputs or {})}
    fresh = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    assert_within_bound(graph, inputs, Executable(graph).run(fresh, None, extents), extents)


def assert_same_values(
    source: Graph, lowered: Graph, inputs: Tensors | None = None, extents: Extents = None
) -> None:
    """Two short graphs compute the same in real arithmetic."""
    inputs = {**sample_inputs(source, extents=extents), **(inputs or {})}
    got = evaluate(lowered, inputs, extents)
    fixed = bind_extents(source, resolve_extents(source, extents))
    valid = [_valid(inputs[name], value.shape) for name, value in fixed.inputs.items()]
    for name, bound in zip(fixed.outputs, enclose(fixed, valid, ALGEBRA)):
        _check(name, bound, Bound.around(real(got[name]), 2**-22 * np.nan_to_num(np.abs(real(got[name])))))
