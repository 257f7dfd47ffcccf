"""A decoder's config.json. A key counts where the family's own code reads it, and is named where it does not."""

import re
from math import log, sqrt
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from npusim.errors import NpusimError, suggest
from npusim.frontends.checkpoint.families import FAMILIES, Family
from npusim.frontends.checkpoint.positions import Positive, Rope, Size
from npusim.ir import BF16, F16, F32, DType, require
from npusim.limits import MAX_LAYERS

Activation = Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"]
Count = Annotated[int, Meta(ge=0, le=2**16)]
Tokens = int | list[int] | None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """Fields have the names of config.json, and default to what leaves the plainest decoder."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    max_position_embeddings: Size = 2048
    rope_parameters: Rope = msgspec.field(default_factory=Rope)
    tie_word_embeddings: bool = False
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    eos_token_id: Tokens = None
    quantization_config: dict[str, Any] | None = None
    ignored: tuple[str, ...] = ()  # the keys that look as if they might change the logits, but do not

    # The rest count only in a family that lists them.
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    hidden_activation: Activation | None = None
    model_max_length: Size | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    sliding_window: Annotated[int, Meta(ge=0, le=2**24)] | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    scale_emb: Positive = 1.0
    scale_depth: Positive | None = None
    dim_model_base: Positive | None = None
    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = None
    logits_scaling: Positive = 1.0
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    sliding_window_pattern: Size = 1
    local_rope_parameters: Rope | None = None  # for layers with a window
    no_rope_layers: tuple[int, ...] | None = None
    no_rope_layer_interval: Size | None = None
    rope_interleave: bool = False

    # Experts
    num_experts: Count = 0
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None
    first_k_dense_replace: Count = 0
    shared_expert_intermediate_size: Size | None = None
    n_shared_experts: Count = 0
    n_group: Size | None = None
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0
    swiglu_alpha: Positive = 1.0
    swiglu_limit: Positive = 1.0
    num_nextn_predict_layers: Count = 0

    # Latent attention
    kv_lora_rank: Size | None = None
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size = 1
    qk_rope_head_dim: Size = 2
    v_head_dim: Size = 1

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        shared = self.key_heads * self.head_size
        return self.num_attention_heads * self.head_size, shared, shared

    @property
    def rotary_pairs(self) -> int:
        return self.rotated // 2

    @property
    def rotated(self) -> int:
        return (
            self.qk_rope_head_dim if self.kv_lora_rank else int(self.head_size * self.partial_rotary_factor)
        )

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def shared_experts(self) -> dict[str, int]:
        """The name and the width of the MLP that every token takes beside its experts, if there is one."""
        if self.shared_expert_intermediate_size:
            return {"shared_expert": self.shared_expert_intermediate_size}
        return {"shared_experts": self.n_shared_experts * self.expert_size} if self.n_shared_experts else {}

    @property
    def stored_dtype(self) -> DType:
        return {"float16": F16, "bfloat16": BF16}.get(self.dtype or "", F32)

    @property
    def longest_context(self) -> int:
        """The number of positions that the model was made for."""
        return self.rope_parameters.reach(self.model_max_length or self.max_position_embeddings)

    # Baichuan's configs name neither the generation nor the position scheme, so its sizes have to tell.
    @property
    def alibi(self) -> bool:
        return self.model_type == "baichuan" and self.hidden_size == 5120

    @property
    def normalised_head(self) -> bool:
        return self.model_type == "baichuan" and self.vocab_size == 125696

    @property
    def embedding_scale(self) -> float:
        return sqrt(self.hidden_size) if self.family.gemma else self.scale_emb * self.embedding_multiplier

    @property
    def residual_scale(self) -> float:
        return (
            self.scale_depth / sqrt(self.num_hidden_layers) if self.scale_depth else self.residual_multiplier
        )

    @property
    def head_scale(self) -> float:
        return self.dim_model_base / self.hidden_size if self.dim_model_base else 1 / self.logits_scaling

    def attention_scale(self, layer: int) -> float:
        if self.kv_lora_rank:
            rope = self.rope_parameters
            stretch = 1 + 0.1 * rope.mscale_all_dim * log(max(rope.factor or 1, 1))
            return stretch**2 / sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)
        size = self.query_pre_attn_scalar or self.head_size if self.scale_attn_weights else 1
        return (self.attention_multiplier or float(size**-0.5)) / (
            1 + layer * self.scale_attn_by_inverse_layer_idx
        )

    def has_experts(self, layer: int) -> bool:
        dense = layer < self.first_k_dense_replace or layer in (self.mlp_only_layers or ())
        return self.num_experts > 0 and not dense and (layer + 1) % self.decoder_sparse_step == 0

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is not None:
            return bool(self.no_rope_layers[layer])  # despite its name, 1 stands for RoPE
        if self.no_rope_layer_interval:
            return (layer + 1) % self.no_rope_layer_interval > 0
        return not (self.alibi or self.family.gpt2)

    def window(self, layer: int) -> int:
        """How many keys a query of this layer sees, or 0 for all."""
        if self.layer_types is not None:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = self.family.slides(self, layer)
        return (self.sliding_window or 0) if slides and self.use_sliding_window else 0


_FIELDS = Config.__struct_fields__
_COMMON = _FIELDS[: _FIELDS.index("ignored")]

# Keys that describe training, sampling or the tool that saved the file, and are not worth a note.
_HARMLESS = re.compile(
    r"""_.* | .*_token_id | .*dropout.* | .*_pdrop | .*_version | unsloth_.* | output_.* | return_dict.*
    | architectures | auto_map | name_or_path | tokenizer_class | transformers\.js_config | is_llama_config
    | initializer_range | pretraining_tp | gradient_checkpointing | z_loss_weight | finetuning_task
    | use_cache | cache_implementation | attn_implementation | chunk_size_feed_forward | torchscript
    | id2label | label2id | problem_type | task_specific_params | prefix | tf_legacy_loss | use_bfloat16
    | is_decoder | sliding_window_size | max_sequence_length | m(ax|in)_length | do_sample | temperature
    | (top|typical)_[kp] | num_(beams|beam_groups|return_sequences) | .*_penalty | .*no_repeat_ngram_size
    | router_.* | summary_.* | n_ctx | reorder_and_upcast_attn | aux_loss_alpha | seq_aux | ep_size
    | early_stopping | remove_invalid_values | .*suppress_tokens""",
    re.VERBOSE,
)

# Settings that every decoder of transformers obeys and that we lack, with the value at which they do nothing.
_LACKING = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": {}}


def parse_config(written: dict[str, Any], where: str) -> Config:
    """Takes the spellings of both transformers 4 and 5."""
    try:
        written = _text_part(written)
        name = _family_name(written)
        family = FAMILIES[name]
        written = {family.keys.get(key, key): value for key, value in written.items()}
        for key, off in (_LACKING | dict(family.lacking)).items():
            require(
                written.get(key) in (None, off), f"the setting {key!r} is not implemented for {name} models"
            )
        settings = _respelled({**family.settings, **written, "model_type": name})
        known = {key: value for key, value in settings.items() if key in _COMMON or key in family.settings}
        ignored = [key for key, value in settings.items() if value and key not in known]
        if known.get("sliding_window") == 0 and known.get("use_sliding_window", True):
            ignored.append("sliding_window")
        config = msgspec.convert(
            known | {"ignored": [x for x in ignored if not _HARMLESS.fullmatch(x)]}, Config
        )
        if "num_key_value_heads" not in written and config.num_attention_heads % config.key_heads:
            config = msgspec.structs.replace(config, num_key_value_heads=None)
        _check_sizes(config)
    except (NpusimError, msgspec.ValidationError) as error:
        raise NpusimError(f"{where}: {error}") from None
    return config


def _text_part(written: dict[str, Any]) -> dict[str, Any]:
    """The decoder of a multimodal model, with what the outer config says of it."""
    if not isinstance(text := written.get("text_config"), dict):
        return written
    shared = "dtype", "torch_dtype", "quantization_config", "eos_token_id", "tie_word_embeddings"
    outer = {key: written[key] for key in shared if written.get(key) is not None}
    return {"model_type": f"{written.get('model_type')}_text", **text, **outer, "architectures": None}


def _family_name(written: dict[str, Any]) -> str:
    classes = msgspec.convert(written.get("architectures") or [], list[str])
    # Early MiniCPM releases name only their class.
    name = str(written.get("model_type") or "".join(classes).removesuffix("ForCausalLM")).lower()
    require(name, "it has no 'model_type', so it is not a model's config")
    require(name in FAMILIES, f"the model_type {name!r} is not implemented; {suggest('', FAMILIES)}")
    require(
        all(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in classes),
        f"'architectures' is {classes}, but only causal language models are implemented",
    )
    return name


def _respelled(settings: dict[str, Any]) -> dict[str, Any]:
    """Moves each setting that has had several places to one."""
    settings["dtype"] = settings.pop("torch_dtype", None) or settings.get("dtype")
    if FAMILIES[settings["model_type"]].gpt2 and isinstance(settings["hidden_size"], int):
        settings["intermediate_size"] = settings["intermediate_size"] or 4 * settings["hidden_size"]
    if settings.get(
        "kv_lora_rank"
    ):  # its heads have sizes of their own, which transformers also saves as these
        settings = {key: value for key, value in settings.items() if key not in ("head_dim", "qk_head_dim")}
    rope = settings.pop("rope_scaling", None) or settings.get("rope_parameters") or {}
    require(isinstance(rope, dict), "'rope_scaling' and 'rope_parameters' must be objects")
    if "local_rope_parameters" in FAMILIES[settings["model_type"]].settings:
        local = rope.get("sliding_attention") or {}
        rope = rope.get("full_attention", rope) or {}
        settings["local_rope_parameters"] = _rope(local, settings.pop("rope_local_base_freq"), settings)
    settings["rope_parameters"] = _rope(rope, settings.pop("rope_theta", None), settings)
    return settings


def _rope(written: Any, base: float | None, settings: dict[str, Any]) -> Rope:
    """What belongs elsewhere goes into `settings`."""
    rope = {
        key: value for key, value in msgspec.convert(written, dict[str, Any]).items() if value is not None
    }
    rope.setdefault("rope_theta", base or 10000.0)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        settings["partial_rotary_factor"] = share
    if settings["model_type"] == "phi3" and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    if trained := settings.pop("original_max_position_embeddings", None):
        rope["original_max_position_embeddings"] = trained
    rope.setdefault("original_max_position_embeddings", settings.get("max_position_embeddings", 2048))
    settings |= {f"rope_scaling.{key}": rope[key] for key in rope if key not in Rope.__struct_fields__}
    try:
        return msgspec.convert(rope, Rope)
    except msgspec.ValidationError as error:
        raise NpusimError(f"this 'rope_scaling' or 'rope_parameters' is not implemented: {error}") from None


def _check_sizes(config: Config) -> None:
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    require(heads % config.key_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads")
    require(
        config.head_dim or config.kv_lora_rank or config.hidden_size % heads == 0,
        "hidden_size must be a multiple of num_attention_heads, unless head_dim is given",
    )
    require(not config.family.gpt2 or config.key_heads == heads, "every head has keys of its own")
    if config.num_experts:
        size, ragged = divmod(config.num_experts, config.n_group or 1)
        require(
            not ragged and size > bool(config.n_group),
            "n_group must cut the experts into groups of 2 or more",
        )
        require(config.topk_group <= (config.n_group or 1), "topk_group cannot exceed n_group")
        require(
            config.num_experts_per_tok <= size * config.topk_group,
            "a token has too few experts to choose from",
        )
    require(
        len(config.no_rope_layers or range(layers)) >= layers, "no_rope_layers needs an entry for each layer"
    )
    rotated = config.rotated
    require(
        config.family.gpt2 or (rotated and rotated % 2 == 0),
        f"RoPE turns pairs, but head_dim leaves it {rotated} elements",
    )
    require(
        config.layer_types is None or len(config.layer_types) == layers,
        f"layer_types needs an entry for each of the {layers} layers",
    )
    rope = config.rope_parameters
    require(rope.rope_type != "dynamic" or rotated > 2, "dynamic RoPE needs more than one pair to turn")
    require(
        rope.rope_type != "longrope" or len(rope.short_factor) == len(rope.long_factor) == rotated // 2,
        f"short_factor and long_factor need {rotated // 2} entries each",
    )
