"""Advice for a whole model is what the command gives once its options are added."""

import json

import numpy as np
import pytest

import npusim
from npusim.explore import advise
from npusim.ir.text import save

DECODER = "smollm2-135m:num_hidden_layers=1"
REQUEST = ["--prompt-tokens", 16, "--new-tokens", 3]


def network():
    b = npusim.Builder()
    x = b.input("x", (64, 256))
    for layer in range(3):
        with b.at(f"encoder.{'very_' * 30}long.{layer}.fc"):
            x = b.matmul(x, b.constant(np.ones((256, 256), "float32") * (layer + 1)))
    return b.build({"y": x})


@pytest.fixture
def model(tmp_path):
    save(network(), tmp_path / "model.mlir")
    return tmp_path / "model.mlir"


def seconds(data):
    return (
        sum(data[phase]["seconds"] for phase in ("prefill", "decode"))
        if "prefill" in data
        else data["seconds"]
    )


def applied(cli, *command):
    """The advice for a command, after checking each piece against the command with its options."""
    before = json.loads(cli("estimate", *command, "--advise", "--json").out)
    for advice in before["advice"]:
        after = json.loads(cli("estimate", *command, *advice["options"], "--json").out)
        assert seconds(after) == advice["seconds"]
        assert 1 - seconds(after) / seconds(before) == advice["gain"] >= 0.01
        assert after.get("prefill", after)["area_mm2"] == advice["area_mm2"]
    gains = [advice["gain"] for advice in before["advice"]]
    assert gains == sorted(gains, reverse=True)
    return before["advice"]


@pytest.mark.parametrize(
    "options", [[], ["--set", "cores=2", "--weights", "*.1.fc=int8", "--pin", "*:buffers=1"]]
)
def test_a_network_gains_what_is_stated(cli, model, options):
    assert {"chip", "format"} <= {advice["kind"] for advice in applied(cli, model, *options)}


def test_a_decoder_gains_what_is_stated_and_is_told_of_its_padding(cli):
    found = applied(cli, DECODER, *REQUEST, "--set", "policy.extent_block=256")
    assert {advice["kind"] for advice in found} == {"chip", "format", "lowering"}
    assert ["--set", "policy.extent_block=1"] in [advice["options"] for advice in found]


@pytest.mark.models
@pytest.mark.parametrize("name", ["resnet50", "llama-3.1-8b"])
def test_whole_models_gain_what_is_stated(cli, name):
    assert len(applied(cli, name)) >= 2


def test_advice_follows_the_limit(model):
    slow_memory = advise(model, set={"dram.bytes_per_second": 1e8})
    slow_launch = advise(network(), set={"launch_cycles": 1_000_000, "policy.overlap_ops": False})
    assert "dram.bytes_per_second=200000000" in next(x for x in slow_memory if x.kind == "chip").options
    assert next(x for x in slow_launch if x.kind == "chip").options == ["--set", "launch_cycles=500000"]


def test_a_model_that_takes_no_time_gets_none():
    b = npusim.Builder()
    assert advise(b.build({"y": b.input("x", (4,))})) == []


def test_the_terminal_has_advice_only_on_request(cli, model):
    assert "What would help" not in cli("estimate", model).out
    assert "advice" not in json.loads(cli("estimate", model, "--json").out)
    table = cli("estimate", model, "--advise").out.partition("What would help")[2]
    assert all(f"{advice.gain:.1%}" in table for advice in advise(model)) and "--set" in table


def test_explain_takes_a_row_as_the_table_prints_it(cli, model):
    printed = next(word for word in cli("estimate", model).out.split() if "long.*" in word)
    assert printed.startswith("...")
    for name in (printed, "…" + printed[3:]):
        assert "long.0.fc" in cli("estimate", model, "--explain", name).out.splitlines()[0]
    assert "there is no op" in cli("estimate", model, "--explain", "encoder.*").err
