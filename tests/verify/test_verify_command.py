import json

import numpy as np
import onnx
import pytest

import npusim
from npusim.runtime import Executable
from npusim.verify import verify
from tests.frontends.onnx.models import normal, parsed
from tests.guides import follow

PLUGIN = """
from npusim.passes import op, rule

@rule(op("gelu", "x", approximate=False))
def cheaper(b, m):
    return b.gelu(m["x"], approximate=True)
"""


def block(activation="Gelu", rows="rows", out="y"):
    text = f"""g (float[{rows},24] x) => (float[{rows},24] {out}) {{
        [up] a = MatMul(x, w)
        [act] b = {activation}(a)
        [down] {out} = MatMul(b, w) }}"""
    return parsed(text, w=normal(24, 24) / 5)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(block(), "model.onnx")
    onnx.save(block('Gelu<approximate="tanh">', rows="n", out="z"), "wrong.onnx")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return tmp_path


def found(outcome):
    verdict = json.loads(outcome.out)
    return outcome.code, *(verdict[key] for key in ("ok", "pass", "op", "sources"))


def test_a_right_lowering_passes_and_reports_its_loss(cli, files):
    arguments = ["verify", "model.onnx", "--shape", "rows=6", "--weights", "int4:g8"]
    assert found(cli(*arguments, "--json")) == (0, True, None, None, [])
    text = cli(*arguments, "--html", "page.html").out
    assert "Declared loss" in text and "OK: no fault found" in text
    assert "down" in (files / "page.html").read_text()


def test_a_wrong_plugin_is_reduced_to_one_small_op(cli, files):
    outcome = cli(
        "verify", "model.onnx", "--shape", "rows=6", "--plugin", "plugin.py", "--reduce", "r.mlir", "--json"
    )
    assert found(outcome) == (1, False, "plugin", "act", ["act"])
    (op,) = npusim.load("r.mlir").ops
    assert (op.kind, op.result.type.size) == ("gelu", 1)
    assert (cli("verify", "r.mlir", "--plugin", "plugin.py").code, cli("verify", "r.mlir").code) == (1, 0)


def test_a_second_model_is_blamed_priced_and_reduced(cli, files):
    outcome = cli("verify", "model.onnx", "wrong.onnx", "--shape", "rows=6", "--reduce", "r.mlir", "--json")
    assert found(outcome) == (1, False, "lowering", "act", ["act"])
    cycles = json.loads(outcome.out)["cycles"]
    assert cycles["compiled"] == npusim.compile(npusim.load("model.onnx", {"rows": 6})).estimate().cycles
    assert cycles["source"] > cycles["compiled"] and cycles["lowered"] > 0
    assert cli("verify", "r.mlir", "r.lowered.mlir", "--input", "r.npz").code == 1


def test_our_own_ir_passes_as_a_second_model(cli, files):
    cli("lower", "model.onnx", "--shape", "rows=6", "--weights", "int4:g8", "--amp", "fp16", "-o", "low.mlir")
    outcome = cli("verify", "model.onnx", "low.mlir", "--shape", "rows=6", "--json")
    assert outcome.code == 0 and json.loads(outcome.out)["losses"]


def test_real_inputs_bind_shapes_and_show_an_overflow(cli, files):
    np.save("x.npy", normal(3, 24) * 3e4)
    outcome = cli("verify", "model.onnx", "--input", "x=x.npy", "--amp", "fp16")
    assert outcome.code == 1 and "fp16 overflow" in outcome.out
    assert (
        "FAILED: the pass 'amp' has a bad range in" in outcome.out and "Source nodes      up" in outcome.out
    )


def test_models_with_other_inputs_are_refused(cli, files):
    onnx.save(block(rows=5), "five.onnx")
    outcome = cli("verify", "model.onnx", "five.onnx", "--shape", "rows=6")
    assert outcome.code == 2 and "the input 'x' is f32[6, 24] in the source" in outcome.err


def test_reduce_never_writes_over_a_model(cli, files):
    cli("lower", "model.onnx", "--shape", "rows=6", "--passes", "none", "-o", "m.mlir")
    before = (files / "m.mlir").read_text()
    assert cli("verify", "m.mlir", "--plugin", "plugin.py", "--reduce", "m.mlir").code == 2
    assert (files / "m.mlir").read_text() == before


def test_an_output_of_another_shape_is_a_fault():
    graph = npusim.load(block(rows=4))
    narrow = parsed("g (float[4,24] x) => (float[4,1] y) { y = MatMul(x, w) }", w=normal(24, 1))
    assert "should be f32[4, 24]" in verify(graph, npusim.load(narrow), with_cycles=False).fault.reason


@pytest.mark.parametrize(("stage", "ops"), [("kernel", ["gelu"]), ("runtime", ["matmul", "gelu", "matmul"])])
def test_a_wrong_kernel_or_runtime_is_blamed(monkeypatch, stage, ops):
    right = Executable.run

    def wrong(self, *arguments):
        spoilt = [op.kind for op in self.graph.ops] == ops
        return {name: x * np.float32(1 + 4e-6 * spoilt) for name, x in right(self, *arguments).items()}

    monkeypatch.setattr(Executable, "run", wrong)
    fault = verify(npusim.load(block(rows=4)), passes=[]).fault
    assert (fault.stage, fault.sources) == (stage, ["act" if stage == "kernel" else "down"])


def test_the_guide_goes_from_a_bug_to_a_failing_test_and_its_fix(tmp_path):
    assert follow("docs/guides/test-your-lowering.md", tmp_path) == [0, 1, 1, 0, 0]
