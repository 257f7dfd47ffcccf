"""Each encoding from end to end: values, bytes, cycles, IR text and `verify`."""

import ml_dtypes
import numpy as np
import pytest
from scipy.stats import norm

import npusim
from npusim.ir import Builder, Held
from npusim.ir.text import save
from npusim.quant import Format, Quantised, parse_scheme, quantise
from npusim.quant.encodings import ENCODINGS, minifloat, table
from npusim.verify import verify
from tests.matrix.cases import run

N, K = 96, 512
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((5, K), np.float32), RNG.standard_normal((N, K), np.float32) / 16

# The bytes of a row of 512 values.
SCHEMES = {
    "int2:g32": 128 + 16 * 2,
    "int3:g64:asym": 192 + 8 * 2 + 3,
    "int5:g32": 320 + 16 * 2,
    "int6": 384 + 2,
    "nf4:g64": 256 + 8 * 2,
    "fp8": 512 + 2,
    "fp8_e5m2:g128": 512 + 4 * 2,
    "mxfp4": 256 + 16,
    "mxfp8": 512 + 16,
    "nvfp4": 256 + 32,
    "iq4_nl:g32": 16 * 18,
    "q2_k": 2 * 84,
    "q3_k": 2 * 110,
    "q4_k": 2 * 144,
    "q5_k": 2 * 176,
    "q6_k": 2 * 210,
}


def linear(weights=W):
    b = Builder()
    return b.build({"y": b.matmul(b.input("x", X.shape), b.constant(weights, "w"), transpose_b=True)})


def check_end_to_end(scheme, row_bytes, values, folder):
    """`values` are the weights that the scheme should make of W."""
    program = npusim.compile(linear(), weights=scheme)
    result = program.run({"x": X})
    np.testing.assert_allclose(result.outputs["y"], X @ values.T.astype(np.float64), atol=2e-5)
    assert result.report.weight_bytes == N * row_bytes
    assert result.report.cycles < npusim.compile(linear()).estimate().cycles

    save(program.graph, folder / "linear.mlir")
    again = npusim.compile(npusim.load(folder / "linear.mlir"), set={"scratchpad.bytes": 16384})
    assert again.run({"x": X}, strict=True).outputs["y"].tobytes() == result.outputs["y"].tobytes()
    assert verify(linear(), weights=scheme, activations="int8").ok
    assert verify(linear(), again.graph).ok
    swapped = npusim.compile(linear(np.roll(W, 1, axis=1)), weights=scheme).graph
    assert not verify(linear(), swapped).ok


def nearest(levels, group):
    """W rounded to these levels, times a float16 scale that puts each group's largest magnitude on the last."""
    groups, levels = W.reshape(N, -1, group), np.asarray(levels, np.float32)
    scales = (np.abs(groups).max(-1, keepdims=True) / levels.max()).astype(np.float16).astype(np.float32)
    codes = np.abs((groups / scales)[..., None] - levels).argmin(-1)
    return (levels[codes] * scales).reshape(N, K)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_encoding_works_from_end_to_end(scheme, tmp_path):
    values = quantise(W, parse_scheme(scheme).format).dequantise()
    check_end_to_end(scheme, SCHEMES[scheme], values, tmp_path)
    # Even steps over 3.5 deviations would leave this error. A float spends some of its bits on range.
    row = parse_scheme(scheme).format.encoding
    bits = ml_dtypes.finfo(row.dtype).nmant + 3 if row.dtype else row.bits
    assert np.std(values - W) / np.std(W) < 7 / 2**bits / 12**0.5 * 1.3


@pytest.mark.parametrize("name", ["fp4", "fp8", "fp8_e5m2"])
def test_every_code_of_a_float_decodes_as_in_ml_dtypes(name):
    row = ENCODINGS[name]
    codes = np.arange(1 << row.bits, dtype=np.uint8)[None]
    got = run("dequantize", Quantised.from_codes(Format(row), codes, np.ones((1, 1))))
    expected = codes.view(row.dtype).astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def test_microscaling_rounds_ties_to_even_and_saturates():
    values = np.zeros((3, 32), np.float32)
    values[0, :6], values[1, :2] = [7.9, -5, 2.5, 0.25, 0.75, 3.5], [2.0**-140, 2.0**-127]
    data = quantise(values, parse_scheme("mxfp4").format)
    assert data.scales.astype(float).ravel().tolist() == [1, 2.0**-127, 2.0**-127]
    assert data.dequantise()[0, :6].tolist() == [6, -4, 2, 0, 1, 4]
    assert data.dequantise()[1:, :2].tolist() == [[0, 2.0**-127], [0, 0]]
    assert quantise(np.float32([[511] * 32]), parse_scheme("mxfp8").format).dequantise()[0, 0] == 448


def test_nvfp4_has_one_scale_for_the_tensor_however_it_is_read():
    recipe = Held(W * np.geomspace(1, 1e-3, N, dtype=np.float32)[:, None]).quantise(parse_scheme("nvfp4"))
    np.testing.assert_array_equal(recipe.read(slice(90, 96)).dequantise(), recipe.read().dequantise()[90:])


@pytest.mark.models
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4"])
def test_microscaled_weights_are_those_of_torchao(name):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    w = torch.tensor(W)
    if name == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(w, per_tensor_scale=per_tensor_amax_to_scale(w.abs().max()))
    else:
        theirs = MXTensor.to_mx(w, torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2, 32)
    ours = quantise(W, parse_scheme(name).format).dequantise()
    np.testing.assert_allclose(ours, theirs.dequantize(torch.float32), rtol=3e-7 * (name == "nvfp4"))


def test_nf4_rounds_to_the_quantiles_of_a_normal_distribution():
    edge = 0.9677083  # as in the QLoRA paper's code
    quantiles = [*-norm.ppf(np.linspace(edge, 0.5, 8)), *norm.ppf(np.linspace(0.5, edge, 9))[1:]]
    values = quantise(W, parse_scheme("nf4:g64").format).dequantise()
    np.testing.assert_allclose(values, nearest(quantiles / norm.ppf(edge), 64), atol=1e-7)


@pytest.mark.parametrize(
    ("row", "levels"),
    [
        (table("pow3", (-1, -0.5, -0.25, -0.125, 0.125, 0.25, 0.5, 1), "f16"), None),
        (
            minifloat("e2m3", ml_dtypes.float6_e2m3fn, "f8"),
            [*np.r_[0:2:0.125], *np.r_[2:4:0.25], *np.r_[4:8:0.5]],
        ),
    ],
    ids=["table", "float"],
)
def test_a_new_encoding_takes_one_row(row, levels, monkeypatch, tmp_path):
    monkeypatch.setitem(ENCODINGS, row.name, row)
    levels = row.table or [*levels, *-np.array(levels)]
    check_end_to_end(f"{row.name}:g32", K * row.bits // 8 + 16 * 2, nearest(levels, 32), tmp_path)


def test_a_target_that_does_not_list_an_encoding_refuses_it():
    with pytest.raises(npusim.NpusimError, match=r"nf4:g128 weights .* It takes int4"):
        npusim.compile(linear(), "intel-npu3720", weights="nf4:g128")


def test_a_table_multiplies_at_the_rate_of_a_float():
    reports = [npusim.compile(linear(), weights=x, activations="int8").estimate() for x in ("int4", "nf4")]
    assert [report.ops[-1].mac_type for report in reports] == ["i8", "f16"]
