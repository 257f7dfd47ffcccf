import numpy as np
import pytest
from hypothesis import find, given

from npusim.ir import F16, F32, Builder, definitions, verify_graph
from npusim.ops.reference import evaluate
from npusim.testing import assert_agrees, assert_same_values, assert_verified, assert_within_bound
from npusim.testing.strategies import KINDS, graphs


def built(body):
    b = Builder()
    return b.build({"y": body(b, b.input("x", (3, 5)))})


@given(graphs())
def test_drawn_graphs_are_valid_and_run_within_their_bounds(graph):
    verify_graph(graph)
    assert_agrees(graph)


def test_every_op_can_be_drawn():
    assert definitions().keys() - set(KINDS) == {"extent"}


def test_rank_zero_is_drawn():
    assert find(graphs(["softmax"]), lambda graph: not graph.ops[0].result.rank).ops[0].result.shape == ()


def test_outputs_are_held_to_the_bound():
    graph, x = built(lambda b, x: b.exp(x)), np.ones((3, 5), np.float32)
    assert_within_bound(graph, {"x": x}, {"y": x * np.float32(np.e)})
    with pytest.raises(AssertionError, match="15 of 15 values lie outside"):
        assert_within_bound(graph, {"x": x}, {"y": x * np.float32(2.71828)})


def test_a_cast_must_be_declared():
    source, narrow = (
        built(lambda b, x: b.tanh(x)),
        built(lambda b, x: b.cast(b.tanh(b.cast(x, to=F16)), to=F32)),
    )
    assert_same_values(source, narrow, lossy=True)
    with pytest.raises(AssertionError, match="declares no loss"):
        assert_same_values(source, narrow)


def test_a_fault_names_its_op():
    with pytest.raises(AssertionError, match=r"breaks erf 'erf' \(from tanh\)"):
        assert_verified(built(lambda b, x: b.tanh(x)), built(lambda b, x: b.erf(x)))


@pytest.mark.parametrize("layers", [4, 12])
def test_a_deep_graph_still_has_a_sharp_bound(layers):
    rng, b = np.random.default_rng(0), Builder()
    y, x = b.input("x", (8, 64)), rng.standard_normal((8, 64), np.float32)
    right = x
    for w in rng.standard_normal((layers, 64, 64), np.float32):
        y, right = b.layer_norm(b.matmul(y, b.constant(w)), epsilon=1e-5), right @ w
        right = (right - right.mean(1, keepdims=True)) / np.sqrt(
            right.var(1, keepdims=True) + np.float32(1e-5)
        )
    graph = b.build({"y": y})
    assert_within_bound(graph, {"x": x}, {"y": right})
    for wrong in (right * 0, -right, right * np.float32(1.001)):
        with pytest.raises(AssertionError, match="outside their"):
            assert_within_bound(graph, {"x": x}, {"y": wrong})


@pytest.mark.parametrize("lost", [np.inf, np.nan])
def test_only_a_half_sum_that_can_overflow_excuses_what_is_not_finite(lost):
    """The first row adds up to 0, but passes 65504 on the way. After the layers, no derived bound is finite."""
    rng, b = np.random.default_rng(0), Builder()
    x = np.float32([[4e4, 4e4, -4e4, -4e4], [1, 2, 3, 4]])
    y = b.matmul(b.input("x", x.shape), b.constant(np.ones((4, 16), np.float32)), acc=F16)
    for w in rng.standard_normal((6, 16, 16), np.float32):
        y = b.layer_norm(b.matmul(y, b.constant(w)), epsilon=1e-5)
    graph = b.build({"y": y})
    got = evaluate(graph, {"x": x})["y"].astype(np.float32)
    got[0] = lost
    assert_within_bound(graph, {"x": x}, {"y": got})
    got[1, 3] = lost
    with pytest.raises(AssertionError, match=r"1 of 32 values lie outside their sampled bound: \[1, 3\]"):
        assert_within_bound(graph, {"x": x}, {"y": got})


def test_a_bound_that_cannot_fail_says_so():
    def chaotic(b, x):
        for _ in range(12):
            x = b.sin(b.mul(x, 30.1))
        return x

    graph, x = built(chaotic), np.linspace(1, 2, 15, dtype=np.float32).reshape(3, 5)
    with pytest.raises(AssertionError, match="no bound could fail"):
        assert_within_bound(graph, {"x": x}, {"y": x * 0})
