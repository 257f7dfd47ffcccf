"""Ops along axes, and resampling, against LiteRT's reference kernels."""

import numpy as np
import pytest

from tests.frontends.tflite.models import Model, Tensor, check

TYPES = ["float32", "int8", "uint8", "int16"]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, dtype) for kind in ("MEAN", "SUM", "REDUCE_MAX") for dtype in (*TYPES, "int32")]
    + [("REDUCE_MIN", "int8"), ("REDUCE_PROD", "float32"), ("REDUCE_ANY", "bool"), ("REDUCE_ALL", "bool")],
)
def test_reduction(tmp_path, kind, dtype):
    m = Model()
    x = m.codes(dtype, (4, 3, 2, 50) if dtype == "bool" else (4, 7, 5, 50))
    for axes, keep in (([1, 2], True), ([2, -3, 1], False), (0, False), ([0, 2], True)):
        y = m.codes(dtype, span=40 if kind == "SUM" else 3) if kind in ("MEAN", "SUM") else x.like()
        m.op(kind, [x, axes], y, keepDims=keep)
    m.op(kind, [x, [1, 2]], x.like())
    check(m, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "y"),
    [
        ("float32", Tensor()),
        ("int8", Tensor("int8", scale=1 / 256, zero=-128)),
        ("uint8", Tensor("uint8", scale=1 / 256)),
        ("int8", Tensor("int16", scale=2**-16, zero=-32768)),
        ("int16", Tensor("int16", scale=2**-15)),
    ],
)
def test_softmax(tmp_path, dtype, y):
    m = Model()
    for span, beta, shape in (
        (1, 1, (300, 3)),
        (12, 0.7, (2, 50, 70)),
        (90, 1, (200, 12)),
        (4000, 2, (200, 200)),
    ):
        m.op("SOFTMAX", [m.codes(dtype, shape, span)], y.like(), beta=beta)
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", TYPES[:3])
def test_log_softmax(tmp_path, dtype):
    m = Model()
    for span, shape in ((1, (300, 3)), (2, (20, 900)), (12, (100, 70)), (90, (200, 12))):
        y = Tensor() if dtype == "float32" else Tensor(dtype, scale=1 / 16, zero=np.iinfo(dtype).max)
        m.op("LOG_SOFTMAX", [m.codes(dtype, shape, span)], y)
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", TYPES[:3])
def test_l2_normalisation(tmp_path, dtype):
    m = Model()
    for shape in ((500, 1), (200, 3), (2, 5, 4, 300)):
        y = Tensor() if dtype == "float32" else Tensor(dtype, scale=1 / 128, zero=np.iinfo(dtype).min + 128)
        m.op("L2_NORMALIZATION", [m.codes(dtype, shape)], y)
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
def test_extremes_go_to_the_first_of_equals(tmp_path, dtype):
    m = Model()
    x = m.codes(dtype, (4, 300, 6))
    m.op("ARG_MAX", [x, 1], Tensor("int32"), outputType=2)
    m.op("ARG_MIN", [x, [-1]], Tensor("int64"), outputType=4)
    m.op("TOPK_V2", [m.codes(dtype, (3, 300)), 20], [x.like(), Tensor("int32")])
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_product_of_codes(tmp_path, dtype):
    m = Model()
    m.op("REDUCE_PROD", [m.codes(dtype, (2, 500, 3), span=4), [0, 2]], m.codes(dtype))
    check(m, tmp_path)


def test_running_sums_and_local_response(tmp_path):
    m = Model()
    x = Tensor(shape=(2, 3, 4, 9))
    for exclusive, reverse in np.ndindex(2, 2):
        m.op("CUMSUM", [x, -2], Tensor(), exclusive=bool(exclusive), reverse=bool(reverse))
    m.op("LOCAL_RESPONSE_NORMALIZATION", [x], Tensor(), radius=2, bias=1.5, alpha=0.3, beta=0.75)
    check(m, tmp_path)


@pytest.mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("options", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_resize(tmp_path, kind, dtype, options):
    m = Model()
    x = m.codes(dtype, (2, 6, 7, 5))
    for size in ((12, 14), (4, 23), (1, 3), (15, 7)):
        m.op(kind, [x, size], x.like(), **options)
    check(m, tmp_path)


@pytest.mark.parametrize("length", [(1, 64), (4, 16), (8, 32)])
def test_spectrum(tmp_path, length):
    m = Model()
    spectrum = m.op("RFFT2D", [Tensor(shape=(3, min(length[0], 6), 20)), length], Tensor("complex64"))
    flat = m.op("RESHAPE", [spectrum, [3, -1]], Tensor("complex64"))
    for kind in ("REAL", "IMAG", "COMPLEX_ABS"):
        m.op(kind, [flat], Tensor())
    check(m, tmp_path)
