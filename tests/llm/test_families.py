"""Each family against a plain forward pass, and decoding against prefill."""

from itertools import pairwise

import numpy as np
import pytest

import npusim
from npusim.ops.samples import sample_inputs
from npusim.quant import parse_scheme, quantise
from tests.llm.checkpoints import TOKENS, assert_close, forward, random_checkpoint

SMALL_HEADS = {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": 8}
CASES = {
    "llama": ("llama", {"rope_theta": 5e5, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "minicpm": ("minicpm", {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}),
    "phi3": ("phi3", {}),
    "baichuan": ("baichuan", {"num_key_value_heads": 4}),
    "baichuan2": ("baichuan", {"num_key_value_heads": 4, "vocab_size": 125696, "hidden_size": 16}),
    "baichuan-13b": ("baichuan", {"hidden_size": 5120, "intermediate_size": 32, **SMALL_HEADS}),
}


def in_pieces(llm, sizes):
    session, starts = llm.session(len(TOKENS)), np.cumsum([0, *sizes])
    return np.concatenate([session.feed(TOKENS[a:b], all_logits=True) for a, b in pairwise(starts)])


@pytest.mark.parametrize("case", CASES)
def test_family_agrees_with_a_plain_forward_pass(case, tmp_path):
    family, settings = CASES[case]
    folder, config, weights = random_checkpoint(tmp_path, family, **settings)
    llm = npusim.llm.load(folder)
    logits = llm.logits(TOKENS)
    assert_close(logits, forward(config, weights, TOKENS))
    np.testing.assert_array_equal(in_pieces(llm, [1] * len(TOKENS)), logits)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int4:g32", "activations": "int8"},
        {"weights": "int4:g16:asym", "kv_cache": "fp16"},
        {"weights": "int8", "activations": "int8", "kv_cache": "int8"},
        {"weights": "mxfp4", "activations": "mxfp8", "kv_cache": "int4:g8"},
        {"amp": "bf16", "set": {"policy.key_block": 8}},
        {"target": "intel-npu3720", "weights": "int4:g32:ipex"},
    ],
    ids=str,
)
def test_decoding_gives_the_bits_of_a_prefill(options, tiny):
    llm = npusim.llm.load(tiny[0], **options)
    whole = llm.logits(TOKENS)
    np.testing.assert_array_equal(in_pieces(llm, [1] * len(TOKENS)), whole)
    np.testing.assert_array_equal(in_pieces(llm, [7, 1, 1, 12]), whole)
    np.testing.assert_array_equal(llm.session(len(TOKENS)).feed(TOKENS), whole[-1:])


@pytest.mark.parametrize(
    ("kv_cache", "bits"), [("fp16", 11), ("bf16", 8), ("int8", 7), ("fp8", 5), ("int4", 3)]
)
def test_a_narrow_cache_loses_about_its_precision(kv_cache, bits, tiny):
    folder, config, weights = tiny
    expected = forward(config, weights, TOKENS)
    error = np.abs(npusim.llm.load(folder, kv_cache=kv_cache).logits(TOKENS) - expected).max()
    assert 2.0 ** -(bits + 4) < error / np.abs(expected).max() < 2.0 ** -(bits - 3)


@pytest.mark.parametrize("tied", [False, True])
def test_weights_are_quantised_by_module_name(tied, tmp_path):
    folder, config, weights = random_checkpoint(tmp_path, tie_word_embeddings=tied)
    for name, values in weights.items():
        if values.ndim == 2 and (tied or "embed_tokens" not in name):
            scheme = parse_scheme("int8" if "down_proj" in name else "int4:g32")
            weights[name] = quantise(values, scheme.format).dequantise()
    llm = npusim.llm.load(folder, weights={"*": "int4:g32", "down_proj": "int8"})
    assert_close(llm.logits(TOKENS), forward(config, weights, TOKENS))


def test_a_checkpoint_loads_as_a_graph(tiny):
    folder, config, weights = tiny
    graph = npusim.load(folder, shapes={"input_ids": (2, 10)})
    ids = np.array(TOKENS[:20], np.int32).reshape(2, 10)
    caches = {name: np.zeros(graph.inputs[name].type.capacity, np.float32) for name in graph.states}
    logits = npusim.compile(graph).run({"input_ids": ids, **caches}).outputs["logits"]
    assert_close(logits, np.stack([forward(config, weights, row) for row in ids]))


@pytest.mark.parametrize(("options", "share"), [({}, 1e-4), ({"target": "intel-npu3720"}, 1e-2)], ids=str)
def test_dynamic_rope_raises_its_base_past_the_stated_length(options, share, tmp_path):
    scaling = {"rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": 4}
    folder, config, weights = random_checkpoint(tmp_path, **scaling)
    program = npusim.compile(npusim.load(folder, shapes={"tokens": 12}), **options)
    inputs = sample_inputs(program.graph) | {"input_ids": np.array([TOKENS[:12]], np.int32)}
    expected = forward(config | {"rope_theta": 1e4 * 5 ** (16 / 14)}, weights, TOKENS[:12])
    assert_close(program.run(inputs).outputs["logits"][0], expected, share)
    llm = npusim.llm.load(folder, **options)
    assert_close(llm.logits(TOKENS[:12]), expected, share)
    assert_close(llm.logits(TOKENS[:4]), forward(config, weights, TOKENS[:4]), share)


def test_alibi_in_fp16_is_as_precise_late_in_a_context_as_early(tmp_path):
    settings = {"hidden_size": 5120, "intermediate_size": 8, "num_hidden_layers": 1, **SMALL_HEADS}
    folder, config, weights = random_checkpoint(tmp_path, "baichuan", **settings)
    ids = np.random.default_rng(0).integers(3, 97, 500)
    logits = npusim.llm.load(folder, "intel-npu3720").logits(ids)
    errors = np.abs(logits - forward(config, weights, ids))
    assert errors[-50:].mean() < 2 * errors[:50].mean()
