"""Codes from an estimate, and tiles that finish their own sums, against the reference's step-by-step arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.ir import F32, I8, I32, U8, Builder
from npusim.runtime import Executable

ODD = [0, -0.0, 1e-44, 1e-30, 1e30, 3e38, np.inf, -np.inf, np.nan, -0.01, 0.5, 0.25]


def constant(b, values, dtype=np.float32):
    return b.constant(np.asarray(values, dtype))


def sums_around(b, ties, in_tiles):
    """Each column has the sums on either side of its tie, so an estimate that is too sure of itself shows."""
    x = np.tile(np.arange(-50, 51, dtype=np.int8)[:, None], 1 if in_tiles else len(ties))
    sums = b.input("x", x.shape, I8)
    sums = b.matmul(sums, constant(b, np.ones((1, len(ties))), np.int8)) if in_tiles else b.cast(sums, to=I32)
    return b.add(sums, constant(b, np.rint(ties), np.int32)), {"x": x}


@pytest.mark.parametrize("in_tiles", [True, False])
@pytest.mark.parametrize(("columns", "zero"), [(1013, np.uint8(0)), (1010, np.int8(-128)), (9, np.int8(5))])
def test_a_float_scale_gives_the_codes_of_its_steps(agrees, in_tiles, columns, zero):
    b, rng, step = Builder(), np.random.default_rng(columns), 0.0371
    scales, biases = rng.uniform(2e-7, 2e-6, columns), rng.normal(0, 2, columns)
    ties = (rng.integers(0, 255, columns) + 0.5) * step
    sums, feeds = sums_around(b, (ties - biases) / scales, in_tiles)
    values = b.add(b.rescale(sums, constant(b, scales)), constant(b, biases))
    values = b.min(b.max(values, 0), 4) if zero > 0 else values
    agrees(b.build({"y": b.quantize_linear(values, b.scalar(step, F32), b.constant(np.array(zero)))}), feeds)


@pytest.mark.parametrize("in_tiles", [True, False])
@pytest.mark.parametrize("rounding", ["single", "double", "float"])
def test_a_multiplier_gives_the_codes_of_its_steps(agrees, in_tiles, rounding):
    b, rng, columns = Builder(), np.random.default_rng(0), 2000
    multipliers = rng.integers(2**30, 2**31, columns) * rng.choice([1, 1, -1], columns)
    shifts = rng.integers(30, 50, columns)
    ties = (rng.integers(-110, 150, columns) + 0.5) * 2.0**shifts / multipliers
    sums, feeds = sums_around(b, ties, in_tiles)
    scale = constant(b, multipliers, np.int32), constant(b, shifts, np.int8)
    codes = b.requantize(sums, *scale, b.scalar(-20, I8), rounding=rounding)
    agrees(b.build({"y": codes}), feeds)
    agrees(b.build({"y": b.max(codes, -20)}), feeds)


def every_pair(b, dtype):
    codes = np.arange(dtype.range[0], dtype.range[1] + 1).astype(dtype.numpy)
    feeds = dict(zip("xy", np.meshgrid(codes, codes)))
    return [b.input(name, (256, 256), dtype) for name in feeds], feeds


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([U8, I8]), st.booleans())
def test_a_sum_of_any_two_codes(agrees, seed, dtype, with_ties):
    b, rng = Builder(), np.random.default_rng(seed)
    tensors, feeds = every_pair(b, dtype)
    scales = 2.0 ** rng.integers(-6, -3, 3) if with_ties else rng.uniform(0.01, 0.05, 3)
    *before, after = ((b.scalar(x, F32), b.scalar(rng.integers(*dtype.range), dtype)) for x in scales)
    total = b.add(*(b.dequantize_linear(x, *given) for x, given in zip(tensors, before)))
    agrees(b.build({"z": b.quantize_linear(total, *after)}), feeds)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([0, 20, 24]))
def test_a_sum_of_any_two_codes_in_fixed_point(agrees, seed, places):
    b, rng = Builder(), np.random.default_rng(seed)
    tensors, feeds = every_pair(b, I8)

    def scale(shift):
        return b.scalar(rng.integers(2**30, 2**31), I32), b.scalar(shift, I8)

    centred = (b.mul(b.sub(b.cast(x, to=I32), int(rng.integers(-128, 128))), 2**places) for x in tensors)
    total = b.add(*(b.apply_scale(x, *scale(31), rounding="double") for x in centred))
    agrees(
        b.build({"z": b.requantize(total, *scale(31 + places), b.scalar(3, I8), rounding="double")}), feeds
    )


@pytest.mark.parametrize("in_tiles", [True, False])
def test_parameters_that_no_line_can_follow(agrees, in_tiles):
    b, rng = Builder(), np.random.default_rng(0)
    x, columns = rng.integers(-128, 128, (37, 4), np.int8), len(ODD) ** 3
    sums = b.matmul(b.input("x", x.shape, I8), b.constant(rng.integers(-9, 9, (4, columns), np.int8)))
    scales, biases, steps = (constant(b, each.ravel()) for each in np.meshgrid(ODD, ODD, ODD))
    y = b.quantize_linear(b.add(b.rescale(sums, scales), biases), steps, b.scalar(7, I8))
    with np.errstate(all="ignore"):
        agrees(b.build({"y": y} if in_tiles else {"y": y, "sums": sums}), {"x": x})


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 5), (1, 48), (1, 77), (24, 24), (40, 40)]),
    st.sampled_from([None, (0, np.inf), (-0.0, 6), (-1, 0), (-np.inf, 2)]),
    st.booleans(),
    st.booleans(),
)
def test_a_tile_of_floats_gives_the_bits_of_separate_ops(draw, shape, limits, biased, residual):
    b, rng, (groups, filters) = Builder(), np.random.default_rng(0), shape
    x = draw(rng, (2, groups * 3 if groups == 1 else groups, 5, 9), F32) * np.float32(1e-30)
    x[0, :, 0, 0], x[1] = np.nan, x[1] * np.float32(1e30)
    w = draw(rng, (filters, x.shape[1] // groups, 3, 3), F32)
    w[::2] *= np.float32(1e-30)  # These sums underflow to zeros of either sign.
    place = {"strides": (1, 1), "pads": (1,) * 4, "dilations": (1, 1), "groups": groups}
    image = b.transpose(b.input("x", (2, 5, 9, x.shape[1])), perm=(0, 3, 1, 2))
    y = sums = b.conv(image, b.constant(w), **place)
    y = b.add(y, b.constant(draw(rng, (filters, 1, 1), F32))) if biased else y
    skip = b.transpose(b.input("skip", (2, 5, 9, filters)), perm=(0, 3, 1, 2))
    y = b.add(y, skip) if residual else y
    y = b.min(b.max(y, limits[0]), limits[1]) if limits else y
    feeds = {"x": x.transpose(0, 2, 3, 1).copy(), "skip": draw(rng, (2, 5, 9, filters), F32)}
    # Sums that are also an output must go through a region.
    staged, apart = (Executable(b.build(x)).run(feeds)["y"] for x in ({"y": y}, {"y": y, "sums": sums}))
    assert staged.tobytes() == apart.tobytes()
