"""GGUF's names for settings and tensors, as those of transformers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from npusim.errors import suggest
from npusim.frontends.checkpoint.families import FAMILIES
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import require


class Architecture(NamedTuple):
    family: str
    interleaved: bool = (
        False  # llama.cpp's converter reorders queries and keys, so that RoPE turns neighbours
    )
    tensors: Mapping[str, str] = {}


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),
    "granite": Architecture("granite", interleaved=True),
    "granitemoe": Architecture("granitemoe", interleaved=True),
    "smollm3": Architecture("smollm3", interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3moe": Architecture("qwen3_moe"),
    "gpt-oss": Architecture("gpt_oss"),
    "phi3": Architecture("phi3", tensors={"ffn_up": "mlp.gate_up_proj"}),
    "gemma2": Architecture("gemma2", tensors=_GEMMA),
    "gemma3": Architecture("gemma3_text", tensors=_GEMMA),
}

TENSORS = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "^output": "lm_head", "^blk": "model.layers",
    "attn_norm": "input_layernorm", "(ffn|post_attention)_norm": "post_attention_layernorm",
    "attn_([qk]_norm)": r"self_attn.\1", "attn_(qkv|[qkv])": r"self_attn.\1_proj", "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_(gate|up|down)": r"mlp.\1_proj", "ffn_(gate|up|down)_exps": r"mlp.experts.\1_proj",
    "ffn_(gate|up|down)_shexp": r"mlp.shared_expert.\1_proj",
}  # fmt: skip

_SETTINGS = {
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size", "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta", "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts", "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier", "logit_scale": "logits_scaling",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}  # fmt: skip
_ROPE = {
    "type": "rope_type",
    "factor": "factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_NEVER = 2**24  # a context at which LongRoPE would change its frequencies
_WIDE_GEMMAS = {
    ("gemma2", 46),
    ("gemma3_text", 62),
}  # the 27B models scale scores by the width over the heads


def architecture(metadata: Mapping[str, Any]) -> Architecture:
    name = str(metadata.get("general.architecture"))
    require(
        name in ARCHITECTURES, f"the architecture {name!r} is not implemented; {suggest('', ARCHITECTURES)}"
    )
    return ARCHITECTURES[name]


def written_config(metadata: Mapping[str, Any], tensors: CheckpointTensors) -> dict[str, Any]:
    """The config.json of the model. What a file does not state follows from its tensors, as in llama.cpp."""
    prefix, family = f"{metadata['general.architecture']}.", architecture(metadata).family
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    config = {ours: own[theirs] for theirs, ours in _SETTINGS.items() if theirs in own}
    family = "mixtral" if family == "llama" and config.get("num_experts") else family
    heads, hidden = config.get("num_attention_heads", 1), config.get("hidden_size", 1)
    require(type(heads) is type(hidden) is int and heads > 0, "it needs one width and one number of heads")
    size = config.setdefault("head_dim", hidden // heads)
    config.setdefault("num_key_value_heads", heads)
    config.setdefault("rope_theta", 10000.0)
    implied = {
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors,
        "mlp_bias": "model.layers.0.mlp.down_proj.bias" in tensors,
        "norm_topk_prob": family != "qwen2_moe",
        "partial_rotary_factor": own.get("rope.dimension_count", size) / size,
        "query_pre_attn_scalar": hidden // heads
        if (family, own.get("block_count")) in _WIDE_GEMMAS
        else size,
    }
    config |= {key: value for key, value in implied.items() if key in FAMILIES[family].settings}
    return config | {
        "model_type": family,
        "vocab_size": tensors["model.embed_tokens.weight"].type.shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "rope_scaling": _rope(own, tensors, family),
    }


def _rope(own: Mapping[str, Any], tensors: CheckpointTensors, family: str) -> dict[str, Any]:
    def factors(name: str) -> Any:
        return tensors.take(f"{name}.weight", tensors[f"{name}.weight"].type.shape).array().tolist()

    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, as a divisor for each frequency
        both = dict.fromkeys(["short_factor", "long_factor"], factors("rope_freqs"))
        return {
            "rope_type": "longrope",
            "attention_factor": 1,
            "original_max_position_embeddings": _NEVER,
            **both,
        }
    if "rope_factors_long.weight" in tensors:
        both = {f"{length}_factor": factors(f"rope_factors_{length}") for length in ("short", "long")}
        return {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor"), **both}
    stated = {ours: own[key] for theirs, ours in _ROPE.items() if (key := f"rope.scaling.{theirs}") in own}
    scaled = stated.get("rope_type", "none") != "none"
    return (FAMILIES[family].settings.get("rope_parameters") or {}) | stated if scaled else {}
