"""Quantised checkpoints, packed here one field at a time from known codes."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import npusim
from npusim.frontends.checkpoint import open_checkpoint
from tests.llm.checkpoints import TOKENS, assert_close, config_of, forward, random_weights, save

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def compressed(**codes):
    weights = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, **codes}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    settings = {"format": "pack-quantized", "config_groups": groups, "ignore": ["re:.*head"]}
    return {"quant_method": "compressed-tensors", **settings}


CASES = {
    "gptq": GPTQ,
    "gptq symmetric": GPTQ | {"sym": True},
    "gptq v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq 8 bits": GPTQ | {"bits": 8},
    "gptq 2 bits": GPTQ | {"bits": 2},
    "gptq per channel": GPTQ | {"group_size": -1},
    "gptq ragged and reordered": GPTQ | {"desc_act": True, "group_size": 40},
    "awq": AWQ,
    "compressed": compressed(),
    "compressed asymmetric": compressed(symmetric=False),
    "compressed 8 bits": compressed(num_bits=8, strategy="channel", group_size=None),
    "compressed reordered": compressed(actorder="group"),
}


def words(fields, bits, order=None):
    """Packs the last axis into int32, lowest field first."""
    width = 32 // bits
    packed = np.zeros((len(fields), fields.shape[1] // width), np.int64)
    for place, field in enumerate(order or range(width)):
        packed |= (fields[:, field::width] % 2**bits) << bits * place
    return packed.astype(np.uint32).view(np.int32)


def packed_linear(shape, settings, rng):
    """The tensors of one linear, and the weights that they stand for."""
    (n, k), method = shape, settings["quant_method"]
    own = settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings
    bits, size = own.get("bits") or own["num_bits"], max(own["group_size"] or 0, 0) or k
    group = np.arange(k) // size
    if own.get("desc_act") or own.get("actorder"):
        group = rng.permutation(group)
    codes, zeros = rng.integers(2**bits, size=(n, k)), rng.integers(2**bits, size=(n, group.max() + 1))
    if own.get("sym") or own.get("symmetric"):
        zeros[:] = 2 ** (bits - 1)
    scales = rng.uniform(0.1, 0.4, zeros.shape) / 2**bits
    scales = scales.astype(ml_dtypes.bfloat16 if method == "compressed-tensors" else np.float16)
    if method == "gptq":
        stored = words(zeros.T, bits)
        if settings.get("checkpoint_format") != "gptq_v2":
            stored -= words(np.ones_like(zeros.T), bits)  # from whole words, as GPTQModel does
        tensors = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T}
        tensors |= {"g_idx": group.astype(np.int32), "bias": np.zeros(n, np.float16)}
    elif method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {
            "qweight": words(codes.T, 4, order),
            "qzeros": words(zeros.T, 4, order),
            "scales": scales.T,
        }
    else:
        tensors = {
            "weight_packed": words(codes, bits),
            "weight_scale": scales,
            "weight_shape": np.array(shape),
        }
        if not own["symmetric"]:
            tensors["weight_zero_point"] = words(zeros.T, bits).T
        if own.get("actorder"):
            tensors["weight_g_idx"] = group.astype(np.int32)
    return tensors, (codes - zeros[:, group]) * scales.astype(np.float64)[:, group]


def packed_checkpoint(folder, settings, label=None):
    dtype = "bfloat16" if "config_groups" in settings else "float16"
    config, rng = config_of(quantization_config=label or settings, dtype=dtype), np.random.default_rng(2)
    weights, stored = random_weights(config), {}
    for name, values in weights.items():
        if name.endswith("_proj.weight"):
            tensors, weights[name] = packed_linear(values.shape, settings, rng)
            stored |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
        else:
            stored[name] = weights[name] = values.astype(dtype)
    return save(folder, config, stored), config, weights


@pytest.mark.parametrize("case", CASES)
def test_codes_and_scales_arrive_unchanged(case, tmp_path):
    folder, config, weights = packed_checkpoint(tmp_path, CASES[case])
    module = open_checkpoint(folder).modules["model.layers.1.mlp.down_proj"]
    columns = module.order.array() if module.order else slice(None)
    expected = weights["model.layers.1.mlp.down_proj.weight"][:, columns]
    for rows in (slice(None), slice(3, 21), slice(50, 7, -3)):
        np.testing.assert_array_equal(module.weight.read(rows).dequantise(), expected[rows])

    llm = npusim.llm.load(folder)
    assert_close(llm.logits(TOKENS), forward(config, weights, TOKENS))
    from_config = npusim.llm.estimate(folder, prompt_tokens=8, new_tokens=1)
    assert from_config.prefill.weight_bytes == llm.estimate(8, 1).prefill.weight_bytes


def test_a_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    folder, *_ = packed_checkpoint(tmp_path, GPTQ)
    name, tensors = "model.layers.0.mlp.up_proj", load_file(folder / "model.safetensors")
    tensors[f"{name}.qzeros"][:] = 0x7777776F
    save_file(tensors, folder / "model.safetensors")
    points = open_checkpoint(folder).modules[name].weight.read().unpacked_zeros()
    assert points[:8, 0].tolist() == [0, 8, 8, 8, 8, 8, 8, 8]


@pytest.mark.parametrize("block", [None, [48, 32]], ids=str)
def test_fp8_with_a_scale_for_each_block_or_for_the_tensor(block, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    config, rng = config_of(quantization_config=settings), np.random.default_rng(0)
    weights = random_weights(config)
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        (n, k), (rows, columns) = weights[name].shape, block or weights[name].shape
        scales = rng.uniform(0.005, 0.02, (-(-n // rows), k // columns)).astype(np.float32)
        stored[name] = (weights[name] * 100).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales.reshape(())
        weights[name] = stored[name].astype(np.float32) * np.kron(scales, np.ones((rows, columns)))[:n]
    llm = npusim.llm.load(save(tmp_path, config, stored))
    assert_close(llm.logits(TOKENS), forward(config, weights, TOKENS))
    report = llm.estimate(8, 1).prefill
    assert (
        report.weight_bytes
        == npusim.llm.estimate(tmp_path, prompt_tokens=8, new_tokens=1).prefill.weight_bytes
    )
    assert any("--activations" in change for change in report.changes)


def test_gptq_settings_in_a_file_of_their_own(tmp_path):
    folder, config, weights = packed_checkpoint(tmp_path, GPTQ)
    del config["quantization_config"]
    (save(folder, config) / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": false}')
    assert_close(npusim.llm.load(folder).logits(TOKENS), forward(config, weights, TOKENS))


def test_a_mislabelled_gptq_version_is_refused(tmp_path):
    symmetric = GPTQ | {"sym": True}
    folder, *_ = packed_checkpoint(tmp_path, symmetric | {"checkpoint_format": "gptq_v2"}, label=symmetric)
    with pytest.raises(npusim.NpusimError, match="set checkpoint_format to 'gptq_v2'"):
        npusim.llm.load(folder)


@pytest.mark.parametrize(
    ("label", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"group_size": 16}, "q_proj.scales"),
        (AWQ | {"version": "gemv"}, "version"),
        (compressed(type="float"), "type"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ],
)
def test_other_quantisations_are_refused_by_name(label, named, tmp_path):
    folder, *_ = packed_checkpoint(tmp_path, GPTQ, label)
    with pytest.raises(npusim.NpusimError, match=named):
        npusim.llm.load(folder)
