"""Weights in ONNX's small floats and 2-bit integers, against the reference evaluator and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import npusim

K, N = 256, 96
X = np.random.default_rng(0).standard_normal((3, K), np.float32)


def model_of(nodes, opset=25, **constants):
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (3, size))
        for name, size in (("x", K), ("y", N))
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "linear", ends[:1], ends[1:], tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10 if opset < 23 else onnx.IR_VERSION)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("codes", "scales", "block", "format"),
    [
        (ml_dtypes.float8_e4m3fn, (), 0, "fp8"),
        (ml_dtypes.float8_e5m2, (N,), 0, "fp8_e5m2"),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32, "mxfp8"),
        (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, 32, "mxfp4"),
        (ml_dtypes.float4_e2m1fn, np.float32, 16, "fp4:g16"),
        (ml_dtypes.int2, np.float32, 64, "int2:g64"),
        (ml_dtypes.uint2, (N,), 0, "int2:asym"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_dequantised_weights_stay_packed(codes, scales, block, format, external, tmp_path):
    rng = np.random.default_rng(1)
    shape, dtype = ((K // block, N), scales) if block else (scales, np.float32)
    constants = {
        "w": rng.uniform(-2, 2, (K, N)).astype(codes),
        "s": np.array(rng.uniform(0.1, 9, shape)).astype(dtype),
    }
    if "asym" in format:
        constants["z"] = rng.integers(4, size=shape).astype(codes)
    attributes = {"axis": int(not block), "block_size": block, "output_dtype": TensorProto.FLOAT}
    nodes = [helper.make_node("DequantizeLinear", list(constants), ["d"], **attributes)]
    model = model_of([*nodes, helper.make_node("MatMul", ["x", "d"], ["y"])], **constants)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": X})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external, size_threshold=0)
    program = npusim.compile(npusim.load(tmp_path / "model.onnx"))
    assert [str(x.type.element) for x in program.graph.constants] == [format]
    np.testing.assert_allclose(
        program.run({"x": X}).outputs["y"], expected, atol=1e-5 * np.abs(expected).max()
    )


def test_only_their_values_may_be_read():
    nodes = [helper.make_node("CastLike", ["x", "w"], ["y"])]
    with pytest.raises(
        npusim.NpusimError, match="float8_e4m3fn, which only DequantizeLinear and Cast may read"
    ):
        npusim.load(model_of(nodes, w=np.zeros(1, ml_dtypes.float8_e4m3fn)))


@pytest.mark.parametrize("zeros", [False, True])
def test_matmul_nbits_with_2_bits(zeros):
    rng = np.random.default_rng(2)
    constants = {"w": rng.integers(256, size=(N, 8, 8), dtype=np.uint8), "s": rng.random((N, 8), np.float32)}
    if zeros:
        constants["z"] = rng.integers(256, size=(N, 2), dtype=np.uint8)
    sizes = {"K": K, "N": N, "bits": 2, "block_size": 32}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)
    model = model_of([node], 21, **constants)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    result = npusim.compile(npusim.load(model)).run({"x": X})
    np.testing.assert_allclose(result.outputs["y"], expected, atol=1e-4)
    assert result.report.weight_bytes == sum(array.nbytes for array in constants.values())
