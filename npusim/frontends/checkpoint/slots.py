"""The modules that a config calls for, by name and shape."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from npusim.frontends.checkpoint.config import Config
from npusim.ir import Shape

EMBEDDING, POSITIONS, HEAD = "model.embed_tokens", "model.embed_positions", "lm_head"


class Slot(NamedTuple):
    name: str
    kind: Literal["embedding", "norm", "linear", "router", "experts", "vector"]
    """A vector is a bare tensor, and experts are a stack of linears."""
    shape: Shape
    biased: bool = False


def slots(config: Config) -> Iterator[Slot]:
    """Every module that has weights. A tied head has none of its own."""
    family, hidden = config.family, config.hidden_size
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if family.gemma else [])]
    yield Slot(EMBEDDING, "embedding", (config.vocab_size, hidden))
    if family.gpt2:
        yield Slot(POSITIONS, "embedding", (config.max_position_embeddings, hidden))
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        yield from (Slot(f"{layer}.{norm}_layernorm", "norm", (hidden,), family.gpt2) for norm in norms)
        yield from (_latent_attention if config.kv_lora_rank else _attention)(config, f"{layer}.self_attn")
        if config.has_experts(index):
            yield from _experts(config, f"{layer}.mlp")
        else:
            yield from _mlp(config, f"{layer}.mlp", config.intermediate_size)
    yield Slot("model.norm", "norm", (hidden,), family.gpt2)
    if not config.tie_word_embeddings:
        yield Slot(HEAD, "linear", (config.vocab_size, hidden))


def routers(config: Config) -> list[str]:
    layers = filter(config.has_experts, range(config.num_hidden_layers))
    return [f"model.layers.{layer}.mlp.gate" for layer in layers]


def _linears(block: str, names: tuple[str, ...], widths: Shape, inputs: int, biased: bool) -> Iterator[Slot]:
    for name, width in zip(names, widths if len(names) > 1 else [sum(widths)]):
        yield Slot(f"{block}.{name}", "linear", (width, inputs), biased)


def _attention(config: Config, block: str) -> Iterator[Slot]:
    family, hidden, biased = config.family, config.hidden_size, config.attention_bias
    if family.head_norms:
        yield from (Slot(f"{block}.{norm}_norm", "norm", (config.head_size,)) for norm in "qk")
    if family.gpt_oss:
        yield Slot(f"{block}.sinks", "vector", (config.num_attention_heads,))
    yield from _linears(block, family.qkv, config.qkv_widths, hidden, biased or config.qkv_bias)
    yield Slot(f"{block}.o_proj", "linear", (hidden, config.qkv_widths[0]), biased)


def _latent_attention(config: Config, block: str) -> Iterator[Slot]:
    hidden, heads, biased = config.hidden_size, config.num_attention_heads, config.attention_bias
    plain, turned, latent = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank or 0
    if rank := config.q_lora_rank:
        yield Slot(f"{block}.q_a_proj", "linear", (rank, hidden), biased)
        yield Slot(f"{block}.q_a_layernorm", "norm", (rank,))
    yield Slot(f"{block}.{'q_b' if rank else 'q'}_proj", "linear", (heads * (plain + turned), rank or hidden))
    yield Slot(f"{block}.kv_a_proj_with_mqa", "linear", (latent + turned, hidden), biased)
    yield Slot(f"{block}.kv_a_layernorm", "norm", (latent,))
    yield Slot(f"{block}.kv_b_proj", "linear", (heads * (plain + config.v_head_dim), latent))
    yield Slot(f"{block}.o_proj", "linear", (hidden, heads * config.v_head_dim), biased)


def _mlp(config: Config, block: str, inner: int) -> Iterator[Slot]:
    widths = (inner,) * (1 if config.family.gpt2 else 2)
    yield from _linears(block, config.family.gate_up, widths, config.hidden_size, config.mlp_bias)
    yield Slot(f"{block}.down_proj", "linear", (config.hidden_size, inner), config.mlp_bias)


def _experts(config: Config, block: str) -> Iterator[Slot]:
    count, hidden, inner, biased = (
        config.num_experts,
        config.hidden_size,
        config.expert_size,
        config.family.gpt_oss,
    )
    yield Slot(f"{block}.gate", "router", (count, hidden), biased)
    if config.n_group:
        yield Slot(f"{block}.gate.e_score_correction_bias", "vector", (count,))
    for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
        yield Slot(f"{block}.experts.{name}_proj", "experts", (count, *shape), biased)
    for name, width in config.shared_experts.items():
        yield from _mlp(config, f"{block}.{name}", width)
    if config.shared_expert_intermediate_size:
        yield Slot(f"{block}.shared_expert_gate", "router", (1, hidden))
