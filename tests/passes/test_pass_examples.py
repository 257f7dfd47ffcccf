import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from npusim.passes.pipeline import ON_REQUEST, PIPELINE

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples/passes")
    return lambda name: (runpy.run_path(str(ROOT / f"examples/passes/{name}.py")), capsys.readouterr().out)


def test_integer_shift(example):
    names, text = example("integer_shift")
    for result in (names["before"], names["after"]):
        assert result.outputs["y"].tolist() == [[-36210, -200 * 29 + 55 * 31]]
    assert "(tensor<1x2xi8>, tensor<2x2xi8>) -> tensor<1x2xi32>" in text
    assert (names["fault"].stage, names["fault"].sources) == ("forgetful_shift", ["matmul_integer"])


def test_mixed_precision(example):
    names, text = example("mixed_precision")
    assert re.findall(r"npusim.layer_norm.*x(\w+)>", text) == ["f32", "bf16", "f32", "bf16"]
    empty, shared, moved = names["errors"].values()
    assert 0 < shared < moved < empty


def test_softmax_decomposed(example):
    names, _ = example("softmax_decomposed")
    before, after = names["before"], names["after"]
    np.testing.assert_array_equal(before.outputs["y"], after.outputs["y"])
    assert after.report.cycles > before.report.cycles


def test_norm_activation(example):
    names, text = example("norm_activation")
    (before, fused), (written, apart) = names["results"].values()
    assert fused.report.dram_bytes == before.report.dram_bytes / 2
    assert apart.report.cycles == written.report.cycles
    assert "its rows have 833 elements" in text


def test_the_manual_names_every_pass_and_rule():
    manual = (ROOT / "docs/passes.md").read_text(encoding="utf-8")
    names = {each.name for known in (*PIPELINE, *ON_REQUEST) for each in (known, *known.rules)}
    assert {name for name in names if f"`{name}`" not in manual} == set()
