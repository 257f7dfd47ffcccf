"""`generate`, `compare`, `estimate` and the example, as a user runs them."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import npusim
from npusim.llm.budget import knapsack
from npusim.quant import parse_scheme, quantise
from tests.guides import ROOT, shell
from tests.llm.checkpoints import forward, save

TEXT = "It was a bright cold day, and the wind blew the dust along the street. " * 2


@pytest.fixture
def command(cli):
    def output(*arguments, code=0):
        outcome = cli(*arguments)
        assert outcome.code == code, outcome.err
        return outcome.err if code else outcome.out

    return output


def test_generate_prints_harmless_text_and_the_speed(command, talker):
    arguments = ["generate", talker, "--prompt", "hello", "--temperature", 3, "--min-new-tokens", 64]
    data, shown = json.loads(command(*arguments, "--json")), command(*arguments)
    controls = {chr(code) for code in range(32)} - {"\n", "\t"}
    assert controls & set(data["text"]) and not controls & set(shown)
    assert "First token" in shown and "tokens/s" in shown and "Memory" in shown
    assert data["tokens_per_second"] == 63 / data["decode"]["seconds"]


def test_generate_takes_and_gives_ids_without_a_tokenizer(command, tiny):
    expected = npusim.llm.load(tiny[0]).generate([5, 6, 7], 4).token_ids
    shown = command("generate", tiny[0], "--token-ids", "5,6,7", "--max-new-tokens", 4)
    assert shown.splitlines()[0] == ",".join(map(str, expected))
    assert "--prompt" in command("generate", tiny[0], code=2)
    assert "--max-prompt is 2" in command(
        "generate", tiny[0], "--token-ids", "5,6,7", "--max-prompt", 2, code=2
    )


def test_estimate_says_when_a_model_does_not_fit(command):
    arguments = ["estimate", "qwen3-8b:num_hidden_layers=2", "--prompt-tokens", 32, "--new-tokens", 4]
    assert "Does not fit" in command(*arguments, "--set", "dram.bytes=1000000000")
    data = json.loads(command(*arguments, "--batch", 2, "--json"))
    assert (
        data["fits"] is None
        and data["batch"] == 2
        and data["prefill"]["cycles"] > 0 < data["decode"]["cycles"]
    )


def test_compare_agrees_with_a_plain_forward_pass(command, talker, tmp_path):
    config, weights = (
        json.loads((talker / "config.json").read_text()),
        load_file(talker / "model.safetensors"),
    )
    # One large weight in each row takes the scale, and this layer loses the others.
    weights["model.layers.1.mlp.up_proj.weight"][:, 0] = 3
    weights["model.layers.1.post_attention_layernorm.weight"][0] = 0
    save(talker, config, weights)
    (tmp_path / "text.txt").write_text(TEXT)
    arguments = ["compare", talker, "--text", tmp_path / "text.txt", "--weights", "int8", "--weights", "int4"]
    exact, int8, int4 = json.loads(command(*arguments, "--json"))["rows"]

    ids, format = npusim.llm.load(talker).text.encode(TEXT), parse_scheme("int4").format
    linears = [name for name, x in weights.items() if x.ndim == 2 and "embed" not in name]
    rounded = weights | {name: quantise(weights[name], format).dequantise() for name in linears}
    truth, guess = (log_softmax(forward(config, each, ids)[:-1], axis=1) for each in (weights, rounded))
    perplexity = np.exp(-guess[np.arange(len(guess)), ids[1:]].mean())
    assert int4["perplexity"]["low"] < int4["perplexity"]["value"] == pytest.approx(perplexity, rel=1e-4)
    assert int4["kl_divergence"] == pytest.approx((np.exp(truth) * (truth - guess)).sum(1).mean(), rel=1e-3)
    assert int4["top_token_agreement"] == pytest.approx((truth.argmax(1) == guess.argmax(1)).mean())
    assert next(iter(int4["layer_errors"])) == "model.layers.1.mlp.up_proj"
    alone = log_softmax(
        forward(config, weights | {"lm_head.weight": rounded["lm_head.weight"]}, ids[:128]), axis=1
    )
    head_loss = (np.exp(truth[:128]) * (truth[:128] - alone)).sum(1).mean()
    assert int4["kind_divergences"]["lm_head"] == pytest.approx(head_loss, rel=1e-3)
    assert next(iter(int4["kind_divergences"])) == "up_proj"
    assert exact["kl_divergence"] == 0 < int8["kl_divergence"] < int4["kl_divergence"]
    assert exact["weight_bytes"] > int8["weight_bytes"] > int4["weight_bytes"]
    assert "model.layers.1.mlp.up_proj" in command(*arguments, "--html", tmp_path / "page.html")
    assert "model.layers.1.mlp.up_proj" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_budget_goes_to_the_layer_that_loses_most(command, talker, tmp_path):
    config, weights = (
        json.loads((talker / "config.json").read_text()),
        load_file(talker / "model.safetensors"),
    )
    weights["model.layers.1.mlp.up_proj.weight"][:, 0] = 3
    weights["model.layers.1.post_attention_layernorm.weight"][0] = 0
    save(talker, config, weights)
    (tmp_path / "text.txt").write_text(TEXT)
    budget = npusim.llm.estimate(talker, weights="int4").prefill.weight_bytes + 96 * 64 // 2
    arguments = ["compare", talker, "--text", tmp_path / "text.txt", "--weights", "int8,int4", "--budget"]
    data = json.loads(command(*arguments, budget, "--json"))
    *_, int4, mix = data["rows"]
    assert data["mix"] == {"*": "int4", "layers.1.mlp.up_proj": "int8"}
    assert mix["weight_bytes"] == budget and mix["kl_divergence"] < int4["kl_divergence"]
    assert "--weights int4 --weights layers.1.mlp.up_proj=int8" in command(*arguments, budget)
    assert "no mix fits 1,024 bytes" in command(*arguments, "1KiB", code=2)
    assert "is no size" in command(*arguments, "much", code=2)


def test_the_knapsack_is_solved_as_by_trying_all():
    rng = np.random.default_rng(0)
    losses, sizes = -np.sort(-rng.random((7, 3))), np.sort(rng.integers(1, 99, (7, 3)))
    every = np.array(list(np.ndindex(*[3] * 7)))
    rows, room = np.arange(7), sizes[:, 1].sum()
    best = losses[rows, every].sum(1)[sizes[rows, every].sum(1) <= room].min()
    chosen = knapsack(losses, sizes, room)
    assert sizes[rows, chosen].sum() <= room and losses[rows, chosen].sum() == pytest.approx(best, rel=1e-3)


def test_compare_lists_a_format_that_the_target_refuses(talker):
    result = npusim.llm.compare(
        talker, TEXT, ["int8", "int4"], set={"weights.formats": [{"bits": 8}]}, window=50
    )
    assert [row.weights for row in result.rows] == ["float", "int8"] and list(result.refused) == ["int4"]
    assert result.tokens == len(TEXT) + 1 - 3


def test_the_example_of_split_linears():
    shown = shell("python examples/split_linears.py", ROOT).stdout
    assert "groupwise: verify passes" in shown and "split: verify passes" in shown
    assert "tensor<768x256xi4, {group = 128" in shown and "tensor<2x768x128xi4, {scale" in shown
    groupwise, split = (int(x.replace(",", "")) for x in re.findall(r"([\d,]+) cycles of prefill", shown))
    assert 0 < groupwise < split


def test_generate_states_the_accuracy_of_each_phase(command, tiny):
    arguments = ["--token-ids", "5,6", "--min-new-tokens", 2, "--target", "intel-npu3720"]
    shown = command("generate", tiny[0], *arguments)
    assert "prefills" in shown and "decode steps" in shown
