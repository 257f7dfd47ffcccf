"""A checkpoint takes its types from the target, whether it comes as a request or as one forward pass."""

import json

import pytest

import npusim
from tests.llm.checkpoints import TOKENS
from tests.llm.test_estimates import SHAPE

REQUEST = ["--prompt-tokens", 1000, "--new-tokens", 2, "--max-context", 1024]
STEP = ["--shape", "tokens=1", "--shape", "context=1024", "--extent", "context=1001"]


@pytest.fixture
def estimated(cli):
    def data(*arguments):
        outcome = cli("estimate", SHAPE, *arguments, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    return data


def test_a_tpu_computes_in_bf16_unless_it_is_told_otherwise():
    usual, bf16, fp32 = (npusim.llm.estimate(SHAPE, "tpu-v4", amp=amp) for amp in (None, "bf16", "fp32"))
    assert (usual.prefill.ops, usual.decode.ops) == (bf16.prefill.ops, bf16.decode.ops)
    assert usual.tokens_per_second == bf16.tokens_per_second > fp32.tokens_per_second
    assert {op.mac_type for op in usual.decode.ops if op.macs} == {"bf16"}
    assert {op.mac_type for op in fp32.decode.ops if op.macs} == {"f32"}


@pytest.mark.parametrize("target", ["generic", "tpu-v4", "intel-npu3720", "rk3588"])
@pytest.mark.parametrize(
    "options", [[], ["--kv-cache", "int8"], ["--pin", "*down_proj:n=64,buffers=1"]], ids=str
)
def test_a_step_costs_the_same_on_both_routes(target, options, estimated):
    shared = ["--target", target, *options]
    assert estimated(*REQUEST, *shared)["decode"] == estimated(*STEP, *shared)


def test_a_request_is_explained_traced_and_pinned(estimated, tmp_path):
    options = ["--explain", "lm_head", "--pin", "lm_head:n=64,buffers=1", "--trace"]
    request = estimated(*REQUEST, *options, tmp_path / "request.json")
    step = estimated(*STEP, *options, tmp_path / "step.json")
    assert request["decode"]["cycles"] != estimated(*REQUEST)["decode"]["cycles"]
    assert request["explanations"][0].startswith("prefill at tokens=1000")
    assert request["explanations"][0].endswith("decode at context=1001\n" + step["explanations"][0])

    def slices(name, process):
        events = json.loads((tmp_path / f"{name}.json").read_text())["traceEvents"]
        return [(x["name"], x["ts"], x["dur"]) for x in events if x["ph"] == "X" and x["pid"] == process]

    assert slices("request", 1) == slices("step", 0) != slices("request", 0) != []


def test_a_pin_on_the_tokens_suits_a_request(estimated):
    assert estimated(*REQUEST, "--pin", "*up_proj:m=8")["prefill"] != estimated(*REQUEST)["prefill"]


@pytest.mark.parametrize("target", ["intel-npu3720", "tpu-v4"])
def test_keys_and_values_are_not_cast_to_the_type_that_they_have(target):
    program, _ = npusim.llm.estimate(SHAPE, target, weights=None).passes["decode"]
    assert not [op for op in program.graph.ops if op.kind == "cast" and op.result.type == op.operands[0].type]
    assert {program.graph.inputs[name].dtype.bits for name in program.graph.states} == {16}


def test_a_checkpoint_runs_and_verifies_with_the_cache_of_its_target(cli, tiny):
    for command in ("run", "verify"):
        outcome = cli(command, tiny[0], "--shape", "tokens=3", "--target", "tpu-v4", "--kv-cache", "int8")
        assert outcome.code == 0, outcome.out + outcome.err
    logits = [npusim.llm.load(tiny[0], "tpu-v4", amp=amp).logits(TOKENS).tobytes() for amp in (None, "bf16")]
    assert logits[0] == logits[1]


def test_other_models_have_no_cache_to_choose(cli):
    outcome = cli("estimate", "tests/samples/program-v1.mlir", "--kv-cache", "fp16")
    assert outcome.code == 2 and "leave out --kv-cache" in outcome.err
