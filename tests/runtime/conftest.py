"""Draws inputs, and compares a graph's run with the NumPy reference."""

import numpy as np
import pytest

from npusim.ir import BOOL
from npusim.ops import evaluate
from npusim.runtime import Executable


def _draw(rng, shape, dtype):
    if dtype.is_float:
        values = rng.standard_normal(shape) * 2
    elif dtype is BOOL:
        values = rng.integers(0, 2, shape)
    else:
        low, high = dtype.range
        extreme = rng.random(shape) < 0.2
        values = np.where(
            extreme, rng.integers(low, high, shape, endpoint=True), rng.integers(max(low, -7), 8, shape)
        )
    return np.asarray(values).astype(dtype.numpy)


def _agrees(graph, inputs=None, extents=None, tolerance=0.0):
    """Floats are compared within `tolerance` of the largest, and everything else exactly."""
    rng = np.random.default_rng(0)
    inputs = {name: _draw(rng, x.type.capacity, x.dtype) for name, x in graph.inputs.items()} | (inputs or {})
    expected = evaluate(graph, inputs, extents, rounded=True)
    executable = Executable(graph)
    outputs, shared = (executable.run(inputs, threads, extents) for threads in (1, 2))
    assert list(outputs) == list(graph.outputs)
    for name, value in graph.outputs.items():
        actual, wanted = outputs[name], expected[name]
        assert (actual.dtype, actual.shape) == (value.dtype.numpy, wanted.shape)
        assert actual.tobytes() == shared[name].tobytes()
        if value.type.is_float:
            margin = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual.astype(np.float64), wanted, rtol=0, atol=margin)
        else:
            np.testing.assert_array_equal(actual.astype(np.int64), wanted)
    return outputs


@pytest.fixture(scope="session")
def draw():
    return _draw


@pytest.fixture(scope="session")
def agrees():
    return _agrees
