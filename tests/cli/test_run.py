import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import npusim

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "samples" / "program-v1.mlir"
X, Y = np.array([[1, 2, 3, 4, 5, 6]], np.float32), np.array([[138, 0]], np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def open_model():
    text = '<ir_version: 9, opset_import: ["" : 17]> g (float[rows, 6] x) => (float[rows, 6] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), "open.onnx")
    return "open.onnx"


@pytest.mark.parametrize("mode", [[], ["--strict"]])
def test_run_writes_the_outputs_and_prints_the_estimate(cli, mode):
    ran = cli("run", SAMPLE, "--input", "x=x.npy", "--output", "y.npz", "--json", *mode)
    assert ran.code == 0
    np.testing.assert_array_equal(np.load("y.npz")["y"], Y, strict=True)
    report = npusim.compile(npusim.load(SAMPLE)).estimate().to_dict()
    assert json.loads(ran.out) == json.loads(cli("estimate", SAMPLE, "--json").out) == report
    assert sum(op["cycles"] for op in report["ops"]) == report["cycles"]


def test_the_table_names_the_ops_and_the_outputs(cli):
    out = cli("run", SAMPLE, "--input", "x=x.npy").out
    assert "linear" in out
    assert "y  f32[1, 2]  138, 0" in out


def test_given_inputs_bind_open_shapes(cli):
    np.savez("inputs.npz", x=-np.ones((3, 6), np.float32))
    assert cli("run", open_model(), "--input", "inputs.npz", "--output", "y.npz").code == 0
    np.testing.assert_array_equal(np.load("y.npz")["y"], np.zeros((3, 6)))


@pytest.mark.parametrize(
    ("golden", "code"), [(Y, 0), (Y + 0.01, 0), (Y + 0.02, 1), (Y * np.nan, 1), (Y + np.inf, 1), (Y.T, 1)]
)
def test_expect(cli, golden, code):
    np.savez("golden.npz", y=golden)
    ran = cli("run", SAMPLE, "--input", "x=x.npy", "--expect", "golden.npz")
    assert ran.code == code
    assert ("failed: the output 'y'" in ran.err) == bool(code)


@pytest.mark.parametrize("command", ["run", "estimate"])
def test_max_cycles(cli, command):
    cycles = json.loads(cli("estimate", SAMPLE, "--json").out)["cycles"]
    assert [cli(command, SAMPLE, "--max-cycles", limit).code for limit in (cycles, cycles - 1)] == [0, 1]


def test_an_edited_tile_program_is_timed_and_run_as_written(cli):
    options = [open_model(), "--shape", "rows=64", "--pin", "*:d0=8,buffers=1,cores=1"]
    pinned = cli("estimate", *options, "--save-tiles", "p.tiles", "--json")
    assert cli("run", *options[:3], "--tiles", "p.tiles", "--strict", "--json") == pinned
    Path("p.tiles").write_text(Path("p.tiles").read_text().replace(" wait in0.free", ""))
    ran = cli("run", *options[:3], "--tiles", "p.tiles", "--strict")
    assert ran.code == 1
    assert "race" in ran.err


def test_explanations_traces_and_pages(cli):
    ran = cli("estimate", SAMPLE, "--explain", "linear", "--trace", "t.json", "--html", "p.html")
    assert ran.code == 0
    assert "linear" in ran.out
    assert json.loads(Path("t.json").read_text())["traceEvents"]
    assert "linear" in Path("p.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["open.onnx"], "--shape"),
        (["open.onnx", "--shape", "rows"], "expected a name and a value"),
        (["open.onnx", "--shape", "rows=many"], "write 128 or 1x128"),
        ([SAMPLE, "--shape", "x=1x6"], "leave out --shape"),
        ([SAMPLE, "--input", "x=absent.npy"], "cannot read absent.npy"),
        ([SAMPLE, "--input", "x=open.onnx"], "not a whole .npy"),
        ([SAMPLE, "--input", "x=cut.npy"], "not a whole .npy"),
        ([SAMPLE, "--input", "x=objects.npy"], "not a whole .npy"),
        ([SAMPLE, "--input", "xx=x.npy"], "did you mean 'x'"),
        ([SAMPLE, "--weights", "int5"], "not a weight format"),
        ([SAMPLE, "--target", "generc"], "did you mean 'generic'"),
        ([SAMPLE, "--extent", "tokens=1"], "no extent 'tokens'"),
        ([SAMPLE, "--trace", "absent/t.json"], "cannot write absent/t.json"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_files_alone(cli, arguments, message):
    open_model()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    np.save("objects.npy", np.array([{}]))
    Path("y.npz").write_text("precious")
    ran = cli("run", *arguments, "--output", "y.npz")
    assert (ran.code, ran.out) == (2, "")
    assert message in ran.err
    assert Path("y.npz").read_text() == "precious"


def test_help_loads_nothing_heavy():
    script = "import sys, npusim.cli; print({'numpy', 'numba', 'onnx', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"


def test_the_example_of_make_run_agrees_with_its_reference():
    out = subprocess.check_output([sys.executable, "-m", "examples.decoder_block"], cwd=ROOT, text=True)
    assert float(out.split("same int4 weights:")[1].split()[0]) < 1e-5


def test_a_run_that_no_machine_could_hold_is_refused_but_estimated():
    b = npusim.Builder()
    program = npusim.compile(b.build({"y": b.exp(b.broadcast(b.input("x", (4,)), shape=(2**41, 4)))}))
    with pytest.raises(npusim.NpusimError, match="too little memory"):
        program.run({"x": np.ones(4, np.float32)})
    assert program.estimate().dram_bytes >= 2**45
