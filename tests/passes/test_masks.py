"""A mask hides its keys in the lowered graph as it does in the source."""

import numpy as np
import pytest

import npusim
from tests.passes.helpers import compiled, graph_of, run

SHAPES = dict.fromkeys("qkv", (1, 2, 40, 8))
LOWEST = float(np.finfo(np.float32).min)


def attended(b, q, k, v, masked):
    return b.matmul(b.softmax(masked(b.mul(b.matmul(q, k, transpose_b=True), 0.5))), v)


def in_numpy(q, k, v, masked):
    with np.errstate(all="ignore"):
        scores = masked(q @ k.mT * np.float32(0.5))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def drawn():
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("passes", [None, ["recognise", "decompose"]], ids=["native", "decomposed"])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("poison", [np.inf, np.nan, 1e37])
def test_a_filled_score_is_hidden_whatever_its_key_holds(poison, fill, passes):
    def build(b, q, k, v, keep, bias):
        return attended(b, q, k, v, lambda scores: b.add(b.select(keep, scores, fill), bias))

    inputs, keep, bias = drawn(), np.arange(40) % 5 != 3, np.linspace(0, 1, 40, dtype=np.float32)
    inputs["k"][:, :, ~keep] = poison
    program = compiled(graph_of(build, **SHAPES, keep=((40,), "bool"), bias=(40,)), passes=passes)
    assert ["attention"] in program.lowered.stats["recognise"].fired.values()
    expected = in_numpy(**inputs, masked=lambda scores: np.where(keep, scores, np.float32(fill)) + bias)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(run(program, **inputs, keep=keep, bias=bias), expected, atol=1e-5)


def test_an_added_mask_lets_nan_through_as_in_the_source():
    graph = graph_of(lambda b, q, k, v, m: attended(b, q, k, v, lambda x: b.add(x, m)), **SHAPES, m=(40,))
    inputs = drawn()
    inputs["k"][:, :, 0] = np.nan
    assert np.isnan(run(npusim.compile(graph), **inputs, m=[-np.inf] + [0] * 39)).all()
