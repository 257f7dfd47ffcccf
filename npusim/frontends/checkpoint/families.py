"""How each family of decoders differs from the plainest one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npusim.frontends.checkpoint.config import Config


@dataclass(frozen=True)
class Family:
    settings: Mapping[str, Any]  # the keys of config.json that it adds or gives its own default
    lacking: Mapping[str, Any] = field(default_factory=dict)  # keys that we lack, and their idle values
    keys: Mapping[str, str] = field(default_factory=dict)  # its own names for settings, and ours
    tensors: Mapping[str, str] = field(default_factory=dict)  # patterns in its tensors' names, and ours
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if they are stored as one matrix
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    slides: Callable[["Config", int], bool] = lambda config, layer: True  # unless `layer_types` says
    head_norms: bool = False  # each head's queries and keys are normalised
    gemma: bool = False  # norms follow each block too, gammas are stored less 1, and embeddings are scaled up
    gpt2: bool = False  # learned positions, layer norms, an MLP without a gate, and linears stored transposed
    gpt_oss: bool = False  # attention has sinks; routers and experts have biases, and a clamped activation


def _sizes(vocabulary: int, hidden: int, inner: int | None, layers: int, heads: int) -> dict[str, Any]:
    """Defaults, which the text part of a multimodal config leaves out."""
    keys = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(keys, (vocabulary, hidden, inner, layers, heads)))


def _experts(count: int, chosen: int, **more: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, **more}


def _every_other(config: "Config", layer: int) -> bool:
    return layer % 2 == 0


_LOCAL = {"num_local_experts": "num_experts"}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_WINDOWED = Family(
    {**_sizes(32000, 4096, 14336, 32, 32), **_MISTRAL, "sliding_window": 4096, "layer_types": None}
)
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_LATE_WINDOWS = Family(
    {**_QWEN, "num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    slides=lambda config, layer: layer >= config.max_window_layers,
)
_QWEN_MOE = {**_QWEN, "decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False}
_GRANITE = dict.fromkeys(
    ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"], 1
)
_GEMMA = Family(
    {
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
    },
    lacking={"use_bidirectional_attention": False},
    gemma=True,
)
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _like(family: Family, settings: Mapping[str, Any], **changes: Any) -> Family:
    return replace(family, settings={**family.settings, **settings}, **changes)


FAMILIES = {
    "llama": Family({**_sizes(32000, 4096, 11008, 32, 32), **_BIASES}),
    "mistral": _WINDOWED,
    "ministral": _WINDOWED,
    "mixtral": Family(
        {**_MISTRAL, **_experts(8, 2), "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        keys=_LOCAL,
        tensors={
            "block_sparse_moe": "mlp",
            r"\bw1\b": "gate_proj",
            r"\bw3\b": "up_proj",
            r"\bw2\b": "down_proj",
        },
    ),
    "qwen2": _like(_LATE_WINDOWS, {"qkv_bias": True}),
    "qwen3": _like(_LATE_WINDOWS, {"head_dim": 128, "attention_bias": False}, head_norms=True),
    "qwen2_moe": _like(
        _LATE_WINDOWS,
        {
            **_QWEN_MOE,
            **_experts(60, 4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632),
            "num_key_value_heads": 16,
            "qkv_bias": True,
        },
        slides=lambda config, layer: layer % 2 == 0 and layer < config.max_window_layers,
    ),
    "qwen3_moe": Family(
        {
            **_QWEN_MOE,
            **_experts(128, 8, moe_intermediate_size=768),
            "num_key_value_heads": 4,
            "attention_bias": False,
        },
        keys=_LOCAL,
        head_norms=True,
    ),
    "granite": Family({**_BIASES, **_GRANITE}),
    "granitemoe": Family(
        {**_GRANITE, **_experts(8, 2), "attention_bias": False},
        keys=_LOCAL,
        tensors={
            "block_sparse_moe": "mlp",
            "input_linear.weight": "experts.gate_up_proj",
            "output_linear.weight": "experts.down_proj",
            r"router(\.layer)?": "gate",
        },
    ),
    "gpt_oss": Family(
        {
            **_MISTRAL,
            **_experts(128, 4, swiglu_alpha=1.702, swiglu_limit=7.0),
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": _GPT_OSS_ROPE,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": None,
        },
        keys=_LOCAL,
        tensors={"router": "gate"},
        slides=_every_other,
        gpt_oss=True,
    ),
    "deepseek_v3": Family(
        {
            **_experts(256, 8, moe_intermediate_size=2048, n_shared_experts=1, first_k_dense_replace=3),
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "rope_interleave": True,
            "attention_bias": False,
            "max_position_embeddings": 4096,
            "num_nextn_predict_layers": 1,
        },
        keys={**_LOCAL, "n_routed_experts": "num_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    ),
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
    "gemma2": _like(
        _GEMMA,
        {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        slides=_every_other,
    ),
    "gemma3_text": _like(
        _GEMMA,
        {
            **_sizes(262208, 2304, 9216, 26, 8),
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "local_rope_parameters": None,
            "sliding_window_pattern": 6,
            "final_logit_softcapping": None,
        },
        slides=lambda config, layer: (layer + 1) % config.sliding_window_pattern > 0,
        head_norms=True,
    ),
    "smollm3": Family(
        {
            **_QWEN,
            **_BIASES,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "sliding_window": None,
            "layer_types": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        slides=lambda config, layer: not config.rotates(layer),
    ),
    "gpt2": Family(
        {
            **_sizes(50257, 768, None, 12, 12),
            **dict.fromkeys(
                ["tie_word_embeddings", "attention_bias", "mlp_bias", "scale_attn_weights"], True
            ),
            "max_position_embeddings": 1024,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "scale_attn_by_inverse_layer_idx": False,
        },
        lacking={"add_cross_attention": False},
        keys={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        tensors={
            r"^(transformer\.)?(?=wte|wpe|h\.|ln_f)": "model.",
            "wte": "embed_tokens",
            "wpe": "embed_positions",
            r"\.h\.": ".layers.",
            "ln_f": "norm",
            "ln_1": "input_layernorm",
            "ln_2": "post_attention_layernorm",
            r"\.attn\.": ".self_attn.",
            "attn.c_proj": "attn.o_proj",
            "mlp.c_proj": "mlp.down_proj",
        },
        qkv=("c_attn",),
        gate_up=("c_fc",),
        gpt2=True,
    ),
}  # fmt: skip
