import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.ir import F32, Builder
from npusim.runtime import Executable
from tests.matrix.cases import EPSILON, assert_same_bits, assert_within, draw, reference, run, seeds


@st.composite
def convolutions(pick):
    """The shapes of an input and of filters, and the attributes that go with them."""
    count = pick(st.integers(1, 3))

    def sizes(low, high, length=count):
        return tuple(pick(st.integers(low, high)) for _ in range(length))

    groups, channels, filters = pick(
        st.sampled_from(
            [(1, 3, 20), (1, 37, 70), (1, 16, 8), (2, 5, 3), (3, 20, 17), (40, 1, 1), (5, 1, 3), (8, 4, 4)]
        )
    )
    window, dilations = sizes(1, 3), sizes(1, 2)
    space = [(size - 1) * gap + extra for size, gap, extra in zip(window, dilations, sizes(1, 7))]
    attrs = {"strides": sizes(1, 2), "pads": sizes(0, 2, 2 * count), "dilations": dilations, "groups": groups}
    return (pick(st.integers(1, 2)), groups * channels, *space), (groups * filters, channels, *window), attrs


weights = st.sampled_from([(), (1,)])


@settings(max_examples=80)
@given(seeds, convolutions(), st.sampled_from(["f32", "f16"]), weights)
def test_floats_agree_with_the_reference(rng, case, dtype, constant):
    x, w, attrs = draw(rng, case[0], dtype), draw(rng, case[1], dtype), case[2]
    bound = w[0].size * EPSILON * reference("conv", abs(x), abs(w), **attrs)
    assert_within(
        run("conv", x, w, constant=constant, to=F32, **attrs), reference("conv", x, w, **attrs), bound
    )


@settings(max_examples=80)
@given(seeds, convolutions(), st.sampled_from(["i8", "u8"]), st.sampled_from(["i8", "u8"]), weights)
def test_integers_are_exact_with_any_fill(rng, case, pixels, filters, constant):
    w = draw(rng, case[1], filters) >> int(rng.integers(4))  # Small weights have a kernel of their own.
    operands = draw(rng, case[0], pixels), w, draw(rng, (), pixels)
    got = run("conv", *operands, constant=constant, **case[2])
    np.testing.assert_array_equal(got, reference("conv", *operands, **case[2]))


@settings(max_examples=40)
@given(seeds, convolutions(), st.sampled_from(["i8", "u8"]))
def test_padding_with_the_least_code_is_exact_although_it_is_skipped(rng, case, pixels):
    x = draw(rng, case[0], pixels)
    operands = x, draw(rng, case[1], "i8"), np.array(np.iinfo(x.dtype).min, x.dtype)
    got = run("conv", *operands, constant=(1, 2), **case[2])
    np.testing.assert_array_equal(got, reference("conv", *operands, **case[2]))


def test_a_row_of_padding_is_as_long_as_the_channels_of_a_single_pixel():
    rng, place = np.random.default_rng(0), {"strides": (1, 1), "pads": (1, 0, 1, 0), "dilations": (1, 1)}
    operands = draw(rng, (1, 70, 1, 1), "u8"), draw(rng, (70, 1, 1, 1), "i8"), np.array(9, np.uint8)
    np.testing.assert_array_equal(*(f("conv", *operands, groups=70, **place) for f in (run, reference)))


@pytest.mark.parametrize("dtype", ["f32", "i8"])
def test_a_cut_between_channels_changes_no_bit(dtype):
    rng, attrs = np.random.default_rng(0), {"strides": (1, 2), "pads": (1, 1, 1, 1), "dilations": (1, 1)}
    x, w = draw(rng, (2, 53, 9, 9), dtype), draw(rng, (20, 53, 3, 3), dtype)
    start = run("conv", x[:, :16], w[:, :16], raw=True, threads=1, **attrs)
    assert_same_bits(
        run("conv", x[:, 16:], w[:, 16:], start, resume=True, **attrs), run("conv", x, w, **attrs)
    )


def test_one_filter_alone_gets_the_bits_that_it_gets_among_others():
    rng, attrs = np.random.default_rng(1), {"strides": (1,), "pads": (1, 1), "dilations": (1,)}
    x, w = draw(rng, (1, 6, 30)), draw(rng, (6, 1, 3))
    assert_same_bits(run("conv", x[:, :1], w[:1], **attrs), run("conv", x, w, groups=6, **attrs)[:, :1])


def test_narrow_filters_with_a_few_large_pairs_are_exact():
    rng, attrs = np.random.default_rng(2), {"strides": (1,), "pads": (1, 1), "dilations": (1,), "groups": 2}
    x, w = np.full((1, 60, 9), 255, np.uint8), draw(rng, (6, 30, 3), "i8") // 2
    w[4, 28:, 1] = 127
    np.testing.assert_array_equal(run("conv", x, w, constant=(1,), **attrs), reference("conv", x, w, **attrs))


@settings(max_examples=40)
@given(
    seeds,
    st.integers(1, 7),
    st.integers(1, 3),
    st.sampled_from([16, 45, 900]),
    st.sampled_from(["f32", "u8"]),
)
def test_a_few_filters_on_wide_planes_get_the_bits_that_they_get_among_many(rng, few, step, width, dtype):
    attrs = {"strides": (2, step), "pads": (2, 1, 0, 3), "dilations": (1, 2)}
    x, w, fill = (
        draw(rng, (2, 5, 23, width * step), dtype),
        draw(rng, (40, 5, 3, 2), dtype),
        draw(rng, (), dtype),
    )
    assert_same_bits(run("conv", x, w[:few], fill, **attrs), run("conv", x, w, fill, **attrs)[:, :few].copy())


@pytest.mark.parametrize("shift", [0, 3])
def test_signed_pixels_without_a_fill_are_padded_with_zeros(shift):
    rng, attrs = np.random.default_rng(0), {"strides": (1, 1), "pads": (1, 2, 1, 0), "dilations": (1, 1)}
    x, w = draw(rng, (1, 4, 6, 6), "i8"), draw(rng, (16, 4, 3, 3), "i8") >> shift
    np.testing.assert_array_equal(run("conv", x, w, constant=(1,), **attrs), reference("conv", x, w, **attrs))


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from([(3, 3, 1), (3, 3, 2), (5, 5, 1), (2, 5, 2), (7, 7, 1), (6, 4, 3)]),
    st.sampled_from([5, 16, 40, 170]),
    st.integers(1, 30),
    st.sampled_from([("f32", "f32"), ("i8", "i8"), ("u8", "i8"), ("u8", "u8")]),
    st.booleans(),
)
def test_depthwise_with_channels_last_has_the_bits_of_each_channel_alone(
    rng, shape, channels, width, dtypes, resume
):
    *window, step = shape
    attrs = {"strides": (step, step), "pads": (3, 3, 2, 3), "dilations": (1, 1), "resume": resume}
    x, w = draw(rng, (2, 6, width, channels), dtypes[0]), draw(rng, (channels, 1, *window), dtypes[1])
    b, fill = Builder(), draw(rng, (), dtypes[0])
    pixels = b.transpose(b.input("x", x.shape, dtypes[0]), perm=(0, 3, 1, 2))
    operands = pixels, b.constant(w), b.constant(fill)
    plain = b.conv(*operands, groups=channels, **{**attrs, "resume": False})
    start = [draw(rng, plain.shape, plain.dtype)] if resume else []
    y = b.conv(*operands, *map(b.constant, start), groups=channels, **attrs)
    got = Executable(b.build({"y": y})).run({"x": x})["y"]
    for c in (slice(0, 1), slice(channels // 2, channels // 2 + 1), slice(-1, None)):
        alone = run("conv", x.transpose(0, 3, 1, 2)[:, c], w[c], fill, *(s[:, c] for s in start), **attrs)
        assert_same_bits(got[:, c].copy(), alone)
