"""Convolutions, pools and matrix products against LiteRT's reference kernels."""

import numpy as np
import pytest

import npusim
from tests.frontends.tflite.models import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    SCHEMES,
    VALID,
    Model,
    Tensor,
    check,
    constant,
    layer,
    saved,
)


def sums_of(scheme):
    return {"quantizedBiasType": 2} if "narrow" in scheme else {}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (6, {"padding": SAME, "strideH": 2, "strideW": 3, "fusedActivationFunction": RELU6}),
        (6, {"padding": VALID, "strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3}),
        (3, {"padding": SAME, "strideH": 1, "strideW": 1, "fusedActivationFunction": RELU_N1_TO_1}),
    ],
)
def test_convolution(tmp_path, scheme, channels, options):
    if (scheme, channels) == ("dynamic per tensor", 3):
        scheme = "dynamic"  # LiteRT has no grouped kernel for one scale
    m = Model()
    *inputs, y = layer(m, scheme, (2, 9, 10, 6), (8, 3, 2, channels))
    m.op("CONV_2D", inputs, y, **options, **sums_of(scheme))
    check(m, tmp_path)


@pytest.mark.parametrize("scheme", ["float", "int8", "int8 per tensor", "int4", "uint8", "int16", "dynamic"])
@pytest.mark.parametrize(("multiplier", "stride", "gap"), [(1, 2, 1), (3, 1, 2)])
def test_depthwise_convolution(tmp_path, scheme, multiplier, stride, gap):
    m = Model()
    *inputs, y = layer(m, scheme, (2, 8, 9, 4), (1, 3, 2, 4 * multiplier), axis=3)
    options = {"strideH": stride, "strideW": 1, "dilationWFactor": gap, "depthMultiplier": multiplier}
    m.op("DEPTHWISE_CONV_2D", inputs, y, **options, fusedActivationFunction=RELU)
    check(m, tmp_path)


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8", "int16", "int16 with narrow sums", "dynamic"])
@pytest.mark.parametrize(
    ("padding", "size"), [(SAME, (8, 15)), (SAME, (7, 13)), (VALID, (9, 14)), (VALID, (10, 16))]
)
def test_transposed_convolution(tmp_path, scheme, padding, size):
    m = Model()
    x, w, bias, y = layer(m, scheme, (2, 4, 5, 6), (4, 3, 2, 6))
    options = {
        "padding": padding,
        "strideH": 2,
        "strideW": 3,
        "fusedActivationFunction": RELU,
        **sums_of(scheme),
    }
    m.op("TRANSPOSE_CONV", [(2, *size, 4), w, x, bias], y, **options)
    check(m, tmp_path)


def test_convolution_in_three_dimensions(tmp_path):
    m = Model()
    *inputs, y = layer(m, "float", (1, 5, 6, 7, 3), (2, 3, 2, 3, 4), axis=4)
    m.op("CONV_3D", inputs, y, padding=SAME, strideD=2, strideH=1, strideW=3, dilationHFactor=2)
    check(m, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 40, 48), {"keepNumDims": True, "asymmetricQuantizeInputs": True}),
        ((50, 4, 12), {"fusedActivationFunction": RELU6}),
    ],
)
def test_fully_connected(tmp_path, scheme, shape, options):
    m = Model()
    *inputs, y = layer(m, scheme, shape, (200, 48))
    m.op("FULLY_CONNECTED", inputs, y, **options, **sums_of(scheme))
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    "scales", [(0.5, 0.25, 1), (1, 1, 6), (0.1, 0.3, 0.7), (1, 1, 98), (3, 1, 10), (7, 1, 0.25)]
)
def test_fully_connected_breaks_ties_as_float64_does(tmp_path, dtype, scales):
    """Simple ratios put many sums on a tie, or a rounding error away from one."""
    m, limits = Model(), np.iinfo(dtype)
    codes = np.arange(limits.min, limits.max + 1)[:, None]
    x = Tensor(dtype, codes.shape, scales[0], values=codes)
    w = constant([[1], [-7], [127]], "int8", scale=scales[1])
    m.op("FULLY_CONNECTED", [x, w, None], Tensor(dtype, scale=scales[2]))
    check(m, tmp_path)


@pytest.mark.parametrize("scale", [3e-4, 1e-6])
def test_fully_connected_steps_where_float64_does(tmp_path, scale):
    """Each channel's sums lie around a step between two codes, and many are too large for 31 bits to place it."""
    m, count = Model(), 2000
    scales = np.float32(scale * m.rng.uniform(0.5, 1.5, count))
    x, y = Tensor("int8", (5, 1), 0.75, values=np.arange(-2, 3)[:, None]), Tensor("int8", scale=0.625)
    steps = (m.rng.integers(-128, 127, count) + 0.5) / (1.2 * scales.astype(np.float64))
    w, bias = constant(np.ones((count, 1)), "int8", scale=scales), constant(steps, scale=0.75 * scales)
    m.op("FULLY_CONNECTED", [x, w, bias], y)
    check(m, tmp_path)


@pytest.mark.parametrize(("kind", "shape"), [("CONV_2D", (4, 1, 1, 3)), ("FULLY_CONNECTED", (4, 3))])
def test_a_zero_point_that_the_kernel_would_ignore_is_refused(tmp_path, kind, shape):
    m = Model()
    x, w, bias, y = layer(m, "int8", (1, 2, 2, 3), shape)
    w.zero = 9
    m.op(kind, [x, w, bias], y, **{"strideH": 1, "strideW": 1} if kind == "CONV_2D" else {})
    with pytest.raises(npusim.NpusimError, match="must be symmetric"):
        npusim.load(saved(m, tmp_path))


def test_eight_bit_fully_connected_is_one_requantisation(tmp_path):
    m = Model()
    *inputs, y = layer(m, "int8", (1, 64), (300, 64))
    m.op("FULLY_CONNECTED", inputs, y)
    assert [op.kind for op in check(m, tmp_path).ops] == ["matmul_integer", "add", "requantize"]


@pytest.mark.parametrize(
    ("left", "right"),
    [("float32",) * 2, ("int8",) * 2, ("int16",) * 2, ("int16", "int8"), ("float32", "int8")],
)
@pytest.mark.parametrize(("adj_x", "adj_y"), [(False, False), (True, False), (False, True)])
def test_batch_matmul(tmp_path, left, right, adj_x, adj_y):
    m = Model()
    batch = (3,) if right != left == "float32" else (2, 3)  # LiteRT mixes up the row scales of two batch axes
    x = m.codes(left, (*batch, 16, 5) if adj_x else (*batch, 5, 16))
    shape = (3, 7, 16) if adj_y else (3, 16, 7)
    y = m.codes(right, shape) if left == right else m.weights(right, shape[1:], scale=0.03)
    m.op(
        "BATCH_MATMUL",
        [x, y],
        m.codes(left, span=100),
        adjX=adj_x,
        adjY=adj_y,
        asymmetricQuantizeInputs=adj_y,
    )
    check(m, tmp_path)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("L2_POOL_2D", "float32")]
    + [
        (kind, dtype)
        for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
        for dtype in ("float32", "int8", "uint8", "int16")
    ],
)
@pytest.mark.parametrize(("padding", "activation"), [(SAME, 0), (VALID, RELU_N1_TO_1)])
def test_pool(tmp_path, kind, dtype, padding, activation):
    m = Model()
    x = m.codes(dtype, (2, 9, 8, 3))
    options = {"strideH": 2, "strideW": 1, "filterHeight": 4, "filterWidth": 3}
    m.op(kind, [x], x.like(), padding=padding, fusedActivationFunction=activation, **options)
    check(m, tmp_path)
