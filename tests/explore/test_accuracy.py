"""`compare` on networks, and the guide that uses it."""

import json
import shutil

import numpy as np
import pytest

import npusim
from npusim.explore import compare
from npusim.ir.text import save
from npusim.ops import evaluate
from tests.guides import ROOT, follow
from tests.passes.test_static import network, samples


def spoilt(b, x):
    """One large weight in each filter of the second layer leaves int4 no steps for the others."""
    x = b.concat(b.relu(b.layer(x, 7, name="first")), b.mul(b.layer(x, 1, name="unused"), 0), axis=1)
    w = b.rng.standard_normal((8, 8, 1, 1)).astype(np.float32)
    w[:, 7] = 40
    with b.at("second"):
        x = b.conv(x, b.constant(w), strides=(1, 1), dilations=(1, 1), pads=(0,) * 4)
    return b.dense(b.reshape(x, shape=(1, x.type.size)), 10)


def test_agreement_is_that_of_the_runs_and_the_worst_layer_comes_first():
    graph = network(spoilt)
    ranges, others = samples(graph), samples(graph, 5, seed=2)
    found = compare(graph, calibration=ranges, samples=others, formats=["int4", "int4:g32"])
    assert (found.samples, found.held_out) == (5, True)
    assert [row.layers[0].name for row in found.rows] == ["second"] * 2
    assert list(found.refused) == ["int4:g32 with int8:static", "int4:g32 with int16:static"]
    program = npusim.compile(graph, weights="int4", activations="int8:static", calibration=ranges)
    actual = np.concatenate([program.run(each).outputs["y"] for each in others])
    wanted = np.concatenate([evaluate(graph, each)["y"] for each in others])
    agreement = found.rows[0].outputs["y"]
    assert agreement.error == pytest.approx(
        np.linalg.norm(actual - wanted) / np.linalg.norm(wanted), rel=1e-3
    )
    assert agreement.same_top == np.mean(actual.argmax(1) == wanted.argmax(1))
    assert found.rows[0].cycles == program.estimate().cycles


def test_the_command(cli, tmp_path):
    graph, model, data, page = network(spoilt), *(tmp_path / name for name in ("m.mlir", "x.npz", "p.html"))
    save(graph, model)
    np.savez(data, x=np.concatenate([each["x"] for each in samples(graph)]))
    rows = json.loads(cli("compare", model, "--calibration", data, "--json", "--html", page).out)["rows"]
    assert [row["activations"] for row in rows] == ["int8:static", "int16:static"]
    assert rows[1]["outputs"]["y"]["error"] < rows[0]["outputs"]["y"]["error"]
    assert "second" in page.read_text("utf-8")
    assert "float" in cli("compare", model, "--input", data, "--weights", "int4").out
    assert "--calibration" in cli("compare", model).err
    assert "leave out --text" in cli("compare", model, "--calibration", data, "--text", data).err
    static = ("--activations", "int8:static")
    assert "--calibration" in cli("run", model, *static).err
    assert "--calibration" in cli("lower", model, *static, "-o", tmp_path / "q.mlir").err
    assert cli("lower", model, *static, "--calibration", data, "-o", tmp_path / "q.mlir").code == 0
    assert cli("run", tmp_path / "q.mlir").code == cli("estimate", model, *static).code == 0


@pytest.mark.models
def test_the_guide(tmp_path):
    shutil.copy(ROOT / "examples" / "prose.txt", tmp_path)
    assert follow("docs/guides/quantise-a-network.md", tmp_path) == [0] * 5


@pytest.mark.models
@pytest.mark.filterwarnings("ignore")
def test_real_models_stay_closer_to_float_than_onnx_runtime_keeps_them(tmp_path):
    from benchmarks.static_quantisation import errors, models

    for _, model, inputs in models(tmp_path):
        theirs, ours = errors(model, inputs, ["int8:static"], count=8).values()
        assert ours < theirs
