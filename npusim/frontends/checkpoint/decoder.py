"""The one decoder that serves every family, as a graph whose ops are named after the checkpoint's modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.modules import EMBEDDING, HEAD, Module
from npusim.frontends.checkpoint.positions import alibi_slopes
from npusim.frontends.checkpoint.stored import by_rows
from npusim.ir import F32, I32, Builder, DType, Extent, Graph, Shape, TensorType, Value, require
from npusim.ops.idioms import size_of, sliced
from npusim.quant import Format


@dataclass(frozen=True)
class Step:
    """What one run takes: up to `tokens` new tokens, which end a context of up to `context`.

    Both are extents of the graph, except that a single token is a plain size, so that no target pads it.
    """

    tokens: int
    context: int
    batch: int = 1
    cache: DType | Format = F32
    all_logits: bool = False  # if not, the head runs for the last token alone
    dtype: DType = F32  # what lowering will make it compute in; the graph itself is float32

    def extents(self, tokens: int, context: int) -> dict[str, int]:
        return {"tokens": tokens, "context": context} if self.tokens > 1 else {"context": context}


def decoder_graph(config: Config, modules: Mapping[str, Module], step: Step) -> Graph:
    """From `input_ids` to `logits`, with each layer's keys and values as states."""
    require(step.tokens <= step.context, f"{step.tokens} tokens do not fit a context of {step.context}")
    return _Decoder(config, modules, step).build()


class _Decoder:
    def __init__(self, config: Config, modules: Mapping[str, Module], step: Step) -> None:
        self.config, self.modules, self.step, self.b = config, modules, step, Builder()
        self.tokens = Extent(step.tokens, "tokens") if step.tokens > 1 else 1
        self.context = Extent(step.context, "context")
        self.caches: dict[str, Value] = {}
        self.ids = self.b.input("input_ids", (step.batch, self.tokens), I32)
        self.mask = [self.alibi()] if config.alibi else []
        self.angles = [] if config.alibi else self.rotary_angles()

    def build(self) -> Graph:
        b, config = self.b, self.config
        tied = HEAD not in self.modules
        head = self.weight(EMBEDDING if tied else HEAD)
        table = head if tied else self.weight(EMBEDDING)
        with b.at(EMBEDDING):
            x = self.scaled(b.convert(b.gather(table, self.ids), F32), config.embedding_scale)
        for index in range(config.num_hidden_layers):
            x = self.layer(x, index)
        outputs = {"logits": self.logits(x, head)}
        outputs |= {f"{name}.next": cache for name, cache in self.caches.items()}
        return b.build(outputs, {name: f"{name}.next" for name in self.caches})

    def layer(self, x: Value, index: int) -> Value:
        layer, gemma = f"model.layers.{index}", self.config.family.gemma
        y = self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", index)
        if gemma:
            y = self.norm(y, f"{layer}.post_attention_layernorm")
        x = self.residual(x, y, f"{layer}.self_attn")
        before = "pre_feedforward" if gemma else "post_attention"
        y = self.mlp(self.norm(x, f"{layer}.{before}_layernorm"), f"{layer}.mlp")
        if gemma:
            y = self.norm(y, f"{layer}.post_feedforward_layernorm")
        return self.residual(x, y, f"{layer}.mlp")

    def attention(self, x: Value, block: str, index: int) -> Value:
        b, config = self.b, self.config
        projected = self.projections(x, block, config.family.qkv, config.qkv_widths)
        q, k, v = (self.heads(part, block, role) for part, role in zip(projected, "qkv"))
        keys, values = self.cached(k, f"{block}.k_cache"), self.cached(v, f"{block}.v_cache")
        with b.at(block):
            mixed = b.attention(
                q, keys, values, *self.mask,
                scale=(config.query_pre_attn_scalar or config.head_size) ** -0.5,
                causal=True,
                window=config.window(index),
                softcap=config.attn_logit_softcapping or 0.0,
            )  # fmt: skip
        with b.at(f"{block}.merge", [block]):
            merged = b.reshape(b.transpose(mixed, perm=(0, 2, 1, 3)), shape=projected[0].shape)
        return self.linear(merged, f"{block}.o_proj")

    def heads(self, x: Value, block: str, role: str) -> Value:
        """Queries, keys or values as `[batch, heads, tokens, size]`."""
        b, size = self.b, self.config.head_size
        with b.at(f"{block}.{role}_heads", [block]):
            x = b.reshape(x, shape=(*x.shape[:2], x.shape[2] // size, size))
            if role != "v" and self.config.family.head_norms:
                x = self.norm(x, f"{block}.{role}_norm")
            if role != "v" and self.angles:
                with b.at(f"{block}.{role}_rope", [block]):
                    x = b.rope(x, *self.angles)
            return b.transpose(x, perm=(0, 2, 1, 3))

    def cached(self, new: Value, name: str) -> Value:
        b, element = self.b, self.step.cache
        cache = b.input(name, new.type.with_axis(2, self.context).shape, element)
        with b.at(f"{name}.update", [name]):
            new = b.quantize(new, format=element) if isinstance(element, Format) else b.convert(new, element)
            self.caches[name] = b.update(cache, new, axis=2)
        return self.caches[name]

    def mlp(self, x: Value, block: str) -> Value:
        b, config = self.b, self.config
        gate, up = self.projections(x, block, config.family.gate_up, (config.intermediate_size,) * 2)
        activation = config.hidden_activation or config.hidden_act
        with b.at(f"{block}.act_fn"):
            if activation in ("silu", "swish"):
                gated = b.swiglu(gate, up)
            else:
                gated = b.mul(b.gelu(gate, approximate=activation == "gelu_pytorch_tanh"), up)
        return self.linear(gated, f"{block}.down_proj")

    def logits(self, x: Value, head: Value) -> Value:
        b, cap = self.b, self.config.final_logit_softcapping
        if not self.step.all_logits and self.step.tokens > 1:
            with b.at("model.last_token"):
                x = b.gather(x, b.reshape(b.sub(size_of(b, self.tokens), 1), shape=(1,)), axis=1)
        x = self.norm(x, "model.norm")
        with b.at(f"{HEAD}.scale", [HEAD]):
            x = self.linear(self.scaled(x, self.config.head_scale), HEAD, head)
            return b.mul(b.tanh(b.div(x, cap)), cap) if cap else x

    def projections(self, x: Value, block: str, names: tuple[str, ...], widths: Shape) -> list[Value]:
        """The results of several linears on one input, which a family may store as one."""
        results = [self.linear(x, f"{block}.{name}") for name in names]
        if len(names) > 1:
            return results
        with self.b.at(f"{block}.split", [block]):
            starts = accumulate(widths, initial=0)
            return [sliced(self.b, results[0], -1, start, width) for start, width in zip(starts, widths)]

    def linear(self, x: Value, name: str, weight: Value | None = None) -> Value:
        b, module = self.b, self.modules.get(name)
        if module and module.order:
            with b.at(f"{name}.order", [name]):
                x = b.gather(x, b.constant(module.order, f"{name}.order"), axis=-1)
        with b.at(name):
            y = b.matmul(x, weight or self.weight(name), transpose_b=True)
        if module and module.bias:
            with b.at(f"{name}.add_bias", [name]):
                y = b.add(y, b.constant(module.bias.cast(F32), f"{name}.bias"))
        return y

    def norm(self, x: Value, name: str) -> Value:
        gamma = self.b.constant(self.modules[name].weight.cast(F32), f"{name}.weight")
        with self.b.at(name):
            return self.b.rms_norm(x, gamma, epsilon=self.config.rms_norm_eps)

    def residual(self, x: Value, y: Value, block: str) -> Value:
        with self.b.at(f"{block}.residual", [block]):
            return self.b.add(x, self.scaled(y, self.config.residual_scale))

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.b.mul(x, factor)

    def weight(self, name: str) -> Value:
        return self.b.constant(self.modules[name].weight, f"{name}.weight")

    def rotary_angles(self) -> list[Value]:
        """The cosines and sines for the new tokens. They are looked up, since fp16 cannot hold the angles."""
        b, config, rope = self.b, self.config, self.config.rope_parameters
        capacity, pairs = self.step.context, config.rotary_pairs
        if rope.rope_type == "dynamic" and capacity > config.max_position_embeddings and self.step.tokens > 1:
            return self.dynamic_angles()
        long = rope.switch is not None and capacity > rope.switch
        type = TensorType((capacity * (1 + long), pairs), F32)

        def table(turn: np.ufunc) -> Value:
            make = partial(rope.table, turn, pairs, capacity, config.max_position_embeddings)
            return b.constant(by_rows(type, make), f"model.rotary_emb.{turn.__name__}")

        with b.at("model.rotary_emb"):
            rows = self.positions()
            if long:
                rows = b.select(b.lt(rope.switch, size_of(b, self.context)), b.add(rows, capacity), rows)
            return [b.gather(table(turn), rows) for turn in (np.cos, np.sin)]

    def dynamic_angles(self) -> list[Value]:
        """Every new token turns by the frequencies of the whole context's length, so no table has their angles.

        They need float32, so the host computes them for a model that runs in a narrower type.
        """
        b, config = self.b, self.config
        make = partial(
            config.rope_parameters.dynamic_frequencies, config.rotary_pairs, config.max_position_embeddings
        )
        table = by_rows(TensorType((self.step.context, config.rotary_pairs), F32), make)

        def wide(kind: str, *operands: Value, **attrs: object) -> Value:
            return b.emit(kind, operands, attrs, host=self.step.dtype is not F32).result

        with b.at("model.rotary_emb"):
            last = b.sub(size_of(b, self.context), 1)
            places = b.reshape(self.positions(), shape=(self.tokens, 1, 1))
            frequencies = wide("gather", b.constant(table, "model.rotary_emb.inv_freq"), last)
            angles = wide("mul", wide("cast", places, to=F32), frequencies)
            return [wide(turn, angles) for turn in ("cos", "sin")]

    def alibi(self) -> Value:
        """Each head's slope times the key's distance, as `[heads, tokens, context]`.

        Softmax could not tell that from the key's position, but fp16 would blur the nearest keys of a late token.
        """
        b, heads = self.b, self.config.num_attention_heads
        slopes = b.constant(alibi_slopes(heads).reshape(heads, 1, 1), "model.alibi.slopes")
        with b.at("model.alibi"):
            return b.mul(slopes, b.cast(b.sub(b.iota(size=self.context), self.positions()), to=F32))

    def positions(self) -> Value:
        """Where the new tokens stand, as a column."""
        b = self.b
        first = b.sub(size_of(b, self.context), size_of(b, self.tokens))
        return b.reshape(b.add(b.iota(size=self.tokens), first), shape=(self.tokens, 1))
