"""MiniLM, as our passes and as ONNX Runtime's own tools lower it."""

import numpy as np
import onnx
import pytest

import npusim
from npusim.testing import assert_verified
from npusim.verify import verify

pytestmark = pytest.mark.models
SHAPES = {"sequence_length": 24}


@pytest.fixture(scope="module")
def path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def optimised(model):
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    return optimize_by_fusion(model, "bert", 12, 384).model


def int4(model):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=False)
    quantiser.process()
    return quantiser.model.model


def fp16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model)


@pytest.mark.parametrize("weights", ["int4:g32", "int8", "int4:g128:asym"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_every_kernel_is_within_its_bound(path, weights, activations):
    verdict = assert_verified(npusim.load(path, SHAPES), weights=weights, activations=activations)
    assert verdict.stages[-1].name == "kernel" and len(verdict.losses) == 36


@pytest.mark.parametrize("tools", [[optimised], [int4], [fp16], [optimised, int4, fp16]])
def test_onnx_runtimes_tools_raise_no_alarm(path, tools):
    model = onnx.load(path)
    for tool in tools:
        model = tool(model)
    verdict = assert_verified(npusim.load(path, SHAPES), npusim.load(model, SHAPES))
    assert bool(verdict.losses) == (tools != [optimised]) and not verdict.notes


def test_one_wrong_scale_is_found_behind_all_three(path):
    model = fp16(int4(optimised(onnx.load(path))))
    node = [node for node in model.graph.node if node.op_type == "Attention"][4]
    node.attribute.append(onnx.helper.make_attribute("scale", 1.01 / np.sqrt(32)))
    fault = verify(npusim.load(path, SHAPES), npusim.load(model, SHAPES), with_cycles=False).fault
    assert fault.op == node.name and "/encoder/layer.4/attention/self/Softmax" in fault.sources
