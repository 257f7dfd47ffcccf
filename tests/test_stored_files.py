"""Files that version 0.1.0 wrote or shipped. Every later version opens them, so they are never rewritten."""

import csv
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import npusim
from npusim.explore.store import Store
from npusim.target import flatten, load_target
from npusim.timing.report import load_reports

STORED = Path(__file__).parent / "samples" / "v0.1"
TARGETS = sorted((STORED / "targets").glob("*.toml"))
GENERIC = STORED / "targets" / "generic.toml"
INPUTS = {"image": np.load(STORED / "image.npy")}
OUTPUTS = dict(np.load(STORED / "outputs.npz"))


def test_a_lowered_program_gives_the_bits_that_it_gave():
    program = npusim.compile(npusim.load(STORED / "lowered.mlir"), GENERIC, passes=[])
    np.testing.assert_equal(program.run(INPUTS).outputs, OUTPUTS)


def test_a_model_lowers_to_the_same_values():
    program = npusim.compile(npusim.load(STORED / "model.mlir"), weights="int4:g32", activations="int8")
    np.testing.assert_equal(program.run(INPUTS).outputs, OUTPUTS)


def test_a_tile_program_runs_strictly():
    options = {"passes": [], "set": {"scratchpad.bytes": 4096}, "tiles": STORED / "lowered.tiles"}
    result = npusim.compile(npusim.load(STORED / "lowered.mlir"), GENERIC, **options).run(INPUTS, strict=True)
    np.testing.assert_equal(result.outputs, OUTPUTS)
    assert result.report.macs == load_reports(STORED / "report.json")["report"].macs


def test_a_report_keeps_every_field(cli):
    written = json.loads((STORED / "report.json").read_text())
    read = load_reports(STORED / "report.json")["report"].to_dict()
    for old, new in zip([written, *written.pop("ops")], [read, *read["ops"]], strict=True):
        assert {name: new[name] for name in old if name != "format"} == {
            name: value for name, value in old.items() if name != "format"
        }
    assert cli("diff", STORED / "report.json", STORED / "report.json").code == 0


@pytest.mark.parametrize("path", TARGETS, ids=lambda path: path.stem)
def test_a_target_keeps_every_number(path):
    written, target = flatten(tomllib.loads(path.read_text())), load_target(path)
    numbers = {key: value for key, value in written.items() if type(value) in (int, float, bool)}
    del numbers["format"]
    assert {key: flatten(target)[key] for key in numbers} == numbers
    assert len(target.calibration.evidence) == len(written.get("calibration.evidence", ()))
    for element in ("f32", "f16", "bf16", "i8", "i64"):
        assert target.types.has(element) == (element not in written.get("types.missing", ()))
    for kind in ("add", "erf"):
        assert target.ops.has_primitive(kind) == (kind not in written.get("ops.missing", ()))
    bits = [rule["bits"] for rule in written.get("weights.formats", [{"bits": 4}, {"bits": 8}])]
    assert [rule.encoding for rule in target.weights.formats] == [f"int{each}" for each in bits]
    assert npusim.compile(npusim.load(STORED / "model.mlir"), target).estimate().cycles


def test_a_sweep_keeps_every_row():
    rows = list(csv.DictReader((STORED / "sweep.csv").read_text().splitlines()))
    outcomes = Store(STORED / "sweep.csv", ["cores", "weights"], False, lambda row: row["design"]).read(rows)
    assert [outcome.cycles for outcome in outcomes.values()] == [int(row["cycles"]) for row in rows]
