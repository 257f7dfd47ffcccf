import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim.ir import Builder, Extent
from npusim.ops.matmul import activation_format
from npusim.quant import INT4, Format
from npusim.runtime import Executable
from npusim.testing import assert_agrees
from tests.matrix.cases import assert_same_bits, draw, one_op, reference, run, seeds

CACHES = [
    "f32",
    "f16",
    "bf16",
    activation_format(None),
    activation_format(32),
    activation_format(6),
    Format(INT4),
]
options = st.fixed_dictionaries(
    {
        "scale": st.just(0.2),
        "causal": st.booleans(),
        "window": st.sampled_from([0, 0, 1, 20]),
        "softcap": st.sampled_from([0.0, 0.0, 2.0]),
        "key_block": st.sampled_from([0, 7, 64]),
        "mask_floor": st.sampled_from([None, -0.5]),
    }
)
heads = st.sampled_from([(1, 1), (2, 2), (6, 2), (9, 1)])
sizes = st.sampled_from([(1, 1), (32, 32), (64, 64), (20, 70)])


def operands(rng, heads, tokens, keys, sizes, cache):
    q = draw(rng, (2, heads[0], tokens, sizes[0]))
    return q, *(draw(rng, (2, heads[1], keys, size), cache) for size in sizes)


@settings(max_examples=80)
@given(
    seeds,
    heads,
    st.integers(1, 70),
    st.integers(1, 150),
    sizes,
    st.sampled_from(CACHES),
    options,
    st.integers(-3, 3),
    st.integers(0, 3),
)
def test_agrees_with_the_reference(rng, heads, tokens, keys, sizes, cache, attrs, shift, masking):
    given = operands(rng, heads, tokens, keys, sizes, cache)
    if masking:
        mask = draw(rng, [(keys,), (2, 1, tokens, keys), (heads[0], tokens, 1)][masking - 1])
        given += (np.where(mask < -1, np.float32(-np.inf), mask),)
    got, expected = (evaluate("attention", *given, shift=shift, **attrs) for evaluate in (run, reference))
    np.testing.assert_allclose(got, expected, atol=2e-5)


@given(seeds, heads, sizes, st.sampled_from(CACHES), options, st.integers(0, 89))
def test_a_decoded_token_has_its_bits_from_the_prompt(rng, heads, sizes, cache, attrs, token):
    q, k, v = operands(rng, heads, 90, 90, sizes, cache)
    attrs, one, seen = attrs | {"causal": True}, np.s_[:, :, token : token + 1], np.s_[:, :, : token + 1]
    alone = run("attention", q[one], k[seen], v[seen], threads=1, **attrs)
    assert_same_bits(alone, run("attention", q, k, v, **attrs)[one])


@given(seeds, heads, sizes, options, st.sampled_from(["f32", "f16"]))
def test_a_cut_between_key_blocks_changes_no_bit(rng, heads, sizes, attrs, acc):
    (q, k, v), attrs = operands(rng, heads, 50, 70, sizes, "f32"), attrs | {"key_block": 24, "acc": acc}
    start = run("attention", q, k[:, :, :48], v[:, :, :48], raw=True, shift=22, **attrs)
    resumed = run("attention", q, k[:, :, 48:], v[:, :, 48:], start, resume=True, **attrs)
    assert_same_bits(resumed, run("attention", q, k, v, **attrs))


@pytest.mark.parametrize(
    ("keys", "mask", "expected"),
    [
        ([0, 0, 0], [0, 0, 0], 3),
        ([-6e4] * 3, [0, 0, 0], 3),
        ([1, 2, 3], [-np.inf] * 3, 0),
        ([0, np.nan, 0], [0] * 3, np.nan),
    ],
    ids=["sees the whole cache", "very low scores", "fully masked", "nan"],
)
def test_one_query_on_paper(keys, mask, expected):
    q, k, v = (np.array(x, np.float32).reshape(1, 1, -1, 1) for x in ([1], keys, [1, 2, 6]))
    got = run("attention", q, k, v, np.array(mask, np.float32), scale=1.0, causal=True, key_block=2)
    np.testing.assert_array_equal(got.item(), expected)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (1, 37), (5, 20)])
def test_entries_past_an_extent_are_never_read(tokens, keys):
    q, k, v = operands(np.random.default_rng(0), (4, 2), 8, 64, (32, 32), "f32")
    q[:, :, tokens:], k[:, :, keys:], v[:, :, keys:] = [np.nan] * 3
    b, cache = Builder(), (2, 2, Extent(64, "keys"), 32)
    values = b.input("q", (2, 4, Extent(8, "tokens"), 32)), b.input("k", cache), b.input("v", cache)
    graph = b.build({"y": b.attention(*values, scale=0.2, causal=True)})
    got = Executable(graph).run({"q": q, "k": k, "v": v}, 2, {"tokens": tokens, "keys": keys})["y"]
    expected = reference(
        "attention", q[:, :, :tokens], k[:, :, :keys], v[:, :, :keys], scale=0.2, causal=True
    )
    np.testing.assert_allclose(got[:, :, :tokens], expected, atol=2e-5)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("window", [0, 3, 70])
def test_an_infinite_value_reaches_only_the_tokens_that_see_it(threads, window):
    rng, attrs = np.random.default_rng(0), {"scale": 0.25, "causal": True, "window": window}
    q, k, v = (draw(rng, (1, 1, 250, 16)) for _ in range(3))
    expected = run("attention", q, k, v, threads=threads, **attrs)
    v[0, 0, 100, 5] = expected[0, 0, 100 : 100 + (window or 250), 5] = np.inf
    assert_same_bits(run("attention", q, k, v, threads=threads, **attrs), expected)


@pytest.mark.parametrize(("accumulator", "expected"), [("f32", 1 + 2**-11), ("f16", 1)])
def test_values_are_summed_in_the_accumulator_of_the_target(accumulator, expected):
    """In f16, 2048 + 1 is 2048."""
    q, k, v = (np.array(x, np.float32).reshape(1, 1, -1, 1) for x in ([0], [0, 0], [2048, 1]))
    graph, inputs = one_op("attention", (q, k, v), scale=1.0)
    program = npusim.compile(graph, set={"types.accumulator": accumulator})
    assert [op.kind for op in program.graph.ops] == ["attention"]
    assert program.run(inputs).outputs["y"].item() == 1024 * expected
    assert any("sums floats in f16" in change for change in program.estimate().changes) == (expected == 1)


def test_scores_and_weights_are_summed_in_the_accumulator():
    q, k = np.ones((1, 1, 1, 2), np.float32), np.array([[[[2048, 1], [2048, 0]]]], np.float32)
    v = np.array([1, 0], np.float32).reshape(1, 1, 2, 1)
    assert run("attention", q, k, v, scale=1.0, acc="f16").item() == 0.5
    # Weights of 1 and 2**-12 add up to 1.
    k = np.array([[[[0, 0], [-12 * np.log(2), 0]]]], np.float32)
    assert run("attention", q, k, v, scale=1.0, acc="f16").item() == 1


@settings(max_examples=25)
@given(seeds, heads, sizes, options, st.sampled_from([1, 3000]), st.booleans())
def test_half_sums_stay_within_their_bound(rng, heads, sizes, attrs, size, resume):
    q, k, v = operands(rng, heads, 9, 150, sizes, "f32")
    attrs, v = attrs | {"acc": "f16"}, np.abs(v) * size
    start = [run("attention", q, k, v / size, raw=True, **attrs)] * resume
    assert_agrees(*one_op("attention", (q, k, v, *start), resume=resume, **attrs))
