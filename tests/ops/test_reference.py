"""The reference and the decompositions, against formulas written out here and sums done on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from npusim import NpusimError
from npusim.ir import F16, I4, I8, I32, I64, U8, Builder, DType, Extent
from npusim.ops import evaluate
from npusim.ops.matmul import activation_format
from npusim.quant import parse_scheme, quantise

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 4), np.float32)
WIDE = X.astype(np.float64)


def apply(kind, *arrays, rounded=False, **attrs):
    b = Builder()
    op = b.emit(kind, [b.constant(array) for array in arrays], attrs)
    results = list(evaluate(b.build({v.name: v for v in op.results}), {}, rounded=rounded).values())
    return results[0] if len(results) == 1 else results


def ints(values, dtype=I32):
    return np.array(values, dtype.numpy)


def floats(values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("kind", "attrs", "expected"),
    [
        ("softmax", {"axis": -2}, special.softmax(WIDE, 1)),
        ("log_softmax", {"axis": 0}, special.log_softmax(WIDE, 0)),
        ("mean", {"axes": (0, 2)}, WIDE.mean((0, 2), keepdims=True)),
        ("sigmoid", {}, special.expit(WIDE)),
        ("silu", {}, WIDE * special.expit(WIDE)),
        ("gelu", {}, WIDE * special.ndtr(WIDE)),
        ("leaky_relu", {"slope": 3}, np.where(WIDE < 0, 3 * WIDE, WIDE)),
        ("rms_norm", {"epsilon": 0.5}, WIDE / np.sqrt((WIDE**2).mean(-1, keepdims=True) + 0.5)),
        (
            "layer_norm",
            {"axes": (1, 2), "epsilon": 0},
            (WIDE - WIDE.mean((1, 2), keepdims=True)) / WIDE.std((1, 2), keepdims=True),
        ),
    ],
)
def test_composites_equal_their_formulas(kind, attrs, expected):
    np.testing.assert_allclose(apply(kind, X, **attrs), expected, rtol=1e-6)


def test_rank_zero():
    assert apply("softmax", floats(3)) == 1
    assert apply("mean", floats(3), axes=()) == 3


def test_half_types_widen_unless_the_accumulator_is_half():
    x = np.full(4, 1000, np.float16)
    assert apply("rms_norm", x, rounded=True).tolist() == [1] * 4
    assert apply("rms_norm", x, rounded=True, acc=F16).tolist() == [0] * 4


def test_integers_wrap_truncate_and_survive_zero():
    assert apply("add", ints([127], I8), ints([1], I8)) == -128
    assert apply("div", ints([-7, 7, 1]), ints([2, -2, 0])).tolist() == [-3, -3, 0]
    assert apply("rem", ints([-7, 7, 1]), ints([2, -2, 0])).tolist() == [-1, 1, 0]
    assert apply("pow", ints([2, 2, -1]), ints([5, -1, -3])).tolist() == [32, 0, -1]


@pytest.mark.parametrize("to", [I4, U8, I32, I64])
def test_floats_saturate_into_integers(to):
    low, high = to.range
    assert apply("cast", floats([2.9, np.nan, 1e30, -np.inf]), to=to).tolist() == [2, 0, high, low]


def test_sort_is_stable_both_ways():
    assert apply("sort", ints([1, 3, 1, 3]))[1].tolist() == [0, 2, 1, 3]
    assert apply("sort", ints([1, 3, 1, 3]), descending=True)[1].tolist() == [1, 3, 0, 2]


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(NpusimError, match="index 2 is outside"):
        apply("gather", X, ints([-2, 2]))


def test_rope_is_a_complex_rotation():
    angles = RANDOM.standard_normal((3, 2), np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    halves = (WIDE[..., :2] + 1j * WIDE[..., 2:]) * (cos + 1j * sin)
    np.testing.assert_allclose(apply("rope", X, cos, sin), np.concatenate([halves.real, halves.imag], -1))
    neighbours = WIDE.view(complex) * (cos + 1j * sin)
    np.testing.assert_allclose(apply("rope", X, cos, sin, interleaved=True), neighbours.view(float))


def attend(keys, values, mask=None, queries=1, **attrs):
    k, v = (floats(x).reshape(1, 1, -1, 1) for x in (keys, values))
    operands = [np.ones((1, 1, queries, 1), np.float32), k, v, *([] if mask is None else [floats(mask)])]
    return apply("attention", *operands, scale=1, **attrs).ravel().tolist()


def test_attention_on_paper():
    assert attend([0, 0, 0], [1, 2, 6], causal=True) == [3]
    assert attend([0, 0, 0], [1, 2, 6], causal=True, queries=3, window=2) == [1, 1.5, 4]
    assert attend([0, 0, 0], [1, 2, 6], causal=True, shift=-2) == [1]
    assert attend([-6e4, -6e4], [1, 3]) == [2]
    assert attend([0, 0], [1, 3], mask=[-np.inf, -np.inf]) == [0]


def test_attention_in_pieces_equals_the_whole():
    q, k, v = (RANDOM.standard_normal((1, heads, 6, 4), np.float32) for heads in (4, 2, 2))
    first = apply("attention", q, k[:, :, :4], v[:, :, :4], scale=0.5, causal=True, shift=2, raw=True)
    pieces = apply(
        "attention", q, k[:, :, 4:], v[:, :, 4:], floats(first), scale=0.5, causal=True, resume=True
    )
    scores = np.where(np.tri(6, dtype=bool), q @ k.repeat(2, 1).swapaxes(2, 3) * 0.5, -np.inf)
    np.testing.assert_allclose(pieces, special.softmax(scores, -1) @ v.repeat(2, 1), atol=1e-6)


@pytest.mark.parametrize("scheme", ["int4", "int8:asym", "int4:asym:ipex", "int4:g4:asym"])
def test_quantised_products_equal_those_of_their_values(scheme):
    scheme = parse_scheme(scheme)
    w = quantise(RANDOM.standard_normal((5, 10)), scheme.format, scheme.quantiser)
    x = quantise(RANDOM.standard_normal((3, 10)), activation_format(scheme.format.group))
    np.testing.assert_allclose(apply("matmul", x, w, transpose_b=True), x.dequantise() @ w.dequantise().T)


def codes(random, dtype, shape):
    return random.integers(*dtype.range, shape, dtype.numpy, endpoint=True)


EIGHT_BITS = st.sampled_from([I8, U8])


@given(EIGHT_BITS, EIGHT_BITS, st.sampled_from([(), (3, 1)]), st.sampled_from([(), (5,)]), st.integers(0, 99))
def test_integer_matmul_is_exact(left: DType, right: DType, rows, columns, seed):
    random = np.random.default_rng(seed)
    x, x_zero = codes(random, left, (2, 3, 7)), codes(random, left, rows)
    w, w_zero = codes(random, right, (7, 5)), codes(random, right, columns)
    expected = (x.astype(int) - x_zero) @ (w.astype(int) - w_zero)
    np.testing.assert_array_equal(apply("matmul_integer", x, w, x_zero, w_zero), expected)


@given(EIGHT_BITS, EIGHT_BITS, st.sampled_from([(), (4,)]), st.integers(0, 99))
def test_integer_convolution_is_exact(left, right, filters, seed):
    random = np.random.default_rng(seed)
    x, x_zero = codes(random, left, (1, 2, 9)), codes(random, left, ())
    w, w_zero = codes(random, right, (4, 1, 3)), codes(random, right, filters)
    rows = np.pad(x[0].astype(int) - x_zero, [(0, 0), (2, 1)])
    taps = w[:, 0].astype(int) - w_zero.reshape(-1, 1)
    expected = [np.correlate(rows[n // 2], taps[n])[::2] for n in range(4)]
    place = {"strides": (2,), "pads": (2, 1), "dilations": (1,), "groups": 2}
    np.testing.assert_array_equal(apply("conv_integer", x, w, x_zero, w_zero, **place)[0], expected)


def test_static_and_dynamic_quantisers():
    x = np.array([0.050018310546875, -0.050018310546875], np.float16)
    assert apply("quantize_linear", x, np.array(0.0999755859375, np.float16), ints(0, I8)).tolist() == [1, -1]
    steps, scale, zero = apply("dynamic_quantize_linear", floats([-51, 0, 204]))
    assert (steps.tolist(), scale, zero) == ([0, 51, 255], 1, 51)
    steps, scale, zero = apply("dynamic_quantize_linear", floats([0, 0]))
    assert (steps.tolist(), scale, zero) == ([0, 0], 1, 0)


def test_only_valid_entries_count():
    b = Builder()
    cache = b.update(
        b.input("cache", (Extent(6, "context"),)), b.input("new", (Extent(3, "tokens"),)), axis=0
    )
    graph = b.build({"cache": cache, "mean": b.mean(cache, axes=(0,))})
    inputs = {"cache": floats([1, 2, 9, 9, 9, 9]), "new": floats([3, 6, np.nan])}
    outputs = evaluate(graph, inputs, {"context": 4, "tokens": 2})
    assert (outputs["cache"].tolist(), outputs["mean"].tolist()) == ([1, 2, 3, 6], [3])
