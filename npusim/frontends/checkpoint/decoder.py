"""The one decoder that serves every family, as a graph whose ops are named after the checkpoint's modules."""

from collections.abc import Mapping

from npusim.frontends.checkpoint.attention import Attention
from npusim.frontends.checkpoint.blocks import Blocks
from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.mixture import mixture
from npusim.frontends.checkpoint.modules import Module
from npusim.frontends.checkpoint.slots import EMBEDDING, HEAD, POSITIONS
from npusim.frontends.checkpoint.step import Step
from npusim.ir import F32, I32, Graph, Value, require
from npusim.ops.idioms import size_of


def decoder_graph(config: Config, modules: Mapping[str, Module], step: Step) -> Graph:
    """From `input_ids` to `logits`, with each layer's keys and values as states."""
    require(step.tokens <= step.context, f"{step.tokens} tokens do not fit a context of {step.context}")
    return _Decoder(config, modules, step).build()


class _Decoder(Blocks):
    def __init__(self, config: Config, modules: Mapping[str, Module], step: Step) -> None:
        super().__init__(config, modules, step)
        self.ids = self.b.input("input_ids", (step.batch, self.tokens), I32)
        self.attention = Attention(self)
        self.routing: dict[str, Value] = {}

    def build(self) -> Graph:
        b, config, caches = self.b, self.config, self.attention.caches
        tied = HEAD not in self.modules
        head = self.weight(EMBEDDING if tied else HEAD)
        table = head if tied else self.weight(EMBEDDING)
        with b.at(EMBEDDING):
            x = self.scaled(b.convert(b.gather(table, self.ids), F32), config.embedding_scale)
        if POSITIONS in self.modules:
            with b.at(POSITIONS):
                places = b.reshape(self.positions(), shape=(self.tokens,))
                x = b.add(x, b.convert(b.gather(self.weight(POSITIONS), places), F32))
        for index in range(config.num_hidden_layers):
            x = self.layer(x, index)
        outputs = {"logits": self.logits(x, head), **(self.routing if self.step.routing else {})}
        outputs |= {f"{name}.next": cache for name, cache in caches.items()}
        return b.build(outputs, {name: f"{name}.next" for name in caches})

    def layer(self, x: Value, index: int) -> Value:
        layer, gemma = f"model.layers.{index}", self.config.family.gemma
        y = self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", index)
        if gemma:
            y = self.norm(y, f"{layer}.post_attention_layernorm")
        x = self.residual(x, y, f"{layer}.self_attn")
        before = "pre_feedforward" if gemma else "post_attention"
        y = self.norm(x, f"{layer}.{before}_layernorm")
        if self.config.has_experts(index):
            y, self.routing[f"{layer}.mlp.gate"] = mixture(self, y, f"{layer}.mlp")
        else:
            y = self.mlp(y, f"{layer}.mlp", self.config.intermediate_size)
        if gemma:
            y = self.norm(y, f"{layer}.post_feedforward_layernorm")
        return self.residual(x, y, f"{layer}.mlp")

    def logits(self, x: Value, head: Value) -> Value:
        b, cap = self.b, self.config.final_logit_softcapping
        if not self.step.all_logits and self.step.tokens > 1:
            with b.at("model.last_token"):
                x = b.gather(x, b.reshape(b.sub(size_of(b, self.tokens), 1), shape=(1,)), axis=1)
        x = self.norm(x, "model.norm")
        with b.at(f"{HEAD}.scale", [HEAD]):
            x = self.linear(self.scaled(x, self.config.head_scale), HEAD, head)
            return b.mul(b.tanh(b.div(x, cap)), cap) if cap else x

    def residual(self, x: Value, y: Value, block: str) -> Value:
        with self.b.at(f"{block}.residual", [block]):
            return self.b.add(x, self.scaled(y, self.config.residual_scale))
