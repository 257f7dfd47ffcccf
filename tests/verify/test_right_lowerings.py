"""Lowerings that are right, however little they look like their source."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.verify import LOWERINGS, false_alarms
from npusim.ir import F16, F32, I8, U8, Builder, Extent
from npusim.testing import assert_same_values, assert_verified
from npusim.testing.strategies import graphs
from npusim.verify import links, verify
from npusim.verify.measure import distances

RNG = np.random.default_rng(0)
W, V = RNG.standard_normal((2, 16, 16), np.float32) / 4
FILTERS = RNG.standard_normal((2, 4, 4, 1, 1), np.float32)


def built(body, shape=(8, 16)):
    b = Builder()
    return b.build({"y": body(b, b.input("x", shape))})


@given(graphs(), st.sampled_from(LOWERINGS))
def test_drawn_graphs_raise_no_alarm(graph, options):
    assert not any(false_alarms(graph, options).values())


def test_a_rewrite_may_rely_on_what_comes_before():
    source = built(lambda b, x: b.tanh(b.abs(b.relu(b.matmul(x, b.constant(W))))))
    assert_same_values(source, built(lambda b, x: b.tanh(b.relu(b.matmul(x, b.constant(W))))))
    with pytest.raises(AssertionError, match="from abs"):
        assert_same_values(built(lambda b, x: b.tanh(b.abs(x))), built(lambda b, x: b.tanh(x)))


def test_a_name_may_change_its_meaning():
    def scaled_late(b, x):
        return b.tanh(b.mul(b.matmul(b.relu(b.matmul(x, b.constant(W))), b.constant(V)), 0.3))

    def scaled_early(b, x):
        return b.tanh(b.matmul(b.relu(b.matmul(x, b.constant(W * 0.3))), b.constant(V)))

    assert_same_values(built(scaled_late), built(scaled_early))
    assert_verified(built(scaled_late), built(scaled_early))


def test_a_difference_may_cancel_later():
    source = built(lambda b, x: b.softmax(b.add(b.matmul(x, b.constant(W)), 0.001)))
    assert_verified(source, built(lambda b, x: b.softmax(b.add(b.matmul(x, b.constant(W)), 0.002))))


@pytest.mark.parametrize("spoilt", [False, True])
def test_another_layout_is_followed(spoilt):
    def channels_first(b, x):
        for w in FILTERS:
            x = b.gelu(b.conv(x, b.constant(w), strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1)))
        return x

    def channels_last(b, x):
        x = b.transpose(x, perm=(0, 2, 3, 1))
        for index, w in enumerate(FILTERS):
            x = b.matmul(x, b.constant(w[:, :, 0, 0]), transpose_b=True)
            x = b.gelu(x, approximate=spoilt and index == 0)
        return b.transpose(x, perm=(0, 3, 1, 2))

    fault = verify(
        built(channels_first, (1, 4, 4, 4)), built(channels_last, (1, 4, 4, 4)), with_cycles=False
    ).fault
    assert (fault and fault.sources) == (["gelu"] if spoilt else None)


@pytest.mark.parametrize(("error", "ok"), [(1, True), (1.01, False)])
def test_a_static_quantiser_with_a_folded_relu_is_a_loss(error, ok):
    def quantised(b, x):
        def through(x, scale, zero):
            scale, zero = b.scalar(scale, F32), b.scalar(zero, U8)
            return b.dequantize_linear(b.quantize_linear(x, scale, zero), scale, zero)

        step = np.abs(W).max() / 127
        w = b.dequantize_linear(b.constant(np.rint(W / step).astype(I8.numpy)), b.scalar(step * error, F32))
        return through(b.matmul(through(x, 0.03, 128), w), 0.02, 0)

    verdict = verify(
        built(lambda b, x: b.relu(b.matmul(x, b.constant(W)))), built(quantised), with_cycles=False
    )
    assert verdict.ok == ok
    assert not ok or 1e-3 < verdict.outputs["y"] < 0.05


def test_a_cache_is_checked_at_extents_below_its_capacity():
    b, tokens, context = Builder(), Extent(64, "tokens"), Extent(64, "context")
    q, cache = b.input("q", (1, 2, tokens, 8)), b.input("cache", (1, 2, context, 8))
    keys = b.update(cache, q, axis=2)
    outputs = {"y": b.attention(q, keys, keys, scale=0.3, causal=True), "next": keys}
    verdict = assert_verified(b.build(outputs, {"cache": "next"}), passes=["decompose"])
    assert 1 < verdict.extents["tokens"] < verdict.extents["context"] < 64


def test_repeated_layers_are_probed_once():
    def stack(b, x):
        for _ in range(6):
            x = b.layer_norm(b.matmul(x, b.constant(RNG.standard_normal((16, 16), np.float32))))
        return x

    stages = {stage.name: stage for stage in assert_verified(built(stack), passes=["decompose"]).stages}
    assert (stages["decompose"].changed, stages["decompose"].distinct) == (6, 1)


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("spread", [1, 0.01, 0], ids=["trained", "near 1", "untrained"])
def test_batch_norm_may_be_folded_and_then_narrowed(dtype, spread):
    gamma, variance = 1 + spread * RNG.uniform(-0.5, 0.5, (2, 16)).astype(np.float32)
    mean, beta = W[:2]

    def source(b, x):
        centred = b.sub(b.matmul(x, b.constant(W)), b.constant(mean))
        scale = b.div(b.constant(gamma), b.sqrt(b.add(b.constant(variance), 1e-5)))
        return b.relu(b.add(b.mul(centred, scale), b.constant(beta)))

    def folded(sign):
        scale = gamma / np.sqrt(variance + 1e-5)
        w, bias = (x.astype(dtype.numpy) for x in (W * scale, beta + sign * mean * scale))
        return built(
            lambda b, x: b.convert(
                b.relu(b.add(b.matmul(b.convert(x, dtype), b.constant(w)), b.constant(bias))), F32
            )
        )

    assert_verified(built(source), folded(-1))
    assert not verify(built(source), folded(1), with_cycles=False).ok


def test_the_work_of_linking_a_long_sum_grows_linearly(monkeypatch):
    def comparisons(terms):
        b, rows = Builder(), []
        graph = b.build({"y": reduce(b.add, [b.input(f"x{index}", (4,)) for index in range(terms)])})
        monkeypatch.setattr(
            links, "distances", lambda one, table: rows.append(len(table)) or distances(one, table)
        )
        assert verify(graph, graph, with_cycles=False).ok
        return sum(rows)

    assert comparisons(400) < 5 * comparisons(100)
