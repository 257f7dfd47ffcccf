import json
from pathlib import Path

import numpy as np
import pytest

from npusim import NpusimError
from npusim.ir import definition, definitions
from npusim.ir.text import from_text, load_text, save
from npusim.passes import Options, Plugin, graph_pass, lower
from npusim.target import load_target
from tests.passes.helpers import assert_close, compiled, graph_of, labels, run, weights

MISH = Path(__file__).parents[2] / "examples/passes/mish_plugin.py"
GRAPH = graph_of(lambda b, x: b.mul(b.tanh(b.log(b.add(1, b.exp(x)))), x), x=(4,))


def test_a_plugins_op_runs_and_is_timed_but_reaches_no_other_compile():
    program = compiled(GRAPH, plugin=MISH)
    assert definition(program.graph.ops[0].kind) is not definitions()["mish"]
    assert labels(compiled(GRAPH)) == ["exp+add+log+tanh+mul"]
    x = np.float32([-2, 0, 1, 3])
    np.testing.assert_allclose(run(program, x=x), x * np.tanh(np.logaddexp(0, x)), rtol=1e-6)
    assert [op.op for op in program.estimate().ops] == ["mish"]


SHADOWING = """
from npusim.passes import composite, op, rule

@composite
def softplus(b, x):
    return b.neg(x)

@composite
def resize(b, x):
    return b.add(x, x)

@rule(op("abs", "x"))
def own(b, m):
    return b.resize(b.softplus(m["x"]))
"""


def test_a_plugins_op_may_have_the_name_of_a_built_in_composite_without_changing_it(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(SHADOWING)
    x = np.float32([-2, 0, 1, 3, 4, 5, 6])
    graph = graph_of(lambda b, x: b.add(b.mish(b.softplus(x)), b.abs(x)), x=x.shape)
    smooth = np.logaddexp(0, x)
    for options in ({}, {"set": {"ops.composites": []}}):
        got = run(compiled(graph, plugin=plugin, **options), x=x)
        np.testing.assert_allclose(got, smooth * np.tanh(np.logaddexp(0, smooth)) - 2 * x, rtol=1e-5)


def test_a_plugins_rule_can_be_disabled_and_its_op_decomposed():
    assert "mish" not in labels(compiled(GRAPH, plugin=MISH, disable=["find_mish"]))
    changes = compiled(GRAPH, plugin=MISH, set={"ops.composites": []}).lowered.changes
    assert changes == ("the target lacks mish, so it is decomposed ('mul')",)


def test_the_observer_sees_every_pass_in_its_place_and_can_run_it_again():
    @graph_pass(lossy=True, after="amp")
    def idle(graph, context):
        return graph

    seen = {}

    def observe(stage, before, after):
        seen[stage.name] = stage, before, after

    lower(GRAPH, load_target(), Options(plugins=[MISH, Plugin([idle])]), observe)
    assert (
        " ".join(seen)
        == "simplify qdq recognise mish_plugin static fixed_point quantise integer amp idle types split legalise fuse"
    )
    assert [name for name, (stage, _, _) in seen.items() if stage.lossy] == [
        "static",
        "fixed_point",
        "quantise",
        "amp",
        "idle",
        "types",
        "split",
        "legalise",
    ]
    stage, before, after = seen["mish_plugin"]
    assert stage.fired == {"mul": ["find_mish"]}
    assert str(stage(before)) == str(after) != str(before)


HEADER = "from npusim.passes import *\nfrom npusim import Builder\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "declares nothing"),
        ("def f(:", r"SyntaxError.*mine.py, line 3"),
        ("1 / 0", r"mine.py:3: ZeroDivisionError"),
        (
            "@rule(op('exp', 'x'))\ndef r(b, m): return m['y']",
            r"the pass 'mine' fails at .*mine.py:4: KeyError",
        ),
        ("@graph_pass\ndef p(graph, context): pass", "the pass 'p' fails: it must return a graph"),
        (
            "@graph_pass\ndef p(graph, context): return Builder().build({})",
            "must keep the inputs and outputs",
        ),
        ("@graph_pass\ndef fuse(graph, context): return graph", "two passes named 'fuse'"),
        ("@graph_pass(after='fuze')\ndef p(graph, context): return graph", "did you mean 'fuse'"),
        ("@composite\ndef exp(b, x): return x", "mine.py:3: .*exp"),
    ],
)
def test_a_broken_plugin_is_told_where(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(HEADER + text)
    with pytest.raises(NpusimError, match=message):
        compiled(GRAPH, plugin=tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": ["legalize"]}, "unknown pass 'legalize'; did you mean 'legalise'"),
        ({"disable": ["gleu"]}, "no rule or pass 'gleu' to disable; did you mean 'gelu'"),
        ({"plugin": "absent.py"}, "no plugin file absent.py"),
    ],
)
def test_unknown_names(options, message):
    with pytest.raises(NpusimError, match=message):
        compiled(GRAPH, **options)


def test_lower_prints_valid_ir_with_its_statistics(cli, tmp_path):
    model = tmp_path / "model.mlir"
    save(graph_of(lambda b, x: b.neg(b.max(b.mul(x, 1), b.mul(x, 3))), x=(4,)), model)
    text = cli("lower", model, "--stats", "--passes", "simplify,recognise").out
    assert [op.kind for op in from_text(text).ops] == ["mul", "max", "neg"]
    assert "1  drop_neutral" in text
    assert "missed  leaky_relu at 'max': with a slope of 3" in text
    assert json.loads(cli("lower", model, "--json").out)["passes"]["fuse"]["fired"] == {"elementwise": 1}


def test_lower_writes_a_model_that_loads_again_and_a_refusal_leaves_it_alone(cli, tmp_path):
    model, lowered = tmp_path / "model.mlir", tmp_path / "lowered.mlir"
    graph = graph_of(lambda b, x: b.relu(b.matmul(x, weights(b, 72, 32))), x=(4, 72))
    save(graph, model)
    command = ("lower", model, "--target", "intel-npu3720", "-o", lowered, "--weights")
    assert cli(*command, "int4:g32") == (0, "", "")
    refusal = cli(*command, "int4:g32:asym")
    assert (refusal.code, "weights.formats" in refusal.err) == (2, True)
    assert_close(compiled(graph, "intel-npu3720", weights="int4:g32").graph, load_text(lowered), 0)


def test_text_with_a_plugins_op_needs_that_plugin(cli, tmp_path):
    model = tmp_path / "model.mlir"
    (plugin := tmp_path / "mine.py").write_text(MISH.read_text().replace("mish", "mine"))
    save(compiled(GRAPH, plugin=plugin).graph, model)
    assert "npusim.tanh" in cli("lower", model, "--plugin", plugin, "--passes", "decompose").out
    refusal = cli("lower", model)
    assert (refusal.code, "unknown op 'mine'" in refusal.err) == (2, True)
