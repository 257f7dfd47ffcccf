"""The composites that frontends share: their values, their integer forms, and when a target keeps them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npusim
from npusim.ir import Builder, DType
from npusim.ir.text import from_text, to_text
from npusim.testing import assert_verified

RNG = np.random.default_rng(0)


def graph_of(kind, x, /, *constants, **attrs):
    b = Builder()
    operands = b.input("x", x.shape, DType.of(x.dtype)), *map(b.constant, constants)
    return b.build({"y": b.op(kind, *operands, **attrs)})


def run(kind, x, *constants, **attrs):
    return npusim.compile(graph_of(kind, x, *constants, **attrs)).run({"x": x}).outputs["y"]


def scattered(x, w, strides, dilations):
    """A transposed convolution by its definition, in which an input meets only the outputs that it reaches."""
    spans = [
        (n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(x.shape[2:], w.shape[2:], strides, dilations)
    ]
    y = np.zeros((len(x), w.shape[1], *spans))
    for tap in np.ndindex(w.shape[2:]):
        at = (
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, n, s, d in zip(tap, x.shape[2:], strides, dilations)
        )
        y[:, :, *at] += np.einsum("bc...,cm->bm...", x.astype(float), w[:, :, *tap].astype(float))
    return y


AXES = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=2)


@given(AXES, st.sampled_from([np.inf, np.nan]))
def test_a_transposed_convolution_keeps_inf_to_the_outputs_that_it_reaches(axes, odd):
    window, strides, dilations = zip(*axes)
    x, w = np.ones((1, 2, *[4] * len(axes)), "f4"), RNG.uniform(1, 2, (2, 3, *window)).astype("f4")
    x[0, 1, *[1] * len(axes)] = odd
    got = run("conv_transpose", x, w, strides=strides, dilations=dilations, pads=[0] * 2 * len(axes))
    np.testing.assert_allclose(got, scattered(x, w, strides, dilations), rtol=1e-6)


@given(AXES)
def test_a_transposed_convolution_of_codes_is_exact(axes):
    window, strides, dilations = zip(*axes)
    x, w = (
        RNG.integers(0, 256, (2, 2, *[3] * len(axes)), "u1"),
        RNG.integers(-128, 128, (2, 3, *window), "i1"),
    )
    place = {"strides": strides, "dilations": dilations, "pads": [0] * 2 * len(axes)}
    got = run("conv_transpose", x, w, np.uint8(7), np.int8(-3), **place)
    np.testing.assert_array_equal(got, scattered(x - 7.0, w + 3.0, strides, dilations))


def test_a_resize_keeps_inf_from_the_outputs_that_give_it_no_weight():
    x = np.float32([1, np.inf, 3, 4])
    got = run("resize", x, axes=[0], sizes=[7], mode="linear", coordinates="align_corners")
    assert got[[0, 4, 5, 6]].tolist() == [1, 3, 3.5, 4]


def test_an_average_of_integers_rounds_ties_away_from_zero():
    x = np.int8([[[-128, -127, 2, 127, 127, 0]]])
    got = run("average_pool", x, window=[2], strides=[1], dilations=[1], pads=[1, 0])
    assert (got.dtype, got.ravel().tolist()) == (np.int8, [-128, -128, -63, 65, 127, 64])


X = RNG.standard_normal((1, 4, 6, 6), np.float32)
CHANNELS = RNG.uniform(1, 2, (4, 1, 1)).astype("f4")
PLACE = {"strides": [2, 2], "dilations": [1, 1], "pads": [1, 1, 0, 0]}
CASES = {
    "hard_swish": ((), {}),
    "mish": ((), {}),
    "clip": ((np.float32(0), np.float32(6)), {}),
    "batch_norm": ((CHANNELS,) * 4, {}),
    "average_pool": ((), {"window": [3, 3], **PLACE}),
    "conv_transpose": ((RNG.standard_normal((4, 2, 3, 3), np.float32),), PLACE),
    "resize": ((), {"axes": [2, 3], "sizes": [9, 9], "lengths": [9.3, 9.3], "mode": "linear"}),
    "arg_reduce": ((), {"kind": "max", "axis": 1}),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_target_keeps_what_it_names_and_expands_the_rest_to_the_same_bits(kind):
    graph = graph_of(kind, X, *CASES[kind][0], **CASES[kind][1])
    kept, expanded = (npusim.compile(graph, set={"ops.composites": names}) for names in ([kind], []))
    assert [op.kind for op in kept.graph.ops] == [kind]
    assert f"npusim.{kind}" not in to_text(expanded.graph)
    assert all(any(x.recipe is None for x in op.operands) for op in expanded.graph.ops)
    results = [
        p.run({"x": X}, strict=strict).outputs["y"] for p in (kept, expanded) for strict in (False, True)
    ]
    assert len({y.tobytes() for y in results}) == 1
    assert_verified(graph, set={"ops.composites": [kind]}, amp="fp16")


def test_a_list_of_floats_survives_the_text_form():
    graph = graph_of("resize", X, **CASES["resize"][1])
    assert from_text(to_text(graph)).ops[0].attrs == graph.ops[0].attrs
