"""MoE and QMoE, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import npusim

EXPERTS, HIDDEN, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}


def check(op, constants, **attributes):
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.standard_normal((2, 3, HIDDEN), np.float32),
        "r": rng.standard_normal((6, EXPERTS), np.float32),
    }
    names = ["" if array is None else f"c{index}" for index, array in enumerate(constants)]
    node = helper.make_node(op, [*inputs, *names], ["y"], domain="com.microsoft", k=2, **attributes)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()]
    tensors = [numpy_helper.from_array(array, name) for name, array in zip(names, constants) if name]
    graph = helper.make_graph(
        [node], op, ends, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)], tensors
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    program = npusim.compile(npusim.load(model))
    assert sum(op.kind == "indexed_matmul" for op in program.graph.ops) == 2
    np.testing.assert_allclose(program.run(inputs).outputs["y"], expected, atol=1e-4 * np.abs(expected).max())


def floats(*shape):
    return np.random.default_rng(shape).standard_normal((EXPERTS, *shape), np.float32) / 8


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu"},
        {"activation_type": "gelu", "normalize_routing_weights": 1},
        {"activation_type": "silu"},
        {**SWIGLU, "swiglu_limit": 1.0, "normalize_routing_weights": 1},
    ],
    ids=lambda attributes: attributes["activation_type"],
)
def test_float_experts(attributes):
    wide = INNER * (2 if "swiglu_fusion" in attributes else 1)
    check("MoE", [floats(wide, HIDDEN), floats(wide), floats(HIDDEN, INNER), floats(HIDDEN)], **attributes)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 0, False), (8, 0, False), (4, 16, False), (4, 16, True)]
)
def test_quantised_experts(bits, block, zeros):
    rng, constants, points = np.random.default_rng(1), [], []
    for n, k in ((2 * INNER, HIDDEN), (HIDDEN, INNER)):
        codes = rng.integers(256, size=(EXPERTS, n, k * bits // 8), dtype=np.uint8)
        constants += [codes, np.abs(floats(n, k // block) if block else floats(n)) * 4 / 2**bits, floats(n)]
        points += [rng.integers(256, size=(EXPERTS, n, k // block // 2), dtype=np.uint8)] if zeros else []
    sizes = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    check("QMoE", [*constants, None, None, None, *points], **SWIGLU, **sizes, normalize_routing_weights=1)
