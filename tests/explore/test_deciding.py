"""Goals, the best design, several models, and the search."""

import json
from math import log

import pytest

import npusim
from npusim import NpusimError
from npusim.explore import sweep
from npusim.explore.goals import parse_goal
from npusim.explore.search import Score, Search
from npusim.explore.space import designs, read_axes
from tests.explore.test_sweep import DECODER, SHAPES, quick

COLUMNS = {"m": ["seconds", "watts", "area_mm2", "joules", "dram_bytes", "tokens_per_second"]}


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("seconds<=3ms", 0.003), ("seconds < 250 us", 250e-6), ("seconds<=2s", 2), ("watts<=500mW", 0.5),
        ("area_mm2<=2.5mm2", 2.5), ("joules<1e1uJ", 1e-5), ("dram_bytes<=1MiB", 2**20),
        ("m:tokens_per_second>=20/s", 20),
    ],
)  # fmt: skip
def test_goals_take_units(text, limit):
    assert parse_goal(text, COLUMNS).limit == limit


@pytest.mark.parametrize(
    ("text", "message"),
    [("seconds<=2W", "such as 2, or 2s"), ("seconds<=2MiB", "or 2s"), ("x:seconds<=1", "no model 'x'")],
)
def test_a_wrong_unit_or_model_is_refused(text, message):
    with pytest.raises(NpusimError, match=message):
        parse_goal(text, COLUMNS)


def test_memory_is_not_free_and_the_best_design_is_the_smallest_that_will_do(model):
    vary = {"cores": "1,2,4", "scratchpad.bytes": "1MiB,32MiB"}
    listed = quick(model, vary)
    assert {row["scratchpad.bytes"] for row in listed.front} == {2**20}
    two = next(row for row in listed.rows if row["cores"] == 2)
    result = quick(model, vary, goals=[f"cycles<={two['cycles']}"])
    assert result.best[0].design == two.design and "cycles" in result.objectives
    assert result.to_dict()["best"] == {
        "design": two.design,
        "area_mm2": two["area_mm2"],
        "watts": two["watts"],
    }


def test_one_layer_can_vary(model):
    rows = quick(model, {"weights:second": "none,int4"}, weights="int8").rows
    for row in rows:
        mixed = npusim.compile(
            npusim.load(model, SHAPES), weights={"*": "int8", "second": row["weights:second"]}
        )
        assert row["weight_bytes"] == mixed.estimate().weight_bytes
    assert rows[0]["weight_bytes"] > rows[1]["weight_bytes"]


def test_a_design_must_meet_the_goals_of_every_model(model, cli, tmp_path):
    vary, request = (
        {"cores": "1,4", "dram.bytes_per_second": "8GB,32GB"},
        {"prompt_tokens": 8, "new_tokens": 3},
    )
    graphs = sweep(model, vary, shapes={"rows": 4096}, jobs=1).rows
    decoders = sweep(DECODER, vary, weights="int4:g32", jobs=1, **request).rows
    seconds, rate = graphs[3]["seconds"] * 1.01, decoders[1]["tokens_per_second"] * 0.99
    arguments = [
        "sweep", model, DECODER, "--shape", "rows=4096", "--for", f"{DECODER}:weights=int4:g32", "--jobs", 1,
        "--prompt-tokens", 8, "--new-tokens", 3, *(f"--vary={key}={values}" for key, values in vary.items()),
        f"--goal=model.onnx:seconds<={seconds}", f"--goal=tokens_per_second>={rate}", "-o", tmp_path / "both.csv",
    ]  # fmt: skip
    found = json.loads(cli(*arguments, "--json").out)
    assert [row["cycles"] for row in found["rows"]] == [
        row["cycles"] for pair in zip(graphs, decoders) for row in pair
    ]
    assert found["best"]["design"] == graphs[3].design
    again = cli(*arguments, "--html", tmp_path / "both.html").out
    assert "a row for each model, 8 ok" in again
    assert "8 taken from the file" in again and "Best design: cores = 4" in again


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_the_best_of_5000_in_300(seed):
    axes = read_axes(
        {
            "cores": "1..10",
            "matrix.rows": "8..80:+8",
            "scratchpad.bytes": "1..10",
            "dram.bytes_per_second": "1..5",
        }
    )

    def area(design):
        cores, rows, memory, bandwidth = design.values()
        return cores * (0.3 + rows / 30 + memory / 4) + 2 * bandwidth

    def score(design):
        cores, rows, memory, bandwidth = design.values()
        seconds = max(300 / cores / rows, (1 + 12 / memory / cores) / bandwidth) + 1 / cores
        miss = max(log(seconds / 1.9), 0)
        return Score(miss, area(design), miss)

    tried = []
    Search(axes, lambda some: tried.extend(some) or list(map(score, some)), area, 300, seed).run()
    assert len(tried) <= 300 and min(map(score, tried)) <= (0, 1.02 * min(map(score, designs(axes)))[1])


def test_a_search_keeps_to_its_budget_and_resumes(model, tmp_path):
    vary = {"cores": "1..64", "matrix.rows": "8..512:+8", "matrix.columns": "8..512:+8"}
    options = {"output": tmp_path / "found.csv", "goals": ["seconds<=20us"], "budget": 24}
    first, again = (quick(model, vary, **options) for _ in range(2))
    assert len(first.rows) == again.resumed <= 24 and first.rows == again.rows
    assert first.best[0]["area_mm2"] == min(
        row["area_mm2"] for row in first.rows if row.runs and row["seconds"] <= 20e-6
    )
    with pytest.raises(NpusimError, match="search with --budget"):
        quick(model, vary)
