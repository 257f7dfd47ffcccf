"""A decoder's attention, with its caches."""

from npusim.frontends.checkpoint.blocks import Blocks
from npusim.frontends.checkpoint.positions import Rope
from npusim.ir import F32, Value
from npusim.ops.idioms import sliced
from npusim.quant import Format

_LATENT_EPSILON = 1e-6  # whatever the config says


class Attention:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.b, self.config = blocks, blocks.b, blocks.config
        self.caches: dict[str, Value] = {}
        self.mask = [blocks.alibi()] if self.config.alibi else []
        self.ropes = [self._rope(layer) for layer in range(self.config.num_hidden_layers)]
        self.angles = {rope: blocks.rotary_angles(rope) for rope in dict.fromkeys(self.ropes) if rope}

    def __call__(self, x: Value, block: str, layer: int) -> Value:
        b = self.b
        mixed = (self._latent if self.config.kv_lora_rank else self._plain)(x, block, layer)
        with b.at(f"{block}.merge", [block]):
            shape = (*x.shape[:2], mixed.shape[1] * mixed.shape[3])
            merged = b.reshape(b.transpose(mixed, perm=(0, 2, 1, 3)), shape=shape)
        return self.blocks.linear(merged, f"{block}.o_proj")

    def _plain(self, x: Value, block: str, layer: int) -> Value:
        config = self.config
        projected = self.blocks.projections(x, block, config.family.qkv, config.qkv_widths)
        q, k, v = (self._heads(part, block, role, layer) for part, role in zip(projected, "qkv"))
        return self._mixed(
            q, self._cached(k, f"{block}.k_cache"), self._cached(v, f"{block}.v_cache"), block, layer
        )

    def _latent(self, x: Value, block: str, layer: int) -> Value:
        """All heads share one cache of latent vectors, each followed by the part of its key that RoPE turns."""
        b, blocks, config = self.b, self.blocks, self.config
        plain, turned, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank or 0
        if config.q_lora_rank:
            low = blocks.norm(
                blocks.linear(x, f"{block}.q_a_proj"), f"{block}.q_a_layernorm", _LATENT_EPSILON
            )
        q = (
            blocks.linear(low, f"{block}.q_b_proj")
            if config.q_lora_rank
            else blocks.linear(x, f"{block}.q_proj")
        )
        kv = blocks.linear(x, f"{block}.kv_a_proj_with_mqa")
        with b.at(f"{block}.k_heads", [block]):
            kv = b.reshape(kv, shape=(*x.shape[:2], 1, rank + turned))
            latent = blocks.norm(sliced(b, kv, -1, 0, rank), f"{block}.kv_a_layernorm", _LATENT_EPSILON)
            key = b.concat(latent, self._turned(sliced(b, kv, -1, rank, turned), block, "k", layer), axis=-1)
            keys = self._cached(b.transpose(key, perm=(0, 2, 1, 3)), f"{block}.kv_cache")
            keys = b.convert(keys, F32) if keys.type.quantised else keys
        with b.at(f"{block}.q_heads", [block]):
            q = b.reshape(q, shape=(*x.shape[:2], config.num_attention_heads, plain + turned))
            parts = (
                sliced(b, q, -1, 0, plain),
                self._turned(sliced(b, q, -1, plain, turned), block, "q", layer),
            )
            unturned, rotated = (b.transpose(part, perm=(0, 2, 1, 3)) for part in parts)
            with b.at(f"{block}.k_b_proj", [f"{block}.kv_b_proj"]):
                absorbed = b.matmul(unturned, blocks.weight(f"{block}.k_b_proj"))
            mixed = self._mixed(
                b.concat(absorbed, rotated, axis=-1), keys, sliced(b, keys, -1, 0, rank), block, layer
            )
        with b.at(f"{block}.v_b_proj", [f"{block}.kv_b_proj"]):
            return b.matmul(mixed, blocks.weight(f"{block}.v_b_proj"), transpose_b=True)

    def _mixed(self, q: Value, keys: Value, values: Value, block: str, layer: int) -> Value:
        b, config = self.b, self.config
        with b.at(block):
            mixed = b.attention(
                q, keys, values, *self.mask,
                scale=config.attention_scale(layer),
                causal=True,
                window=config.window(layer),
                softcap=config.attn_logit_softcapping or 0.0,
                raw=config.family.gpt_oss,
            )  # fmt: skip
        if not config.family.gpt_oss:
            return mixed
        # A sink is one more score, without a value. It joins the total before the sums are divided by it.
        with b.at(f"{block}.sinks", [block]):
            size, sinks = values.shape[3], self.blocks.vector(f"{block}.sinks", (q.shape[1], 1, 1))
            peak, total = (sliced(b, mixed, -1, size + place, 1) for place in range(2))
            return b.div(sliced(b, mixed, -1, 0, size), b.add(total, b.exp(b.sub(sinks, peak))))

    def _heads(self, x: Value, block: str, role: str, layer: int) -> Value:
        """Queries, keys or values as `[batch, heads, tokens, size]`."""
        b, size = self.b, self.config.head_size
        with b.at(f"{block}.{role}_heads", [block]):
            x = b.reshape(x, shape=(*x.shape[:2], x.shape[2] // size, size))
            if role != "v" and self.config.family.head_norms:
                x = self.blocks.norm(x, f"{block}.{role}_norm")
            return b.transpose(x if role == "v" else self._turned(x, block, role, layer), perm=(0, 2, 1, 3))

    def _rope(self, layer: int) -> Rope | None:
        config = self.config
        local = config.local_rope_parameters if config.window(layer) else None
        return (local or config.rope_parameters) if config.rotates(layer) else None

    def _turned(self, x: Value, block: str, role: str, layer: int) -> Value:
        if (rope := self.ropes[layer]) is None:
            return x
        with self.b.at(f"{block}.{role}_rope", [block]):
            return self.b.rope(x, *self.angles[rope], interleaved=self.config.rope_interleave)

    def _cached(self, new: Value, name: str) -> Value:
        b, element = self.b, self.blocks.step.cache
        cache = b.input(name, new.type.with_axis(2, self.blocks.context).shape, element)
        with b.at(f"{name}.update", [name]):
            new = b.quantize(new, format=element) if isinstance(element, Format) else b.convert(new, element)
            self.caches[name] = b.update(cache, new, axis=2)
        return self.caches[name]
