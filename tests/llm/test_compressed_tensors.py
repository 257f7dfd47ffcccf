"""Checkpoints that the compressed-tensors library has written, against its own dequantised weights."""

import numpy as np
import pytest

import npusim
from npusim.frontends.checkpoint import open_checkpoint
from tests.llm.checkpoints import TOKENS, assert_close
from tests.llm.test_transformers import random_model, their_logits

pytestmark = pytest.mark.models

ENCODINGS = {
    "W2A16": "int2:g128", "W3A16": "int3:g128", "W5A16": "int5:g128", "W6A16": "int6:g128",
    "W4A16_ASYM": "int4:g128:asym", "W3A16_ASYM": "int3:g128:asym", "W8A8": "int8", "FP8": "fp8",
    "FP8_DYNAMIC": "fp8", "FP8_BLOCK": "fp8:g128", "MXFP4A16": "mxfp4", "MXFP8A16": "mxfp8", "NVFP4A16": "nvfp4",
}  # fmt: skip


def calibrate(module):
    """Sets a linear's scales from its extremes, and gives the weights that they leave."""
    import torch
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, codes = module.weight.data, module.quantization_scheme.weights
    down, across = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(down, -1, across, weight.shape[1] // across)
    whole = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), codes, whole)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape).to(torch.float32)
    module.weight_zero_point.data = zeros.reshape(module.weight_scale.shape)
    return fake_quantize(
        weight, module.weight_scale, module.weight_zero_point, codes, global_scale=whole
    ).detach()


@pytest.mark.parametrize("preset", ENCODINGS)
def test_a_preset_arrives_with_the_values_of_the_library(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )

    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
    model, plain = (random_model("llama", sizes) for _ in range(2))
    scheme = preset_name_to_scheme(preset.removesuffix("_ASYM"), ["Linear"])
    scheme.weights.symmetric = not preset.endswith("_ASYM")
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    linears = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    for name, module in linears.items():
        plain.get_submodule(name).weight.data = calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    modules = open_checkpoint(tmp_path).modules
    for name in linears:
        assert str(modules[name].weight.type.format) == ENCODINGS[preset]
        values = modules[name].weight.dequantise().array()
        np.testing.assert_array_equal(values, plain.get_submodule(name).weight.data)
    assert_close(npusim.llm.load(tmp_path).logits(TOKENS), their_logits(plain, TOKENS))
