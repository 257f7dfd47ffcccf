"""Each encoding from end to end: values, bytes, cycles, IR text and `verify`."""

import ml_dtypes
import numpy as np
import pytest
from scipy.stats import norm

import npusim
from npusim.ir import Builder
from npusim.ir.text import save
from npusim.quant import parse_scheme, quantise
from npusim.quant.encodings import ENCODINGS, minifloat, table
from npusim.verify import verify

N, K = 96, 512
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((5, K), np.float32), RNG.standard_normal((N, K), np.float32) / 16

# The bytes of a row of 512 values.
SCHEMES = {"nf4:g64": 256 + 8 * 2, "nf4": 256 + 2}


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


def test_nf4_rounds_to_the_quantiles_of_a_normal_distribution():
    edge = 0.9677083  # as in the QLoRA paper's code
    quantiles = [*-norm.ppf(np.linspace(edge, 0.5, 8)), *norm.ppf(np.linspace(0.5, edge, 9))[1:]]
    values = quantise(W, parse_scheme("nf4:g64").format).dequantise()
    np.testing.assert_allclose(values, nearest(quantiles / norm.ppf(edge), 64), atol=1e-7)


@pytest.mark.parametrize(
    ("row", "levels"),
    [
        (table("pow3", (-1, -0.5, -0.25, -0.125, 0.125, 0.25, 0.5, 1), "f16"), None),
        (minifloat("e2m1", ml_dtypes.float4_e2m1fn, "f16"), [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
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
