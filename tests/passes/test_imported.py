"""Models that ONNX Runtime quantised, on targets that have no float32."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat

import npusim
from npusim.verify import verify
from tests.frontends.onnx.models import compiled, leaves, normal, onnx_runtime, parsed, quantised

NETWORK = """g (float[1, 16, 32, 32] x) => (float[1, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias) gate = Sigmoid(a) silu = Mul(a, gate)
    padded = Pad(silu, pads) b = Conv(padded, second, bias) r = Relu(b) s = Add(r, x)
    p = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(s) f = Flatten(p) y = MatMul(f, w)
}"""
FEEDS = {"x": normal(1, 16, 32, 32, seed=2)}


def network():
    filters = {name: normal(16, 16, 3, 3, seed=seed) / 12 for seed, name in enumerate(("first", "second"))}
    pads = np.array([0, 0, 1, 1] * 2)
    return parsed(NETWORK, **filters, bias=normal(16) / 4, pads=pads, w=normal(256, 10) / 16)


@pytest.fixture(
    scope="module", params=[("QInt8", "QDQ"), ("QUInt8", "QDQ"), ("QUInt8", "QOperator")], ids=str
)
def path(request, tmp_path_factory):
    codes, form = request.param
    # Without VNNI, ONNX Runtime's QLinearConv saturates on weights of more than 7 bits.
    options = {"quant_format": QuantFormat[form], "reduce_range": True}
    return quantised(network(), tmp_path_factory.mktemp("model"), codes, **options)


@pytest.mark.parametrize("target", ["intel-npu3720", "rk3588", "gemmini"])
def test_it_costs_what_our_own_quantisation_does(path, target):
    ours = compiled(network(), FEEDS, target=target, activations="int8:static").estimate()
    assert compiled(path, FEEDS, target=target).estimate().cycles == pytest.approx(ours.cycles, rel=0.1)


def test_only_the_ends_are_float_and_silu_is_one_table(path):
    ops = list(leaves(compiled(path, FEEDS, target="intel-npu3720").graph))
    assert [op.kind for op in ops if op.result.type.is_float and not op.result.recipe] == [
        "dequantize_linear"
    ]
    assert [op.kind for op in ops if op.kind in ("table", "concat")] == ["table"]


def test_it_is_within_a_code_of_onnx_runtime(path):
    (expected,) = onnx_runtime(path, FEEDS)
    (step,) = (op.operands[1] for op in npusim.load(path).ops[-1:])
    got = compiled(path, FEEDS, target="intel-npu3720").run(FEEDS).outputs["y"]
    np.testing.assert_allclose(got, expected, rtol=0, atol=1.01 * float(step.recipe.read()))


def test_verify_finds_no_fault(path):
    assert verify(npusim.load(path), inputs=FEEDS, target="intel-npu3720").ok


def test_a_target_with_float32_keeps_the_float_arithmetic(path):
    kinds = {op.kind for op in leaves(compiled(path, FEEDS).graph)}
    assert "rescale" in kinds and not kinds & {"requantize", "table"}
