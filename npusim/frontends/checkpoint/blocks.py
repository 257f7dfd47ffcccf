"""What every part of a decoder's graph is built from: linears, norms, MLPs and the places of its tokens."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import numpy as np

from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.modules import Module
from npusim.frontends.checkpoint.positions import Rope, alibi_slopes
from npusim.frontends.checkpoint.step import Step
from npusim.frontends.checkpoint.stored import by_rows
from npusim.ir import F32, Builder, Extent, Shape, TensorType, Value
from npusim.ops.experts import clamped_swiglu
from npusim.ops.idioms import size_of, sliced


class Blocks:
    def __init__(self, config: Config, modules: Mapping[str, Module], step: Step) -> None:
        self.config, self.modules, self.step, self.b = config, modules, step, Builder()
        self.tokens = Extent(step.tokens, "tokens") if step.tokens > 1 else 1
        self.context = Extent(step.context, "context")

    def mlp(self, x: Value, block: str, inner: int) -> Value:
        widths = (inner,) * (1 if self.config.family.gpt2 else 2)
        projected = self.projections(x, block, self.config.family.gate_up, widths)
        return self.linear(self.activated(block, *projected), f"{block}.down_proj")

    def activated(self, block: str, gate: Value, up: Value | None = None) -> Value:
        b, config = self.b, self.config
        activation = config.hidden_activation or config.hidden_act
        with b.at(f"{block}.act_fn"):
            if up and config.family.gpt_oss:
                return clamped_swiglu(b, gate, up, config.swiglu_alpha, 1, config.swiglu_limit)
            if activation in ("silu", "swish"):
                return b.swiglu(gate, up) if up else b.silu(gate)
            gate = b.gelu(gate, approximate=activation != "gelu")
            return b.mul(gate, up) if up else gate

    def projections(self, x: Value, block: str, names: tuple[str, ...], widths: Shape) -> list[Value]:
        """The results of several linears on one input, which a family may store as one."""
        results = [self.linear(x, f"{block}.{name}") for name in names]
        if len(names) == len(widths):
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

    def norm(self, x: Value, name: str, epsilon: float | None = None) -> Value:
        b, module = self.b, self.modules[name]
        epsilon = self.config.rms_norm_eps if epsilon is None else epsilon
        gamma = b.constant(module.weight.cast(F32), f"{name}.weight")
        with b.at(name):
            if module.bias:
                return b.layer_norm(
                    x, gamma, b.constant(module.bias.cast(F32), f"{name}.bias"), epsilon=epsilon
                )
            return b.rms_norm(x, gamma, epsilon=epsilon)

    def vector(self, name: str, shape: Shape) -> Value:
        return self.b.constant(self.modules[name].weight.cast(F32).reshape(shape), name)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.b.mul(x, factor)

    def weight(self, name: str) -> Value:
        return self.b.constant(self.modules[name].weight, f"{name}.weight")

    def rotary_angles(self, rope: Rope) -> list[Value]:
        """The cosines and sines for the new tokens. They are looked up, since fp16 cannot hold the angles."""
        b, config = self.b, self.config
        capacity, pairs = self.step.context, config.rotary_pairs
        if rope.rope_type == "dynamic" and capacity > config.max_position_embeddings and self.step.tokens > 1:
            return self.dynamic_angles(rope)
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

    def dynamic_angles(self, rope: Rope) -> list[Value]:
        """Every new token turns by the frequencies of the whole context's length, so no table has their angles.

        They need float32, so the host computes them for a model that runs in a narrower type.
        """
        b, config = self.b, self.config
        make = partial(rope.dynamic_frequencies, config.rotary_pairs, config.max_position_embeddings)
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
