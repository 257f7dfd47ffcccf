"""Ops that sample images and signals, or draw random numbers, beside ONNX Runtime and NumPy."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frontends.onnx.models import assert_close, assert_like_runtime, normal, parsed, run, single


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "image"), [("linear", (5, 4)), ("nearest", (5, 4)), ("cubic", (5, 4)), ("linear", (3, 2, 4))]
)
def test_grid_sample(mode, image, padding_mode, align_corners):
    operands = normal(2, 3, *image), 1.5 * normal(2, *[4] * len(image), len(image))
    assert_like_runtime(
        "GridSample", operands, fed=2, mode=mode, padding_mode=padding_mode, align_corners=align_corners
    )


def test_a_point_outside_the_image_reads_nothing_of_it():
    x, grid = np.full((1, 1, 2, 2), np.inf, "f4"), np.float32([[[[-9, 0], [0, 1e30]]]])
    assert run(*single("GridSample", [x, grid], fed=2))[0].tolist() == [[[[0, 0]]]]


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 1)])
def test_roi_align_of_regions_of_any_size(mode, ratio, coordinates):
    starts = 6 * normal(40, 2) + 5
    sizes = np.abs(normal(40, 2, seed=1)) * np.float32([0.5, 8, 30, 300] * 10)[:, None]
    operands = normal(2, 3, 7, 9), np.hstack([starts - sizes / 2, starts + sizes / 2]), np.arange(40) % 2
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
    assert_like_runtime(
        "RoiAlign", operands, fed=3, output_height=2, output_width=3, spatial_scale=0.5, **attributes
    )


@given(
    st.sampled_from([1, 2, 9, 16, 521, 1000, 4096]), st.sampled_from([-1, 0, 3]), st.booleans(), st.booleans()
)
def test_dft(length, extra, inverse, onesided):
    x = normal(2, max(length + extra, 1), 3, 1 if onesided and not inverse else 2)
    transform = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = transform(x.astype(float) @ [1, 1j] if x.shape[-1] == 2 else x[..., 0].astype(float), length, axis=1)
    expected = np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype("f4")
    assert_close(run(*single("DFT", [x, length, 1], inverse=inverse, onesided=onesided)), [expected])


@pytest.mark.parametrize("shape", [(2, 2000, 1), (2, 2000)])
def test_stft(shape):
    assert_like_runtime("STFT", [normal(*shape), 160, np.hanning(400).astype("f4"), 400], tolerance=1e-4)


RANDOM = [
    ("RandomUniformLike", {"low": -2.0, "high": 5.0}),
    ("RandomNormalLike", {"mean": 1.0, "scale": 3.0}),
    ("Multinomial", {"sample_size": 20}),
]


@pytest.mark.skipif(sys.platform != "linux", reason="each C++ library has its own generator")
@pytest.mark.parametrize("seed", [0.0, 1234.0])
@pytest.mark.parametrize(("op", "attributes"), RANDOM)
def test_a_seed_gives_the_numbers_of_onnx_runtime(op, attributes, seed):
    assert_like_runtime(op, [normal(31, 33)], seed=seed, **attributes)


def test_nodes_without_a_seed_draw_apart_and_the_same_at_each_load():
    model = parsed("g (float[9000] x) => (y, z) { y = Bernoulli(x) z = Bernoulli(x) }")
    (y, z), (again, _) = (run(model, {"x": np.full(9000, 0.3, "f4")}) for _ in range(2))
    np.testing.assert_array_equal(y, again)
    np.testing.assert_allclose([y.mean(), z.mean(), (y * z).mean()], [0.3, 0.3, 0.09], atol=0.02)
