import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest

import npusim
from npusim.arrays import read_arrays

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
        ([SAMPLE, "--weights", "int7"], "not a weight format"),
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


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("masked", [1, 2])
def test_a_masked_logit_hides_no_other_element(cli, mask, masked):
    text = '<ir_version: 9, opset_import: ["" : 17]> g (float[n] x) => (float[n] y) {y = Identity(x)}'
    onnx.save(onnx.parser.parse_model(text), "same.onnx")
    logits, masks = np.array([1.118, -1.387, 0.427]), mask * np.linspace(1, 1.001, masked**4)
    np.save("x.npy", np.append(logits, masks))
    for factor, code in ((1.00002, 0), (1.001, 1), (-1, 1)):
        np.savez("golden.npz", y=np.append(logits * factor, masks))
        assert cli("run", "same.onnx", "--input", "x=x.npy", "--expect", "golden.npz").code == code


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_any_damaged_byte_of_an_npz_is_harmless_or_refused(write):
    write("x.npz", x=X)
    whole, refusals = Path("x.npz").read_bytes(), 0
    for place, flip in product(range(len(whole)), (1, 0x63)):
        Path("bad.npz").write_bytes(whole[:place] + bytes([whole[place] ^ flip]) + whole[place + 1 :])
        try:
            assert all(np.array_equal(array, X) for array in read_arrays("bad.npz").values())
        except npusim.NpusimError:
            refusals += 1
    assert refusals > len(whole)


@pytest.mark.parametrize(
    "arguments",
    [
        "run {0}.onnx --html {0}.html --trace {0}.json --save-tiles {0}.tiles --output {0}.npz",
        "estimate {0}.onnx --json --target {0}.toml",
        "run {0}.mlir --target {0}.toml",
        "lower {0}.onnx -o {0}.mlir",
        "verify {0}.onnx {0}.mlir --html {0}.html --json --target {0}.toml",
        "verify {0}.onnx --plugin {0}.py --reduce small{0}.mlir --json",
        "sweep {0}.onnx --vary cores=1,2 --jobs 1 -o {0}.csv --html {0}.html --target {0}.toml",
    ],
)
def test_file_names_need_not_be_utf8(cli, arguments):
    name = os.fsdecode(b"caf\xe9")
    text = (
        '<ir_version: 9, opset_import: ["" : 17]> g (float[1, 64] x) => (float[1, 64] y) {y = MatMul(x, w)}'
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w"))
    Path(f"{name}.onnx").write_bytes(model.SerializeToString())
    Path(f"{name}.toml").write_text('format = 1\nname = "chip"\nextends = "generic"\n')
    Path(f"{name}.py").write_text(
        "from npusim.passes import op, rule\nwrong = rule(op('matmul', 'x', 'w'))(lambda b, m: b.neg(m['x']))"
    )
    assert cli("lower", f"{name}.onnx", "-o", f"{name}.mlir").code == 0
    assert cli(*arguments.format(name).split()).code == ("--plugin" in arguments)


@pytest.mark.parametrize("thing", [None, 3, b"bytes", {"a": 1}, np.ones(2), npusim.Builder().build({})])
def test_load_names_an_object_that_it_does_not_know(thing):
    with pytest.raises(npusim.NpusimError, match=f"of the type {type(thing).__name__}"):
        npusim.load(thing)


@pytest.mark.parametrize(("capacity", "fits"), [(None, None), ("1GiB", False), ("64GiB", True)])
def test_fits_needs_a_stated_capacity(cli, capacity, fits):
    options = ["--set", f"dram.bytes={capacity}"] if capacity else []
    model = "llama-2-7b:num_hidden_layers=2"
    assert json.loads(cli("estimate", model, "--new-tokens", "2", "--json", *options).out)["fits"] is fits
