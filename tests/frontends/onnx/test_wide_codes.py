"""Models that ONNX Runtime's quantiser writes with 16-bit activations."""

import numpy as np
import pytest

from tests.frontends.onnx.models import (
    assert_close,
    compiled,
    leaves,
    normal,
    onnx_runtime,
    parsed,
    quantised,
)

NETWORK = """g (float[1, 4, 8, 8] x) => (float[1, 5] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, filters, bias) r = Relu(c) s = Add(r, x)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s) f = Flatten(p) y = MatMul(f, w)
}"""


@pytest.mark.parametrize(
    ("activations", "weights", "opset"),
    [("QInt16", "QInt8", 21), ("QUInt16", "QUInt8", 21), ("QUInt16", "QInt8", 19), ("QInt16", "QInt16", 21)],
)
def test_products_run_on_the_codes_and_agree_with_onnx_runtime(tmp_path, activations, weights, opset):
    model = parsed(NETWORK, opset, filters=normal(4, 4, 3, 3), bias=normal(4), w=normal(64, 5))
    path = quantised(model, tmp_path, activations, weights, extra_options={"UseQDQContribOps": opset < 21})
    feeds = {"x": normal(1, 4, 8, 8, seed=9)}
    program = compiled(path, feeds)
    products = [op for op in leaves(program.graph) if op.kind in ("conv", "matmul")]
    assert {op.operands[0].dtype for op in products} == {"i16"}
    fast, strict = (program.run(feeds, strict=strict).outputs["y"] for strict in (False, True))
    assert_close([fast], onnx_runtime(path, feeds), 1e-4)  # a few of the 65,536 codes
    np.testing.assert_array_equal(fast, strict)
