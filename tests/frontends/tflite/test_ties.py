"""Each kernel derives its multiplier in float32 or in float64, and only results next to a tie tell which."""

import numpy as np
import pytest

from tests.frontends.tflite.models import Model, Tensor, check, constant

RATIO = 0.75  # of the scales, up to their rounding: every fourth integer lands on a tie


def small(m, dtype, shape):
    zero = 128 * (dtype == "uint8")
    values = np.resize(np.arange(-40, 41) + zero, shape)
    return Tensor(dtype, shape, np.float32(m.rng.uniform(0.01, 0.1)), zero, values=values)


def one(m, dtype, shape):
    zero = 128 * (dtype == "uint8")
    return constant(np.full(shape, zero + 1), dtype, scale=np.float32(m.rng.uniform(0.01, 0.1)), zero=zero)


def output(x, *others):
    return Tensor(x.dtype, (), np.prod([float(part.scale) for part in (x, *others)]) / RATIO, x.zero)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("kind", ["RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE", "LEAKY_RELU", "SUM", "MEAN"])
def test_one_scale(tmp_path, kind, dtype):
    m = Model()
    for _ in range(8):
        x = small(m, dtype, (81, 1))
        m.op(
            kind,
            [x, 1] if kind in ("SUM", "MEAN") else [x],
            output(x),
            **{"alpha": 2 / 3} if "LEAKY" in kind else {},
        )
    check(m, tmp_path)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (kind, dtype)
        for kind in ("MUL", "PRELU", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
        for dtype in ("int8", "uint8")
    ]
    + [("BATCH_MATMUL", "int8"), ("FULLY_CONNECTED", "uint8")],
)
def test_two_scales(tmp_path, kind, dtype):
    m = Model()
    for _ in range(8):
        x, w = (
            small(m, dtype, (1, 1, 81, 1)),
            one(m, dtype, (1, 1) if kind == "FULLY_CONNECTED" else (1, 1, 1, 1)),
        )
        bias = constant([0], scale=x.scale * w.scale)
        inputs = [x.shape, w, x] if kind == "TRANSPOSE_CONV" else [x, w, bias] if "CONV" in kind else [x, w]
        m.op(kind, inputs, output(x, w), **{"strideH": 1, "strideW": 1} if "CONV" in kind else {})
    check(m, tmp_path)


def test_the_positive_side_of_prelu(tmp_path):
    m = Model()
    for _ in range(8):
        x = small(m, "int8", (81,))
        m.op("PRELU", [x, one(m, "int8", (1,))], output(x))
    check(m, tmp_path)
