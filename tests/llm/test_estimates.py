"""What a request costs, from a config alone."""

import pytest

from npusim.frontends.checkpoint import open_checkpoint, shipped_shapes
from npusim.llm import estimate, load
from tests.llm.checkpoints import TOKENS

SHAPE = (
    "llama:num_hidden_layers=2,hidden_size=256,num_attention_heads=4,intermediate_size=512,vocab_size=1000"
)
LINEARS, HEAD = 2 * (4 * 256 * 256 + 3 * 256 * 512), 1000 * 256


def linear_macs(report):
    return sum(op.macs for op in report.ops if "attention" not in op.op)


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "tinyllama-1.1b": 1.10, "llama-3.1-8b": 8.03, "qwen3-0.6b": 0.60, "phi-3-mini-3.8b": 3.82,
        "mixtral-8x7b": 46.70, "qwen3-30b-a3b": 30.53, "gpt-oss-20b": 20.91, "gpt-oss-120b": 116.83,
        "deepseek-v3": 671.03, "granite-3.1-1b-a400m": 1.33, "gemma-3-1b": 1.00, "smollm3-3b": 3.08, "gpt2": 0.12,
    }.items(),
)  # fmt: skip
def test_shipped_shapes_have_their_published_sizes(name, billions):
    parts = [
        part for module in open_checkpoint(name).modules.values() for part in (module.weight, module.bias)
    ]
    parameters = sum(part.type.size for part in parts if part)
    assert round(parameters / 1e9, 2) == billions


@pytest.mark.parametrize("name", shipped_shapes())
def test_every_shipped_shape_is_estimated(name):
    cost = estimate(f"{name}:num_hidden_layers=1", weights="int4:g128", prompt_tokens=16, new_tokens=2)
    assert cost.prefill.complete and cost.prefill.cycles > cost.decode.cycles > 0


@pytest.mark.parametrize("batch", [1, 3])
def test_the_head_runs_once_for_each_new_token(batch):
    cost = estimate(SHAPE, prompt_tokens=50, new_tokens=200, batch=batch)
    assert linear_macs(cost.prefill) == batch * (50 * LINEARS + HEAD)
    assert linear_macs(cost.decode) == batch * 199 * (LINEARS + HEAD)
    assert cost.decode.macs - linear_macs(cost.decode) == batch * 2 * 2 * 256 * sum(range(51, 250))
    assert cost.tokens_per_second == batch * 199 / cost.decode.seconds


def test_one_new_token_needs_no_decoding():
    cost = estimate(SHAPE, new_tokens=1)
    assert (cost.decode.cycles, cost.tokens_per_second) == (0, None)


def test_a_tied_embedding_is_stored_once():
    tied, untied = (estimate(f"{SHAPE},tie_word_embeddings={x}", weights="int8") for x in ("true", "false"))
    assert untied.prefill.weight_bytes - tied.prefill.weight_bytes == 2 * HEAD


@pytest.mark.parametrize("block", [0, 1])
def test_only_a_static_target_pays_for_padding(block):
    options = {"max_prompt": 256, "max_context": 512, "new_tokens": 9, "set": {"policy.extent_block": block}}
    short, long = (estimate(SHAPE, prompt_tokens=length, **options) for length in (10, 250))
    assert short.prefill.macs < long.prefill.macs
    for phase in ("prefill", "decode"):
        assert (getattr(short, phase).cycles == getattr(long, phase).cycles) == (block == 0)


def test_memory_counts_the_cache_at_its_capacity():
    def memory(kv_cache, **more):
        return estimate(SHAPE, prompt_tokens=1, max_context=4096, kv_cache=kv_cache, **more)

    entries = 2 * 2 * 4096 * 256
    wide, narrow = memory("fp32").memory_bytes, memory("fp16").memory_bytes
    assert wide - narrow == pytest.approx(2 * entries, rel=0.01)
    limit = {"dram.bytes": (wide + narrow) // 2}
    assert memory("fp16", set=limit).fits and not memory("fp32", set=limit).fits


def test_a_reply_costs_what_its_config_says(tiny):
    reply = load(tiny[0], weights="int4:g32").generate(TOKENS, 5)
    cost = estimate(tiny[0], weights="int4:g32", prompt_tokens=len(TOKENS), new_tokens=5)
    assert (reply.prefill, reply.decode) == (cost.prefill, cost.decode)
