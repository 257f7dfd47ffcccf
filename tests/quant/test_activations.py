"""Activations and KV caches in other encodings than int8."""

import ml_dtypes
import numpy as np
import pytest

import npusim
from npusim.ops.matmul import activation_format
from npusim.quant import parse_scheme, quantise
from npusim.quant.encodings import ENCODINGS
from npusim.verify import verify
from tests.matrix.cases import run
from tests.quant.test_encodings import W, X, linear

FLOATS = {"fp8": ml_dtypes.float8_e4m3fn, "mxfp8": ml_dtypes.float8_e4m3fn, "mxfp4": ml_dtypes.float4_e2m1fn}


def rounded(x, name):
    """In groups of 32, by ml_dtypes and the rule of OCP's MX specification."""
    groups = x.reshape(len(x), -1, 32)
    peaks = np.abs(groups).max(-1, keepdims=True)
    if name == "int4":
        return (np.rint(groups / (peaks / 7)) * (peaks / 7)).reshape(x.shape)
    top = np.float32(ml_dtypes.finfo(FLOATS[name]).max)
    scales = peaks / top if name == "fp8" else 2 ** (np.floor(np.log2(peaks)) - np.floor(np.log2(top)))
    return (np.clip(groups / scales, -top, top).astype(FLOATS[name]).astype(np.float32) * scales).reshape(
        x.shape
    )


@pytest.mark.parametrize("name", ["int4", *FLOATS])
def test_the_kernel_rounds_as_the_specification_says(name):
    rng, format = np.random.default_rng(0), activation_format(32, ENCODINGS[name])
    # Few digits make ties, and a wide range makes subnormals.
    x = (rng.integers(-63, 64, (40, 96)) * 2.0 ** rng.integers(-16, 3, (40, 96))).astype(np.float32)
    np.testing.assert_array_equal(
        run("quantize", x, format=format).dequantise().astype(np.float32), rounded(x, name)
    )
    edges = np.zeros((4, 35), np.float32)
    edges[:, 1] = 0, 1e-40, 3e38, np.nan
    got, expected = run("quantize", edges, format=format), quantise(edges, format, "absmax")
    np.testing.assert_array_equal(got.dequantise(), expected.dequantise())


@pytest.mark.parametrize(
    ("activations", "weights", "rate"),
    [
        ("fp8", "fp8:g32", "f8"),
        ("mxfp8", "mxfp4", "f8"),
        ("mxfp4", "int4", "f16"),
        ("int4", "int4:g32", "i8"),
    ],
)
def test_a_product_takes_them_in_values_and_cycles(activations, weights, rate):
    options = {"weights": weights, "activations": activations}
    program = npusim.compile(linear(), set={"scratchpad.bytes": 16384}, **options)
    result = program.run({"x": X})
    expected = rounded(X, activations) @ quantise(W, parse_scheme(weights).format).dequantise().T
    np.testing.assert_allclose(result.outputs["y"], expected, atol=2e-5)
    assert program.run({"x": X}, strict=True).outputs["y"].tobytes() == result.outputs["y"].tobytes()
    assert result.report.ops[-1].mac_type == rate
    assert verify(linear(), **options).ok


def test_a_target_takes_only_the_activations_that_it_lists():
    with pytest.raises(npusim.NpusimError, match="int8 weights with fp8 activations"):
        npusim.compile(linear(), "tpu-v4", weights="int8", activations="fp8")


def test_a_narrow_cache_takes_its_bytes():
    def size(kv_cache):
        graph = npusim.compile(npusim.load("qwen3-8b:num_hidden_layers=1"), kv_cache=kv_cache).graph
        return sum(graph.inputs[name].type.nbytes for name in graph.states) / (2 * 8 * 16)

    assert list(map(size, ["fp16", "fp8", "int4", "int4:g32"])) == [256, 128 + 4, 64 + 4, 64 + 16]
