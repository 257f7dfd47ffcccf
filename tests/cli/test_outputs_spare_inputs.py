"""No command and no function replaces an input, or a file that the user did not name."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

import npusim
from npusim import explore
from npusim.ir.text import save

PLUGIN = """
from npusim.passes import op, rule

@rule(op("matmul", "x", "w"))
def wrong(b, m):
    return b.neg(b.matmul(b.abs(m["x"]), m["w"], **m.root.attrs)) if m["x"].producer is None else None
"""


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_model(name, op="Relu"):
    head = '<ir_version: 9, opset_import: ["" : 17]> g (float[2, 32] x) => (float[2, 32] y)'
    model = onnx.parser.parse_model(f"{head} {{h = MatMul(x, w) y = {op}(h)}}")
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_model("m")
    write_model("low", "Abs")
    save(npusim.load("m.onnx"), "ir.mlir")
    np.savez("x.npz", x=np.ones((2, 32), np.float32))
    np.savez("g.npz", y=np.ones((2, 32), np.float32))
    Path("base.toml").write_text('format = 1\nextends = "generic"\n')
    Path("chip.toml").write_text('format = 1\nextends = "base.toml"\n')
    Path("plugin.py").write_text(PLUGIN)
    Path("r.json").write_text(cli("estimate", "m.onnx", "--json").out)
    Path("soft.html").symlink_to("m.onnx")
    os.link("m.onnx", "hard.html")
    Path("llm").mkdir()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("llm/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32, **sizes}))
    save_file({"w": np.ones(4, np.float32)}, "llm/model.safetensors")


@pytest.mark.parametrize(
    "arguments",
    [
        "estimate m.onnx --html m.onnx",
        "estimate m.onnx --html llm/../m.onnx",
        "estimate m.onnx --html soft.html",
        "estimate m.onnx --html hard.html",
        "estimate m.onnx --trace m.data",
        "estimate m.onnx --trace t.json --html ./t.json",
        "estimate ir.mlir --trace ir.safetensors",
        "estimate m.onnx --target chip.toml --save-tiles chip.toml",
        "estimate m.onnx --target chip.toml --save-tiles base.toml",
        "estimate m.onnx --plugin plugin.py --html plugin.py",
        "estimate llm --html llm/model.safetensors",
        "estimate llm --html llm/config.json",
        "lower m.onnx -o m.onnx",
        "lower ir.mlir -o ir.mlir",
        "run m.onnx --output m.onnx --html new.html",
        "run m.onnx --input x.npz --output x.npz",
        "run m.onnx --expect g.npz --output g.npz",
        "verify m.onnx low.onnx --html m.onnx",
        "verify m.onnx low.onnx --html low.data",
        "verify ir.mlir low.onnx --reduce ir.mlir",
        "diff r.json r.json --html r.json",
        "sweep m.onnx --vary cores=1,2 --jobs 1 -o m.data --restart",
        "sweep m.onnx --vary cores=1,2 --jobs 1 --html hard.html",
    ],
)
def test_an_output_that_is_an_input_is_refused_before_anything_is_written(cli, arguments):
    before = contents()
    code, out, err = cli(*arguments.split())
    assert (code, out) == (2, "")
    assert "another name" in err or "two outputs" in err
    assert contents() == before


@pytest.mark.parametrize(
    ("arguments", "bystander"),
    [
        ("lower m.onnx -o model.mlir", "model.safetensors"),
        ("verify m.onnx --plugin plugin.py --reduce model.mlir", "model.safetensors"),
        ("verify m.onnx low.onnx --reduce small.mlir", "small.npz"),
        ("verify m.onnx low.onnx --reduce small.mlir", "small.lowered.mlir"),
        ("verify m.onnx low.onnx --reduce small.mlir", "small.lowered.safetensors"),
        ("sweep m.onnx --vary cores=1,2 --jobs 1 --restart", "sweep.csv"),
    ],
)
@pytest.mark.parametrize("place", [os.symlink, os.rename])
def test_a_file_that_the_user_did_not_name_stays(cli, arguments, bystander, place):
    place("llm/model.safetensors", bystander)
    before = contents()
    code, _, err = cli(*arguments.split())
    assert code == 2 and bystander in err
    assert contents() == before


def test_the_weights_of_another_text_stay(cli):
    before = contents()
    assert cli("lower", "low.onnx", "-o", "ir.txt").code == 2
    assert contents() == before


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("lower m.onnx -o out.mlir", 0),
        ("verify m.onnx low.onnx --reduce small.mlir", 1),
        ("sweep m.onnx --vary cores=1,2 --jobs 1 --restart", 0),
        ("estimate llm --html llm/page.html", 0),
        ("estimate m.onnx --html /dev/null --trace /dev/null", 0),
    ],
)
def test_a_command_replaces_its_own_earlier_outputs(cli, arguments, code):
    assert [cli(*arguments.split()).code for _ in range(2)] == [code, code]


def test_the_python_interface_has_the_same_guard():
    before, graph = contents(), npusim.load("m.onnx")
    for write in (
        lambda: save(graph, "hard.html"),
        lambda: save(graph, "m.data"),
        lambda: save(graph, "llm/model.mlir"),
        lambda: explore.sweep("low.onnx", {"cores": [1]}, "low.data", restart=True),
    ):
        with pytest.raises(npusim.NpusimError, match="cannot write"):
            write()
    assert contents() == before
    save(npusim.load("ir.mlir"), "ir.mlir")
    assert contents() == before


def test_new_files_follow_the_umask_and_old_ones_keep_their_mode():
    assert Path("ir.safetensors").stat().st_mode == Path("chip.toml").stat().st_mode
    Path("ir.mlir").chmod(0o640)
    save(npusim.load("m.onnx"), "ir.mlir")
    assert Path("ir.mlir").stat().st_mode & 0o777 == 0o640
