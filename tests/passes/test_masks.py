"""A mask hides its keys in the lowered graph as it does in the source."""

import numpy as np
import pytest

import npusim
from npusim.ir import F32
from npusim.verify import verify
from tests.passes.helpers import compiled, graph_of, labels, run, weights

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


HALF = {
    "no f32": {"target": "intel-npu3720"},
    "no f32 or attention": {"set": {"types.missing": ["f32"], "ops.composites": ["softmax"]}},
    "amp": {"amp": "fp16:O2"},
    "only bf16": {"set": {"types.missing": ["f32", "f16"], "types.default_float": "bf16"}},
    "amp in bf16": {"amp": "bf16:O2"},
}
MASKS = {
    "product": lambda b, keep, size: b.mul(b.sub(1, b.cast(keep, to="f32")), size),
    "choice": lambda b, keep, size: b.select(b.cast(keep, to="bool"), b.scalar(0, F32), size),
}


@pytest.mark.parametrize("options", HALF.values(), ids=HALF)
@pytest.mark.parametrize("spelling", MASKS)
@pytest.mark.parametrize(("size", "disable"), [(LOWEST, []), (LOWEST, ["attention"]), (-1e12, [])])
def test_a_row_that_is_all_masked_is_attended_evenly_in_a_half_type_too(options, spelling, size, disable):
    def build(b, q, k, v, keep):
        return attended(b, q, k, v, lambda scores: b.add(scores, MASKS[spelling](b, keep, size)))

    graph, inputs = graph_of(build, **SHAPES, keep=((1, 2, 1, 40), "i64")), drawn()
    inputs["q"] *= 8  # scores large enough to show beside 65504 even in f16
    keep = np.stack([np.zeros(40), np.arange(40) < 30]).reshape(1, 2, 1, 40)
    got = run(compiled(graph, **options, disable=disable), **inputs, keep=keep)
    expected = in_numpy(**inputs, masked=lambda scores: scores + np.float32((1 - keep) * size))
    np.testing.assert_allclose(expected[0, 0, 0], inputs["v"][0, 0].mean(0), atol=1e-6)
    np.testing.assert_allclose(got[0, 0], expected[0, 0], atol=0.01)
    np.testing.assert_allclose(got, expected, atol=0.3 if "bf16" in str(options) else 0.05)


@pytest.mark.parametrize("options", HALF.values(), ids=HALF)
def test_a_mask_that_is_an_input_keeps_its_strength_in_a_half_type(options):
    graph = graph_of(lambda b, q, k, v, m: attended(b, q, k, v, lambda x: b.add(x, m)), **SHAPES, m=(40,))
    inputs, mask = drawn(), np.array([-np.inf] * 10 + [LOWEST] * 30, np.float32)
    expected = in_numpy(**inputs, masked=lambda scores: scores + mask)
    np.testing.assert_allclose(run(compiled(graph, **options), **inputs, m=mask), expected, atol=0.01)


def test_a_large_bias_before_a_softmax_is_no_mask():
    graph = graph_of(lambda b, x: b.softmax(b.add(x, weights(b, 2000))), x=(2000,))
    assert "select" not in "".join(labels(compiled(graph, "intel-npu3720")))


def test_a_mild_mask_is_still_added():
    def build(b, q, k, v, keep):
        return attended(b, q, k, v, lambda scores: b.add(scores, MASKS["product"](b, keep, -1e4)))

    program, inputs = compiled(graph_of(build, **SHAPES, keep=((40,), "i64")), "intel-npu3720"), drawn()
    expected = in_numpy(**inputs, masked=lambda scores: scores)
    np.testing.assert_allclose(run(program, **inputs, keep=np.zeros(40)), expected, atol=0.02)


@pytest.mark.parametrize("size", [LOWEST, -1e9])
@pytest.mark.parametrize("disable", [[], ["attention"]])
def test_verify_accepts_a_narrowed_mask(size, disable):
    def build(b, q, k, v, keep):
        return attended(b, q, k, v, lambda scores: b.add(scores, MASKS["product"](b, keep, size)))

    graph = graph_of(build, **SHAPES, attention_mask=((40,), "i64"))
    assert verify(graph, target="intel-npu3720", disable=disable).ok
