"""Writes a checkpoint as GGUF with the `gguf` package, laid out as llama.cpp's converter does it."""

import json

import gguf
import numpy as np


def interleaved(rows, heads):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(
    path, architecture, config, weights, kind=gguf.GGMLQuantizationType.F32, extra=lambda writer: None
):
    """Gives the weights as the file holds them, under the names and in the order of the checkpoint."""
    writer, layers = gguf.GGUFWriter(path, architecture), config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(layers)
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config.get("head_dim"):
        writer.add_key_length(config["head_dim"])
    writer.add_rope_freq_base(config.get("rope_theta", 1e4))
    extra(writer)
    names = gguf.get_tensor_name_map(
        next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), layers
    )
    held = {}
    for name, values in weights.items():
        own = kind if values.ndim > 1 and name.split(".")[-2] not in ("gate", "router") else type(kind).F32
        data = gguf.quantize(values, own)
        held[name] = gguf.dequantize(data, own)
        if (
            architecture in ("llama", "granite", "granitemoe", "smollm3")
            and (role := name.split(".")[-2]) in heads
        ):
            data = interleaved(data, heads[role])
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")) or name, data, raw_dtype=own
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def add_byte_pairs(writer, tokenizer, pre):
    """Adds the tokenizer in a `tokenizer.json`."""
    described = json.loads(tokenizer.read_text(encoding="utf-8"))
    special = {token["content"]: token["id"] for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in described["model"]["merges"]])


def random_blocks(kind, rows, length, rng):
    """Any bytes are a block, as long as its floats are finite."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(4 * rows * length // count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        usable = (np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(axis=1)
    return blocks[usable][: rows * length // count].reshape(rows, -1)
