"""The fixed-point kernels against the reference, which works in NumPy's exact integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.ir import I4, I8, I16, I32, I64, U8, U16, Builder
from npusim.runtime import Executable
from npusim.runtime.planning.region import Region

ROUNDINGS = ("single", "double", "float")
WINDOW = {"strides": (1, 2), "pads": (1, 0, 1, 2), "dilations": (1, 1)}


def anything(rng, shape, dtype):
    """Every magnitude is as likely, and the extremes come up."""
    low, high = dtype.range
    values = rng.integers(low, high, shape, endpoint=True) >> rng.integers(0, dtype.bits, shape)
    return np.where(rng.random(shape) < 0.05, rng.choice([low, high], shape), values).astype(dtype.numpy)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [I8, I32, I64])
@pytest.mark.parametrize("shifts", [(-3, 66), (32, 45)])
def test_scaling_rounds_and_saturates_as_declared(agrees, rounding, dtype, shifts):
    rng, b, shape = np.random.default_rng(0), Builder(), (200, 77)
    x = anything(rng, shape, dtype) >> (16 if dtype is I64 else 0)
    multiplier = anything(rng, shape[1:], I16 if dtype is I64 else I32).astype(np.int32)
    multiplier[::3] = 1 << rng.integers(0, 15 if dtype is I64 else 31, 26)  # These make ties.
    shift = rng.integers(*shifts, shape[1:]).astype(np.int8)
    operands = b.input("x", shape, dtype), b.constant(multiplier), b.constant(shift)
    agrees(b.build({"y": b.apply_scale(*operands, rounding=rounding)}), {"x": x})


@pytest.mark.parametrize(("dtype", "to"), [(I8, I8), (U8, U8), (I8, I16), (U8, U16), (U8, I32), (I16, I32)])
def test_a_table_at_every_code(agrees, dtype, to):
    b, rng = Builder(), np.random.default_rng(0)
    x = np.arange(dtype.range[0], dtype.range[1] + 1).astype(dtype.numpy)
    entries = anything(rng, 513, I16) if dtype is I16 else anything(rng, 256, to)
    agrees(b.build({"y": b.table(b.input("x", x.shape, dtype), entries=entries, to=to)}), {"x": x})


@pytest.mark.parametrize(("left", "right"), [(I8, I4), (I16, I4), (I16, I8), (I16, I16)])
def test_products_of_other_widths(agrees, left, right):
    b, rng = Builder(), np.random.default_rng(0)
    rows, image = b.input("rows", (7, 130), left), b.input("image", (1, 20, 5, 9), left)
    matrix, filters, single = (
        b.constant(anything(rng, s, right)) for s in [(130, 33), (24, 20, 3, 3), (20, 1, 3, 3)]
    )
    product = b.matmul(rows, matrix, raw=True)
    outputs = {
        "resumed": b.matmul(rows, b.input("w", (130, 33), right), product, resume=True),
        "conv": b.conv(image, filters, b.input("fill", (), left), **WINDOW),
        "depthwise": b.conv(image, single, groups=20, **WINDOW),
    }
    agrees(b.build(outputs))


@pytest.mark.parametrize("terms", [1 << 15, 70_000])
def test_a_wide_accumulator_does_not_overflow(terms):
    b, x = Builder(), np.full((2, terms), 0x7FFF, np.int16)
    executable = Executable(b.build({"y": b.matmul(b.input("x", x.shape, I16), b.constant(x.T))}))
    assert (executable.run({"x": x})["y"] == terms * 0x7FFF**2).all()


def layer(b, rng, x, filters, groups, rounding, limits):
    w = b.constant(rng.integers(-127, 128, (filters, x.shape[1] // groups, 3, 3), np.int8))
    bias, correction = (b.constant(rng.integers(-9999, 9999, (filters, 1, 1), np.int32)) for _ in range(2))
    sums = b.add(b.sub(b.conv(x, w, b.scalar(-7, I8), groups=groups, **WINDOW), correction), bias)
    multiplier = b.constant(rng.integers(2**30, 2**31, (filters, 1, 1), np.int32))
    shift = b.constant(rng.integers(38, 42, (filters, 1, 1), np.int8))
    codes = b.requantize(sums, multiplier, shift, b.scalar(-7, I8), rounding=rounding)
    return b.min(b.max(codes, limits[0]), limits[1])


@given(
    st.sampled_from(ROUNDINGS),
    st.sampled_from([3, 16, 24, 70]),
    st.tuples(st.integers(-128, 20), st.integers(-20, 127)),
)
def test_a_chain_of_layers_with_clamps(agrees, rounding, channels, limits):
    b, rng = Builder(), np.random.default_rng(channels)
    x = layer(b, rng, b.input("x", (2, 3, 9, 30), I8), channels, 1, rounding, limits)
    x = layer(b, rng, x, channels, channels, rounding, limits)
    agrees(b.build({"y": layer(b, rng, x, 20, 1, rounding, limits)}))


def test_a_layer_is_requantised_in_its_tiles(monkeypatch):
    b, rng, terms, compute = Builder(), np.random.default_rng(0), [], Region.compute
    monkeypatch.setattr(
        Region, "compute", lambda self, term, xs: terms.append(term) or compute(self, term, xs)
    )
    x = b.input("x", (1, 16, 9, 30), I8)
    x = layer(b, rng, x, 32, 1, "double", (-7, 100))
    Executable(b.build({"y": layer(b, rng, x, 32, 32, "double", (-7, 100))})).prepare()
    assert not [term.text for term in terms if "apply_scale" in term.text or term.kind in ("max", "min")]


@pytest.mark.parametrize("bias", [0, 2**31 - 1000])
@pytest.mark.parametrize(("rounding", "zero"), [("single", 5), ("double", -128), ("double", -127)])
def test_ties_and_a_bias_that_wraps(agrees, rounding, zero, bias):
    b, rng = Builder(), np.random.default_rng(0)
    sums = b.matmul(b.input("x", (999, 3), I8), b.constant(rng.integers(-9, 9, (3, 32), np.int8)))
    multiplier = b.constant(np.int32([2**30, 2**30 + 2**28, -(2**30), 2**31 - 1] * 8))
    shift = b.constant(np.arange(32, 36, dtype=np.int8).repeat(8))
    biased = b.add(sums, b.constant(rng.integers(-99, 99, 32, np.int32) + np.int32(bias)))
    agrees(b.build({"y": b.requantize(biased, multiplier, shift, b.scalar(zero, I8), rounding=rounding)}))
