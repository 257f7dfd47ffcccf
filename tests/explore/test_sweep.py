import csv
import json
import re

import pytest

import npusim
from npusim import NpusimError
from npusim.explore import evaluate, sweep
from npusim.ir.text import save
from npusim.passes import Options, lower
from npusim.target import load_target
from npusim.target.stacks import for_decoders

SHAPES = {"rows": 64}
DECODER = "smollm2-135m:num_hidden_layers=1,vocab_size=512"


def quick(model, vary, **options):
    return sweep(model, vary, **{"shapes": SHAPES, "jobs": 1} | options)


def test_each_row_is_the_estimate_of_its_design(model):
    vary = {"cores": "1,4", "weights": "none,int4:g32", "shape.rows": "8,64", "policy.split_k": "0,128"}
    rows = quick(model, vary).rows
    assert len(rows) == 16
    for row in rows:
        graph = npusim.load(model, {"rows": row["shape.rows"]})
        settings = {key: row[key] for key in ("cores", "policy.split_k")}
        report = npusim.compile(graph, set=settings, weights=row["weights"]).estimate()
        for figure in ("cycles", "seconds", "macs", "dram_bytes", "weight_bytes", "joules"):
            assert row[figure] == getattr(report, figure)


def test_a_checkpoint_gives_tokens_per_second():
    fixed = {"weights": "int4:g32", "prompt_tokens": 8, "new_tokens": 3}
    vary = {"dram.bytes_per_second": "8GB,16GB", "batch": "1,2"}
    for row in sweep(DECODER, vary, jobs=1, **fixed).rows:
        settings = {"dram.bytes_per_second": row["dram.bytes_per_second"]}
        expected = npusim.llm.estimate(DECODER, set=settings, batch=row["batch"], **fixed)
        assert row["tokens_per_second"] == expected.tokens_per_second
        assert row["first_token_seconds"] == expected.prefill.seconds


def test_a_graph_and_its_text_give_the_rows_of_its_file(model, tmp_path):
    graph, vary = npusim.load(model, SHAPES), {"cores": "1,2", "weights": "int8"}
    save(graph, tmp_path / "model.mlir")
    expected = quick(model, vary).rows
    assert sweep(graph, vary).rows == expected
    assert sweep(tmp_path / "model.mlir", vary).rows == expected


def test_layers_that_are_set_apart_keep_their_format(model):
    result = quick(model, {"weights": "int4"}, weights={"*": "int8", "second": "int8"})
    mixed = npusim.compile(npusim.load(model, SHAPES), weights={"*": "int4", "second": "int8"})
    assert result.rows[0]["weight_bytes"] == mixed.estimate().weight_bytes


def test_timing_keys_share_one_lowering(model, monkeypatch):
    calls = []
    monkeypatch.setattr(evaluate, "compile", lambda *a, **k: calls.append(k) or npusim.compile(*a, **k))
    quick(model, {"cores": "1..3", "weights": "int4,int8", "dram.bytes_per_second": "8GB,9GB"})
    assert sorted(call["weights"] for call in calls) == ["int4", "int8"]


PLUGIN = """
from npusim import NpusimError
from npusim.passes import graph_pass

@graph_pass()
def one_core(graph, context):
    if context.target.cores > 1:
        raise NpusimError("too many cores")
    return graph
"""


def test_a_plugin_sees_the_target_of_each_design(model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    one, two = quick(model, {"cores": "1,2"}, plugin=plugin).rows
    assert one["status"] == "ok" and "too many cores" in two["reason"]


class Watched:
    """A target that notes which of its keys are read."""

    def __init__(self, section, read, prefix=""):
        self._section, self._read, self._prefix = section, read, prefix

    def __getattr__(self, name):
        value = getattr(self._section, name)
        if hasattr(value, "__struct_fields__"):
            return Watched(value, self._read, f"{self._prefix}{name}.")
        if callable(value):
            return getattr(type(self._section), name).__get__(self)
        self._read.add(self._prefix + name)
        return value


@pytest.mark.parametrize("name", ["generic", "intel-npu3720", "kunlun-r200"])
def test_passes_read_no_timing_key(name):
    read = set()
    lower(
        npusim.load(DECODER),
        Watched(for_decoders(load_target(name)), read),
        Options(weights="int8", amp="fp16"),
    )
    assert "types.scale" in read
    # Legalising only asks whether a rate is stated, which timing asks again.
    assert [key for key in read if not key.startswith((*evaluate.LOWERING_KEYS, "matrix.rate"))] == []


def test_an_illegal_design_is_a_row_with_its_reason(model):
    rows = quick(model, {"cores": "0,1", "scratchpad.bytes": "8,1MiB", "dram.bytes": "1KiB,1GiB"}).rows
    assert [row["status"] for row in rows] == ["illegal"] * 6 + ["too large", "ok"]
    assert "cores = 0" in rows[0]["reason"] and "raise scratchpad.bytes" in rows[4]["reason"]
    assert [row.pareto for row in rows] == [False] * 7 + [True]


def test_the_front_drops_what_costs_more_for_nothing_and_keeps_formats_apart(model):
    result = quick(model, {"weights": "none,int8", "dram.bytes_per_second": "1GB,500GB,900GB"})
    assert [tuple(row.design.values()) for row in result.front] == [
        (weights, speed) for weights in (None, "int8") for speed in (1e9, 500e9)
    ]


def test_a_goal_gives_the_smallest_design_that_meets_it(model):
    vary = {"dram.bytes_per_second": "1GB..8GB:x2"}
    limit = quick(model, vary).rows[1]["cycles"]
    (smallest,) = quick(model, vary, goals=[f"cycles <= {limit}"]).smallest
    assert smallest["dram.bytes_per_second"] == 2e9


def test_objectives_can_be_chosen(model):
    result = quick(model, {"launch_cycles": "0,900"}, maximise=["cycles"])
    assert [row["launch_cycles"] for row in result.front] == [900]


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        ("matrix.rate.i8", "1,2", "no op multiplies in i8, only in f32"),
        ("dram.bytes_per_second", "500GB,900GB", "dma.bytes_per_cycle is the narrower limit"),
        ("dma.bytes_per_cycle", "512,1024", "dram.bytes_per_second is the narrower limit"),
        ("scratchpad.bytes", "64MiB,128MiB", "no schedule uses more than"),
        ("dram.bytes", "1GiB,2GiB", "it fits in all of these"),
        ("weights.unpack_per_cycle", "1,2", "no quantised weights"),
        ("vector.cycles.sin", "1,9", "unused or hidden behind other work"),
        ("energy.dram_pj", "1,2", "it changes joules"),
    ],
)
def test_a_key_that_changes_nothing_is_explained(model, key, values, cause):
    idle, active = quick(model, {key: values, "launch_cycles": "0,5000"}).effects
    assert idle.idle and cause in idle.reason
    assert not active.idle and active.ratios["seconds"] > 1.1


def test_a_key_that_stops_helping_says_from_where(model):
    (effect,) = quick(model, {"dram.bytes_per_second": "1GB,2GB,128GB,256GB,512GB"}).effects
    assert not effect.idle and effect.flat_from == 128e9


@pytest.mark.parametrize(
    ("vary", "options", "cause"),
    [
        ({"cores": "1,2"}, {"shapes": None}, "rows"),
        ({"cores": "1,2"}, {"weights": "int7"}, "not a weight format"),
        ({"cores": "1,2"}, {"pins": {"first": {"buffers": 1}}}, "schedules each design"),
        ({"batch": "1,2"}, {}, "is for checkpoints"),
        ({"cores": "1,2"}, {"goals": ["cycle<5"]}, "did you mean 'cycles'"),
        ({"cores": "1,2"}, {"goals": ["cycles"]}, "a column and a limit"),
        ({"cores": "1,2"}, {"maximise": ["bound"]}, "no column of numbers"),
    ],
)
def test_a_fault_of_the_whole_sweep_is_refused_before_any_file_is_made(model, tmp_path, vary, options, cause):
    with pytest.raises(NpusimError, match=cause):
        quick(model, vary, output=tmp_path / "out.csv", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_prints_the_front_and_writes_the_file(model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    varied = ["--vary", "launch_cycles=0", "--vary", "launch_cycles=900", "--vary", "matrix.rate.i8=2,4"]
    arguments = ["sweep", model, "--shape", "rows=64", *varied]
    out = cli(*arguments).out
    assert "Pareto front" in out and "matrix.rate.i8 changed nothing" in out
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert [row["pareto"] for row in rows] == ["true", "false", "true", "false"]
    assert re.search(rf" {int(rows[0]['cycles']):,} ", out)

    result = cli(*arguments, "--json", "--goal", "cycles<1")
    assert result.code == 1 and "No design meets the goal" in result.err
    assert [row["cycles"] for row in json.loads(result.out)["rows"]] == [int(row["cycles"]) for row in rows]
