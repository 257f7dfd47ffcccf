"""The calibrated targets, and what their reports claim."""

import pytest

import npusim
from npusim import NpusimError
from npusim.ir import BF16, F16, Builder
from npusim.target import load_target
from npusim.target.evidence import is_as_measured
from tests.timing.toy import linear, weights

CHIPS = ["tpu-v3", "tpu-v4", "gemmini", "intel-npu3720", "intel-npu4", "rk3588", "rk3576"]


def claim(graph, target="tpu-v4", **options):
    return npusim.compile(graph, target, **options).estimate().calibration


@pytest.mark.parametrize("name", CHIPS)
def test_a_chip_is_as_it_was_calibrated(name):
    target = load_target(name)
    assert target.calibration.evidence
    assert is_as_measured(target), "after a change, run `python -m benchmarks.calibration FOLDER --refit`"
    assert 0 < sum(source.startswith("fitted") for source in target.sources.values()) <= 12


@pytest.mark.parametrize(
    ("name", "operand", "tops"),
    [("tpu-v3", "bf16", 123 / 2), ("tpu-v4", "bf16", 275), ("rk3588", "i8", 6.1), ("gemmini", "i8", 0.512)],
)
def test_peaks_are_the_data_sheets(name, operand, tops):
    target = load_target(name)
    assert 2 * target.macs_per_cycle(operand) * target.clock_hz == pytest.approx(tops * 1e12, rel=0.01)


@pytest.mark.parametrize(
    ("name", "taken", "refused", "alternative"),
    [
        ("rk3588", ("int8:g128", "int8"), ("int4", None), "int8 per channel or in groups of 128"),
        ("rk3576", ("int4:g32", None), ("int4:asym", None), "in groups of 64"),
        ("rk3576", ("int8", "int8"), ("int4", "int8"), "symmetric, with float activations"),
        ("intel-npu4", ("int4:g128", None), ("int4:asym", None), "symmetric"),
        ("tpu-v4", ("int8", None), ("int4", None), "int8 per channel"),
        ("tpu-v3", (None, None), ("int8", None), "no quantised weights"),
    ],
)
def test_weight_formats(name, taken, refused, alternative):
    graph = linear(4, 64, 512)
    assert npusim.compile(graph, name, weights=taken[0], activations=taken[1]).estimate().complete
    with pytest.raises(NpusimError, match=f"It takes .*{alternative}"):
        npusim.compile(graph, name, weights=refused[0], activations=refused[1])


def test_a_report_states_the_error_of_its_kind_of_work():
    (entry,) = (entry for entry in load_target("tpu-v4").calibration.evidence if entry.work == "matmul")
    expected = f"matmul: {entry.error:.1%} mean error on {entry.rows} held-out measurements"
    assert claim(linear(512, 512, 512)) == expected
    assert claim(linear(512, 512, 512), set={"cores": 2, "description": "the same chip"}) == expected


def test_unlike_work_is_extrapolated():
    assert "extrapolated to bf16 x bf16" in claim(linear(512, 512, 512, BF16))
    assert "extrapolated to this size or shape" in claim(linear(1, 4096, 4096))
    assert "extrapolated to this size or shape" in claim(linear(32768, 32768, 512))
    assert claim(linear(), "intel-npu4").startswith("extrapolated: there is no held-out measurement")
    assert claim(linear(), "generic").startswith("uncalibrated")


def test_a_model_is_judged_by_its_parts():
    b = Builder()
    graph = b.build({"y": b.softmax(b.matmul(b.input("x", (512, 512), F16), weights(b, (512, 512))))})
    text = claim(graph)
    assert text.startswith("ops were measured alone")
    assert "; matmul, " in text
    assert "; vector, " in text


def test_a_changed_chip_is_extrapolated(tmp_path):
    (file := tmp_path / "wider.toml").write_text('extends = "tpu-v4"\nmatrix.arrays = 8')
    for text in (claim(linear(), set={"cores": 4}), claim(linear(), file)):
        assert text.startswith("extrapolated: keys have changed")


def test_each_phase_of_a_decoder_has_its_own_error():
    request = npusim.llm.estimate("qwen3-0.6b", "rk3588", weights="int8", activations="int8", new_tokens=3)
    for phase in ("prefill", "decode"):
        assert getattr(request, phase).calibration.startswith(f"{phase}: ")
        assert "extrapolated" not in getattr(request, phase).calibration
