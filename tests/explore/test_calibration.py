"""Calibration finds a hidden chip again from its times, and is honest about what it cannot find."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from onnx import TensorProto, helper, save

import npusim
from npusim import NpusimError
from npusim.explore.calibration import Measurement, Work, calibrate, hold_out, predict, read_measurements
from npusim.target import load_target
from npusim.target.evidence import is_as_measured
from tests.guides import follow

SAMPLE = Path(__file__).parent / "samples" / "measurements.csv"
HIDDEN = {"launch_cycles": 2500, "dram.bytes_per_second": 24e9, "matrix.efficiency": 0.6}
PRODUCTS = [(1, 64, 64), (8, 32, 32), (1, 512, 512), (1, 1024, 2048), (2, 2048, 2048), (64, 256, 256)]
PRODUCTS += [(256, 256, 512), (512, 512, 512), (512, 1024, 768)]


def product(m, k, n):
    a, b, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape)
        for name, shape in (("a", (m, k)), ("b", (k, n)), ("y", (m, n)))
    )
    return helper.make_model(
        helper.make_graph([helper.make_node("MatMul", "ab", "y")], "product", [a, b], [y])
    )


@cache
def measured():
    """Times of the hidden chip, taken the way a user would."""
    reports = (npusim.compile(npusim.load(product(*shape)), set=HIDDEN).estimate() for shape in PRODUCTS)
    return [
        Measurement(Work("matmul", "x".join(map(str, shape))), report.seconds)
        for shape, report in zip(PRODUCTS, reports)
    ]


@pytest.fixture
def table(tmp_path):
    def write(text):
        (path := tmp_path / "runs.csv").write_text(text, encoding="utf-8", newline="")
        return path

    return write


def test_it_finds_the_hidden_chip_and_writes_it(tmp_path):
    result = calibrate(measured(), "generic", list(HIDDEN), tmp_path / "mine.toml")
    assert {key.name: key.after for key in result.keys} == pytest.approx(HIDDEN, rel=0.03)
    (score,) = result.scores
    assert (score.fitted_rows, score.held_out_rows) == (6, 3)
    assert score.held_out_after < 0.02 < 0.3 < score.held_out_before

    written = load_target(tmp_path / "mine.toml")
    assert all(written.source(key).startswith("fitted") for key in HIDDEN)
    report = npusim.compile(npusim.load(product(128, 256, 256)), written).estimate()
    assert re.fullmatch(
        r"expect an error of about [12]%, the mean over 3 held-out measurements of single matmuls",
        report.calibration,
    )
    assert "# Time to start each op." in (tmp_path / "mine.toml").read_text()


def test_held_out_rows_take_no_part_in_the_fit():
    rows = [row._replace(held_out=held) for row, held in zip(measured(), hold_out(measured()))]
    spoiled = [row._replace(time=row.time * 5) if row.held_out else row for row in rows]
    clean, dirty = (calibrate(each, "generic", ["launch_cycles"]) for each in (rows, spoiled))
    assert clean.keys == dirty.keys
    assert dirty.scores[0].held_out_after > 0.8 > clean.scores[0].held_out_after


def test_rows_of_one_shape_or_model_stay_together():
    works = [Work(op, str(size)) for size in range(1, 7) for op in ("add", "relu")]
    works += [Work(op, model=model) for model in "abc" for op in ("prefill", "decode")]
    held = hold_out([Measurement(work, time) for time, work in enumerate(works, 1)])
    assert [work.model or work.shape for work, out in zip(works, held) if out] == [*"2255bb"]
    with pytest.raises(NpusimError, match="held_out differs"):
        hold_out([Measurement(works[0], 1, held_out=True), Measurement(works[1], 1, held_out=False)])


def test_it_says_which_keys_the_rows_leave_open(tmp_path):
    rows = [Measurement(Work("relu", str(size)), 3000 + size / 10, True) for size in range(64, 640, 64)]
    keys = ["launch_cycles", "dma.load_latency_cycles", "matrix.issue_cycles"]
    result = calibrate(rows, "generic", keys, tmp_path / "open.toml")
    launch, _, issue = result.keys
    assert "cannot tell it from dma.load_latency_cycles" in launch.doubt
    assert "changes no prediction" in issue.doubt
    assert issue.after == issue.before
    assert result.target.source("matrix.issue_cycles") == "assumed"
    assert result.target.source("launch_cycles").endswith("do not determine it")


def test_a_file_is_updated_in_place_or_extended_from_another_folder(tmp_path):
    (base := tmp_path / "chip.toml").write_text(
        '# Mine.\nextends = "generic"\nlaunch_cycles = 9  # a guess\n'
    )
    (tmp_path / "out").mkdir()
    child = calibrate(measured(), base, ["launch_cycles"], tmp_path / "out" / "child.toml", set={"cores": 1})
    assert 'extends = "../chip.toml"' in (tmp_path / "out" / "child.toml").read_text()
    assert child.target.cores == 1
    with pytest.raises(NpusimError, match="cannot also extend"):
        calibrate(measured(), tmp_path / "out" / "child.toml", ["launch_cycles"], base)

    same = calibrate(measured(), base, ["launch_cycles"], base)
    assert same.target.launch_cycles > 2000
    assert re.match(r'# Mine.\nextends = "generic"\nlaunch_cycles = \d+ +# a guess\n', base.read_text())


def test_without_held_out_rows_the_target_stays_uncalibrated():
    result = calibrate(measured()[:1], "tpu-v4", ["launch_cycles"])
    assert (
        npusim.compile(npusim.load(product(8, 8, 8)), result.target)
        .estimate()
        .calibration.startswith("uncal")
    )


def test_models_are_predicted_as_a_user_would_ask(table, tmp_path):
    save(product("rows", 64, 32), tmp_path / "open.onnx")
    rows = read_measurements(
        table(
            "op,model,shape,weights,prompt_tokens,new_tokens,seconds\n"
            "model,open.onnx,rows=16,,,,1\nprefill,smollm2-135m,,int4,9,4,1\ndecode,smollm2-135m,,int4,9,4,1\n"
        )
    )
    request = npusim.llm.estimate("smollm2-135m", weights="int4", prompt_tokens=9, new_tokens=4)
    whole = npusim.compile(npusim.load(product(16, 64, 32))).estimate()
    assert predict(rows, load_target()) == [whole.cycles, request.prefill.cycles, request.decode.cycles / 3]


def test_single_instructions_by_hand():
    target = load_target(Path(__file__).parents[1] / "samples" / "toy.toml", {"scratchpad.latency_cycles": 3})
    works = [Work(op, "1600") for op in ("load", "store", "copy", "copy_on_chip")]
    works.append(Work("array", "1x16x8x8", filters=16))
    expected = [10 + 100, 10 + 100, 20 + 200, 3, 16 + 64 + 30]
    assert predict([Measurement(work, 1) for work in works], target) == expected


def test_a_spreadsheets_file_reads_like_the_clean_one(table):
    text = SAMPLE.read_text().upper().replace(",", ";").replace("\n", "\r\n;;\r\n")
    saved = read_measurements(table("\ufeffRuns of Monday;;\r\n" + text + "# a remark\r\n"))
    assert [row[:4] for row in saved] == [row[:4] for row in read_measurements(SAMPLE)]


def test_a_column_that_is_not_used_draws_a_warning(table):
    result = calibrate(table("op,shape,groups,cycles\nadd,64,2,900\nadd,128,2,950"), "generic")
    (warning,) = result.warnings
    assert "the column 'groups' is not used" in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("op,shape,cycles\n", "has 0 measurements"),
        ("op,shape,cycels\nadd,4,1", ":1: unknown column 'cycels'; did you mean 'cycles'"),
        ("op,shape,shape,cycles\nadd,4,4,1", "two columns 'shape'"),
        ("op,shape,cycles\nadd,4,4,1", ":2: a cell has no column name"),
        ("op;shape;seconds\nadd;4;1,5", "with a point for decimals"),
        ("op,shape,cycles\nadd,4,nan", "cycles is 'nan'"),
        ("op,shape,cycles,seconds\nadd,4,1,1", "exactly one"),
        ("op,shape,cycles\nmatmull,4,1", "did you mean 'matmul'"),
        ("op,shape,cycles\nadd,4,1\nmatmul,4x4,1", ":3: expected M x K x N"),
        ("op,shape,cycles\nadd,0x4,1", "a size of 0"),
        ("op,shape,cycles\nconv,1x3x8x8,1", "conv needs the column filters"),
        ("op,shape,filters,cycles\nconv,1x3x8x8,many,1", "filters is 'many'"),
        ("op,shape,filters,cycles\nconv,1x99999x8x8,99999,1", "past the limit"),
        ("op,shape,weights,cycles\nmatmul,4x4x4,int4,1", "matmul takes no weights"),
        ("op,shape,dtype,cycles\nadd,4,f64,1", "unknown dtype"),
        ("op,shape,held out,cycles\nadd,4,maybe,1", "write yes or no"),
        ("op,shape,held out,cycles\nadd,4,yes,1", "every row is held out"),
    ],
)
def test_a_bad_file_is_refused_and_harms_nothing(text, message, table, tmp_path):
    (output := tmp_path / "chip.toml").write_text("precious")
    with pytest.raises(NpusimError, match=message):
        calibrate(table(text), "generic", ["launch_cycles"], output)
    assert output.read_text() == "precious"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("launch_cycle", "did you mean 'launch_cycles'"),
        ("cores", "only costs and rates"),
        ("matrix.rate.f16", "fit matrix.efficiency"),
        ("reduction_cycles", "--set reduction_cycles=10"),
    ],
)
def test_a_key_that_cannot_be_fitted_is_refused(key, message):
    with pytest.raises(NpusimError, match=message):
        calibrate(SAMPLE, "generic", [key])


def test_work_on_the_host_cannot_be_fitted():
    with pytest.raises(NpusimError, match="to the host"):
        calibrate([Measurement(Work("tanh", "64"), 1)], "gemmini")


def test_the_command(cli, tmp_path):
    keys, output = "launch_cycles,dram.bytes_per_second,weights.scales_per_cycle", tmp_path / "mine.toml"
    code, out, err = cli("calibrate", SAMPLE, "--fit", keys, "-o", output)
    assert code == 0
    assert re.search(r"vector +held out +2 +\d+\.\d% +\d\.\d%", out)
    assert "weights.scales_per_cycle is not determined" in err

    scores = json.loads(cli("calibrate", SAMPLE, "--target", output, "--json")[1])["scores"]
    stated = [entry.error for entry in load_target(output).calibration.evidence]
    assert [score["held_out_after"] for score in scores] == pytest.approx(stated, abs=0.001)
    assert cli("calibrate", SAMPLE, "-o", SAMPLE)[0] == 2


def test_the_guide(tmp_path):
    assert follow("docs/accuracy.md", tmp_path) == [0]
    assert (tmp_path / "runs.csv").read_text() == SAMPLE.read_text()


def test_a_file_that_pandas_saved_reads_as_the_clean_one(tmp_path):
    clean = "op,shape,filters,kernel,cycles,held_out\nconv,1x8x8x8,32,3,900,1\nadd,4096,,,100,\n"
    saved = (
        ",op,shape,filters,kernel,cycles,held_out\n0,conv,1x8x8x8,32.0,3.0,900.0,1.0\n1,add,4096,,,100.0,\n"
    )
    read = []
    for text in (clean, saved):
        (tmp_path / "runs.csv").write_text(text)
        read.append(read_measurements(tmp_path / "runs.csv"))
    assert read[0] == read[1]


def test_a_key_of_one_stack_is_fitted_and_written_in_place(tmp_path):
    text = (
        'extends = "generic"\n[stacks.fast]\nserves = "decoders"\n[stacks.slow]\ncpu_bytes_per_second = 1e9\n'
    )
    (chip := tmp_path / "chip.toml").write_text(text)
    key, rows = (
        "stacks.slow.cpu_bytes_per_second",
        [Measurement(Work("relu", str(2**n)), 1) for n in range(12, 18)],
    )
    rows = [
        row._replace(time=t, in_cycles=True)
        for row, t in zip(rows, predict(rows, load_target(chip, {key: 3e9})))
    ]
    fitted = calibrate(rows, chip, [key], chip).target
    assert fitted.stacks["slow.cpu_bytes_per_second"] == pytest.approx(3e9, rel=0.02)
    assert is_as_measured(fitted)
