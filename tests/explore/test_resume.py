import csv
import shutil
from pathlib import Path

import pytest

from npusim import NpusimError
from npusim.explore import Figures, Row, sweep
from npusim.explore.store import Store

VARY = {"cores": "0..3", "dram.bytes_per_second": "1GB..4GB:+1GB"}
SAMPLE = Path(__file__).parent / "samples" / "sweep-1.csv"


def run(model, path, vary=VARY, **options):
    return sweep(model, vary, path, **{"shapes": {"rows": 16}, "jobs": 1} | options)


@pytest.fixture(scope="module")
def clean(model, tmp_path_factory):
    """The text of a sweep that ran to its end."""
    path = tmp_path_factory.mktemp("clean") / "out.csv"
    run(model, path)
    return path.read_text()


def test_an_interrupted_sweep_keeps_its_rows_and_resumes(model, clean, tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    path = tmp_path / "out.csv"
    with pytest.raises(KeyboardInterrupt):
        run(model, path, progress=interrupt)
    assert len(path.read_text().splitlines()) == 1 + 8
    assert run(model, path).resumed == 8
    assert path.read_text() == clean


@pytest.mark.parametrize("lost", [3, 14, 20, 60])
def test_a_last_row_that_was_cut_off_is_computed_again(model, clean, tmp_path, lost):
    (path := tmp_path / "out.csv").write_text(clean[:-lost])
    assert run(model, path).resumed == 15
    assert path.read_text() == clean


def test_more_values_extend_the_file(model, clean, tmp_path):
    run(model, path := tmp_path / "out.csv", {"dram.bytes_per_second": [2e9], "cores": [3, 1]})
    assert run(model, path).resumed == 2
    assert path.read_text() == clean


def rounded(text):
    seconds = list(csv.DictReader(text.splitlines()))[-1]["seconds"]
    return f"{float(seconds):.1E}".join(text.rsplit(seconds, 1))


def reordered(text):
    header, *rows = text.splitlines(keepends=True)
    return "".join([header, *sorted(rows, reverse=True)])


@pytest.mark.parametrize(
    ("resave", "kept"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), 16),
        (lambda text: text.replace("\n", "\n\n,,,\n"), 16),
        (lambda text: text.replace("\n", ",,\n"), 16),
        (lambda text: text.replace("cores,", "Cores,", 1).replace("true", "TRUE"), 16),
        (lambda text: text.replace("4000000000", "4E+09"), 16),
        (reordered, 16),
        (rounded, 15),
    ],
)
def test_a_file_from_a_spreadsheet_gives_the_same_result(model, clean, tmp_path, resave, kept):
    (path := tmp_path / "out.csv").write_bytes(resave(clean).encode())
    assert run(model, path).resumed == kept
    assert path.read_text() == clean


@pytest.mark.parametrize(
    ("resave", "cause"),
    [
        (lambda text: text.replace(",", ";").encode(), "semicolons"),
        (lambda text: b"My sweep\n" + text.encode(), "no title"),
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace("check\n", "check,notes\n").encode(), "differ in 'notes'"),
        (lambda text: text.encode() + b"Total,16\n", "out.csv:18"),
        (lambda text: text.replace(",2,h", ",3,h").encode(), "format 3.*upgrade"),
        (lambda text: b"my only copy of something else", "not the header of a sweep"),
    ],
)
def test_any_other_file_is_refused_and_left_alone(model, clean, tmp_path, resave, cause):
    (path := tmp_path / "out.csv").write_bytes(resave(clean))
    with pytest.raises(NpusimError, match=cause):
        run(model, path)
    assert path.read_bytes() == resave(clean)


@pytest.mark.parametrize(
    "other",
    [
        {"weights": "int8"},
        {"set": {"launch_cycles": 1}},
        {"shapes": {"rows": 8}},
        {"vary": VARY | {"cores": 1}},
    ],
)
def test_rows_of_another_sweep_are_neither_used_nor_lost(model, clean, tmp_path, other):
    (path := tmp_path / "out.csv").write_text(clean)
    with pytest.raises(NpusimError, match="not of this sweep"):
        run(model, path, **other)
    assert path.read_text() == clean
    assert run(model, path, restart=True, **other).resumed == 0


def test_a_model_counts_by_its_content(model, clean, tmp_path):
    (path := tmp_path / "out.csv").write_text(clean)
    moved = Path(shutil.copy(model, tmp_path / "moved.onnx"))
    assert run(moved, path).resumed == 16
    moved.write_bytes(moved.read_bytes().replace(b"second", b"latter"))
    with pytest.raises(NpusimError, match="not of this sweep"):
        run(moved, path)


def test_text_is_no_formula_and_comes_back_unchanged(tmp_path):
    store = Store(tmp_path / "out.csv", ["name"], False, lambda design: "h" + design["name"])
    row = Row({"name": "=1+1"}, Figures(status="illegal", reason='@SUM(A1), "x"'))
    store.write([row], marked=True)
    (written,) = csv.DictReader(store.path.read_text().splitlines())
    assert written["name"] == "'=1+1" and written["reason"].startswith("'@")
    assert store.read([row.design]) == {0: row.outcome}


def test_the_sample_of_format_1_loads():
    store = Store(SAMPLE, ["cores"], False, lambda design: f"h{design['cores']}")
    illegal, legal = store.read([{"cores": 0}, {"cores": 2}]).values()
    assert (illegal.status, legal.status, legal.cycles) == ("illegal", "ok", 12_000)
