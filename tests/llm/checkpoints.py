"""Small random checkpoints, and a plain NumPy forward pass that shares nothing with npusim."""

import json

import numpy as np
from safetensors.numpy import save_file

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}
TOKENS = np.random.default_rng(1).integers(3, 97, 21).tolist()


def config_of(family="llama", **settings):
    return {"model_type": family, **SIZES, **settings}


def random_weights(config, seed=0):
    rng, family = np.random.default_rng(seed), config["model_type"]
    hidden, inner, vocabulary = (config[f"{name}_size"] for name in ("hidden", "intermediate", "vocab"))
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    packed = {"baichuan": "W_pack", "phi3": "qkv_proj"}.get(family)
    qkv = {packed: queries + 2 * keys} if packed else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    gate_up = {"gate_up_proj": 2 * inner} if family == "phi3" else {"gate_proj": inner, "up_proj": inner}

    layer = {f"self_attn.{name}.weight": (width, hidden) for name, width in qkv.items()}
    layer |= {f"mlp.{name}.weight": (width, hidden) for name, width in gate_up.items()}
    layer |= {"self_attn.o_proj.weight": (hidden, queries), "mlp.down_proj.weight": (hidden, inner)}
    layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    if family == "qwen2":
        layer |= {f"self_attn.{name}.bias": (width,) for name, width in qkv.items()}
    if family == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config.get("tie_word_embeddings", family == "minicpm"):
        shapes["lm_head.weight"] = (vocabulary, hidden)

    def draw(shape):
        values = rng.standard_normal(shape, np.float32)
        return values / np.float32(shape[1] ** 0.5) if len(shape) == 2 else 1 + values / 4

    return {name: draw(shape) for name, shape in shapes.items()}


def save(folder, config, weights=None):
    """Without `weights` it saves the config alone."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file(
            {name: np.ascontiguousarray(x) for name, x in weights.items()}, folder / "model.safetensors"
        )
    return folder


def random_checkpoint(folder, family="llama", **settings):
    config = config_of(family, **settings)
    weights = random_weights(config)
    return save(folder, config, weights), config, weights


def alibi_slopes(heads):
    power = 2 ** int(np.log2(heads))
    slopes = [2 ** (-8 * i / power) for i in range(1, power + 1)]
    return np.array(slopes + [2 ** (-8 * i / (2 * power)) for i in range(1, 2 * power, 2)][: heads - power])


def forward(config, weights, ids):
    """The logits of each token, in float64."""
    w = {name: x.astype(np.float64) for name, x in weights.items()}
    family, layers, heads = config["model_type"], config["num_hidden_layers"], config["num_attention_heads"]
    hidden, groups = config["hidden_size"], config["num_key_value_heads"]
    size, places = config.get("head_dim") or hidden // heads, np.arange(len(ids))
    alibi = family == "baichuan" and hidden == 5120
    depth = config["scale_depth"] / layers**0.5 if family == "minicpm" else 1

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def linears(x, block, *names):
        present = [f"{block}.{name}" for name in names if f"{block}.{name}.weight" in w]
        return np.hstack([x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0) for name in present])

    def turn(x):
        angles = places[:, None, None] / config.get("rope_theta", 1e4) ** (np.arange(0, size, 2) / size)
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    behind = places[:, None] - places
    bias = np.where((behind >= 0) & (behind < (config.get("sliding_window") or len(ids))), 0, -np.inf)
    if alibi:
        bias = bias - alibi_slopes(heads)[:, None, None] * behind
    x = w["model.embed_tokens.weight"][ids] * config.get("scale_emb", 1)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        block, y = f"{layer}.self_attn", norm(x, f"{layer}.input_layernorm")
        qkv = linears(y, block, "W_pack", "qkv_proj", "q_proj", "k_proj", "v_proj")
        q, k, v = np.split(qkv.reshape(len(ids), -1, size), [heads, heads + groups], axis=1)
        if family == "qwen3":
            q, k = norm(q, f"{block}.q_norm"), norm(k, f"{block}.k_norm")
        if not alibi:
            q, k = turn(q), turn(k)
        k, v = (np.repeat(shared, heads // groups, axis=1) for shared in (k, v))
        scores = np.exp(np.einsum("thd,shd->hts", q, k) / size**0.5 + bias)
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        x = x + depth * linears(mixed.reshape(len(ids), -1), block, "o_proj")
        block, y = f"{layer}.mlp", norm(x, f"{layer}.post_attention_layernorm")
        gate, up = np.split(linears(y, block, "gate_up_proj", "gate_proj", "up_proj"), 2, axis=1)
        x = x + depth * linears(gate / (1 + np.exp(-gate)) * up, block, "down_proj")
    head = w.get("lm_head.weight", w["model.embed_tokens.weight"])
    if family == "baichuan" and config["vocab_size"] == 125696:
        head = head / np.linalg.norm(head, axis=1, keepdims=True)
    return norm(x, "model.norm") * config.get("dim_model_base", hidden) / hidden @ head.T


def assert_close(logits, expected, share=1e-4):
    """Within a share of the largest logit."""
    assert logits.shape == expected.shape
    assert np.abs(logits - expected).max() <= share * np.abs(expected).max()
