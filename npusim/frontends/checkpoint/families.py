"""How each family of decoders differs from the plainest one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    settings: Mapping[str, Any]  # the keys of config.json that it adds or gives its own default
    lacking: Mapping[str, Any] = field(default_factory=dict)  # keys that we lack, and their idle values
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if they are stored as one matrix
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    qkv_bias: bool = False
    head_norms: bool = False  # each head's queries and keys are normalised
    gemma: bool = False  # norms follow each block too, gammas are stored less 1, and embeddings are scaled up
    window_period: int = 1  # a sliding window applies to every so many layers


_MISTRAL = Family(
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": None}
)
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}

FAMILIES = {
    "llama": Family({"attention_bias": False, "mlp_bias": False}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family(_QWEN, qkv_bias=True),
    "qwen3": Family({**_QWEN, "head_dim": 128, "attention_bias": False}, head_norms=True),
    "minicpm": Family(
        {
            "tie_word_embeddings": True,
            "attention_bias": False,
            "scale_emb": 1,
            "scale_depth": 1,
            "dim_model_base": 1,
        },
        lacking={"num_experts": 0, "sparse_config": None},
    ),
    "phi3": Family(
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        qkv=("qkv_proj",),
        gate_up=("gate_up_proj",),
    ),
    "baichuan": Family({"max_position_embeddings": 4096, "model_max_length": None}, qkv=("W_pack",)),
    "gemma2": Family(
        {
            "tie_word_embeddings": True,
            "max_position_embeddings": 8192,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window": 4096,
            "layer_types": None,
        },
        lacking={"use_bidirectional_attention": False},
        gemma=True,
        window_period=2,
    ),
}
