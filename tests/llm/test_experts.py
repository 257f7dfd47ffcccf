"""Mixtures of experts: the indexed product, and what a request to one costs."""

import json

import numpy as np
import pytest

import npusim
from npusim.ir import I32, Builder, Extent
from npusim.ops.routing import expected_experts, popularity
from npusim.quant import parse_scheme, quantise
from npusim.verify import verify
from tests.llm.checkpoints import TOKENS, assert_close, config_of, random_weights, save

EXPERTS, N, K, SLOTS = 6, 80, 96, 2
RNG = np.random.default_rng(0)
W = RNG.standard_normal((EXPERTS, N, K), np.float32)
ROUTINGS = {
    "spread": lambda tokens: RNG.integers(EXPERTS, size=(1, tokens, SLOTS)),
    "all to one": lambda tokens: np.full((1, tokens, SLOTS), -1),
}


def product(tokens, slots=SLOTS, weights=W):
    b = Builder()
    x, chosen = b.input("x", (1, tokens, slots, K)), b.input("chosen", (1, tokens, SLOTS), I32)
    return b.build({"y": b.relu(b.indexed_matmul(x, b.constant(weights, "w"), chosen))})


def dense_product(x, **options):
    """Every row with every expert, by `matmul`."""
    b = Builder()
    y = b.relu(b.matmul(b.input("x", x.shape), b.constant(W.reshape(-1, K), "w"), transpose_b=True))
    return (
        npusim.compile(b.build({"y": y}), **options).run({"x": x}).outputs["y"].reshape(*x.shape[:3], -1, N)
    )


@pytest.mark.parametrize(
    "options", [{}, {"weights": "mxfp4"}, {"weights": "int4:g32", "activations": "int8"}], ids=str
)
@pytest.mark.parametrize(
    ("capacity", "tokens", "slots", "routing"),
    [(1, 1, 1, "spread"), (Extent(200, "t"), 170, 1, "spread"), (Extent(200, "t"), 200, SLOTS, "all to one")],
)
def test_each_row_has_the_bits_of_a_product_with_its_expert(options, capacity, tokens, slots, routing):
    x, chosen = (
        RNG.standard_normal((1, tokens, slots, K), np.float32),
        ROUTINGS[routing](tokens).astype(np.int32),
    )
    expected = np.take_along_axis(dense_product(x, **options), chosen[..., None, None], axis=3)[:, :, :, 0]
    program = npusim.compile(product(capacity, slots), set={"scratchpad.bytes": 65536}, **options)
    for strict in (False, True):
        extents = {"t": tokens} if tokens > 1 else None
        result = program.run({"x": x, "chosen": chosen}, strict=strict, extents=extents)
        np.testing.assert_array_equal(result.outputs["y"], expected)
        assert result.report.macs == tokens * SLOTS * N * K


def test_an_expert_that_is_not_there_is_refused():
    inputs = {"x": np.zeros((1, 2, 1, K), np.float32), "chosen": np.full((1, 2, SLOTS), EXPERTS, np.int32)}
    for strict in (False, True):
        with pytest.raises(npusim.NpusimError, match="index 6"):
            npusim.compile(product(2, 1)).run(inputs, strict=strict)


def test_verify_checks_the_experts():
    assert verify(product(5), weights="int4:g32", activations="int8").ok
    quantised = quantise(W, parse_scheme("int8").format)
    assert verify(product(5), product(5, weights=quantised)).ok
    assert not verify(product(5), product(5, weights=W[[0, 1, 2, 3, 5, 4]] * 1.01)).ok


@pytest.mark.parametrize("skew", [0, 0.7, 3])
def test_the_expected_experts_are_those_of_tokens_that_choose_so(skew):
    chances = popularity(32, 4, skew)
    assert chances.sum() == pytest.approx(4) and chances.max() <= 1
    # Points one apart on the line of all chances pick 4 distinct experts, each with its own chance.
    points = np.random.default_rng(0).random((4000, 10, 1)) + np.arange(4)
    used = [len(np.unique(request)) for request in np.searchsorted(chances.cumsum(), points)]
    assert np.mean(used) == pytest.approx(expected_experts(32, 4, skew, 10), rel=0.02)


@pytest.mark.parametrize(("weights", "width"), [(None, 2), ("int4:g128", 0.5 + 2 / 128)])
def test_a_step_of_mixtral_reads_only_its_active_weights(weights, width):
    cost = npusim.llm.estimate("mixtral-8x7b", prompt_tokens=16, new_tokens=2, weights=weights)
    active = 32 * (2 * 4096 * (4096 + 1024) + 2 * 3 * 4096 * 14336) + 32000 * 4096
    assert cost.decode.dram_bytes == pytest.approx(active * width, rel=0.01)
    assert cost.decode.weight_bytes > 46e9 * width


def test_an_estimate_states_its_routing_and_follows_the_skew(cli):
    arguments = ["estimate", "qwen3-30b-a3b:num_hidden_layers=1", "--prompt-tokens", 16, "--weights", "int8"]
    even, skewed = (json.loads(cli(*arguments, *skew, "--json").out) for skew in ([], ["--expert-skew", 1.2]))
    assert even["assumed_routing"]["prefill"] == pytest.approx(128 * (1 - (1 - 8 / 128) ** 16))
    for data in (even, skewed):
        read = sum(op["dram_bytes"] for op in data["prefill"]["ops"] if op["op"] == "indexed_matmul")
        assert read == pytest.approx(data["assumed_routing"]["prefill"] * 3 * 2048 * 768, rel=0.05)
        assert any("distinct experts" in change for change in data["prefill"]["changes"])
    assert skewed["assumed_routing"]["prefill"] < 0.6 * even["assumed_routing"]["prefill"]
    assert "82.4 of 128" in cli(*arguments).out


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    config, rng = config_of("mixtral", num_local_experts=4), np.random.default_rng(1)
    weights = {name: x for name, x in random_weights(config).items() if ".mlp." not in name}
    for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(2)):
        shapes = {f"experts.{e}.w{i}": (64, 96) if i == 2 else (96, 64) for e in range(4) for i in (1, 2, 3)}
        for name, shape in (shapes | {"gate": (4, 64)}).items():
            weights[f"{block}.{name}.weight"] = rng.standard_normal(shape, np.float32) / 8
    return save(tmp_path_factory.mktemp("mixtral"), config, weights)


def test_generate_reports_the_routing_that_happened(mixtral, cli):
    arguments = ["generate", mixtral, "--token-ids", "5,6,7", "--max-new-tokens", 4]
    routing = json.loads(cli(*arguments, "--json").out)["routing"]
    assert [sum(counts) for counts in routing["counts"].values()] == [2 * (3 + 3)] * 2
    assert 2 <= routing["prefill"] <= 4 and "Really used" in cli(*arguments).out


def test_compare_finds_a_mix_among_experts(mixtral):
    sizes = [
        npusim.llm.estimate(mixtral, weights=x, new_tokens=1).prefill.weight_bytes for x in ("int4", "int8")
    ]
    _, int4, int8, mix = npusim.llm.compare(
        mixtral, TOKENS * 3, ["int4", "int8"], budget=sum(sizes) // 2
    ).rows
    assert int4.weight_bytes < mix.weight_bytes <= sum(sizes) // 2
    assert int8.kl_divergence < mix.kl_divergence < int4.kl_divergence
    assert "model.layers.0.mlp.experts.up_proj" in mix.layer_errors


def test_a_router_keeps_its_weights_unless_it_is_named(mixtral):
    def routers(weights):
        graph = npusim.compile(npusim.load(mixtral), weights=weights).graph
        return {str(x.type.element) for x in graph.constants if x.name.endswith("gate.weight")}

    assert (routers("int4"), routers({"*": "int4", "mlp.gate": "int8"})) == ({"f32"}, {"int8"})


@pytest.mark.parametrize("target", ["generic", "intel-npu3720", "tpu-v4"])
def test_a_mixture_runs_strictly_and_verifies(target, mixtral, cli):
    for command in (["run", "--strict"], ["verify"]):
        outcome = cli(*command, mixtral, "--shape", "tokens=5", "--weights", "int8", "--target", target)
        assert outcome.code == 0, outcome.out + outcome.err
    exact, narrow = (npusim.llm.load(mixtral, chip).logits(TOKENS[:3]) for chip in ("generic", target))
    assert_close(narrow, exact, 0.05)


@pytest.mark.parametrize("model", ["gemma-3-1b:num_hidden_layers=6", "gpt-oss-20b:num_hidden_layers=2"])
def test_a_window_bounds_the_cache_of_its_layers(model):
    short, long = (npusim.llm.estimate(model, max_context=size, kv_cache="fp16") for size in (2048, 32768))
    one_full_layer = 2 * 2 * (32768 - 2048) * (256 if "gemma" in model else 8 * 64)
    tables = (32768 - 2048) * 4 * (2 * 256 if "gemma" in model else 64)  # of RoPE
    assert long.memory_bytes - short.memory_bytes == pytest.approx(one_full_layer + tables, rel=0.01)


def test_attention_that_stays_raw_for_its_sinks_is_tiled_over_its_keys():
    b, shapes = Builder(), {"q": (1, 2, 3, 64), "k": (1, 1, 700, 64), "v": (1, 1, 700, 64)}
    sums = b.attention(*(b.input(*each) for each in shapes.items()), scale=0.1, causal=True, raw=True)
    program = npusim.compile(b.build({"y": sums}), set={"scratchpad.bytes": 160 * 1024})
    inputs = {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    fast, strict = (program.run(inputs, strict=strict).outputs["y"] for strict in (False, True))
    assert strict.tobytes() == fast.tobytes()


def test_latent_attention_keeps_one_small_cache():
    graph = npusim.load("deepseek-v3:num_hidden_layers=2", shapes={"tokens": 1, "context": 100})
    assert [graph.inputs[name].type.capacity for name in graph.states] == [(1, 1, 100, 512 + 64)] * 2
