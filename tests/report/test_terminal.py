import io
import re

import pytest
from rich.console import Console

from npusim.report import print_report, units
from npusim.report.folding import fold


def printed(report, width=80, **options):
    out = io.StringIO()
    print_report(report, Console(file=out, width=width), **options)
    return out.getvalue()


def test_layers_fold_and_keep_the_numbers_that_they_share(op):
    ops = [op(f"layer.{i}/fc{j}", macs=j) for i in range(3) for j in (1, 2)]
    assert [(row.name, len(row.ops), row.cycles) for row in fold(ops)] == [
        ("layer.*/fc1", 3, 300),
        ("layer.*/fc2", 3, 300),
    ]


def test_the_table_names_the_limit_and_the_totals(op, report):
    ops = [op("a.0", 1000), op("a.1", 1000), op("b", 6000, bound="dma")]
    text = printed(report(ops, changes=["f32 became f16"], calibration="fitted to 12 runs"))
    assert re.search(r"a\.\* +matmul +matrix +2 +2,000 +25\.0%", text)
    assert re.search(r"Limited by +dma +for 75\.0%, then matrix for 25\.0%", text)
    assert "8,000 cycles at 1 GHz" in text
    assert "f32 became f16" in text and "fitted to 12 runs" in text
    assert "nergy" not in text


def test_rows_that_do_not_fit_are_summed(op, report):
    ops = [op("x" * (i + 1), 1000 + i) for i in range(40)]
    assert re.search(r"\(all others\) +matrix +10 +10,045", printed(report(ops)))


def test_ops_at_no_cost_are_only_counted(op, report):
    text = printed(report([op("fc"), op("flatten", 0, macs=0, dram_bytes=0)]))
    assert "flatten" not in text and "1 op at no cost" in text


def test_energy_is_given_per_op_and_per_token(op, report):
    text = printed(report([op("a", joules=2e-6), op("b", joules=6e-6)], joules=8e-6), tokens=2)
    assert "6 uJ" in text and "8 uJ  4 uJ per token" in text


def test_host_ops_and_a_full_memory_are_warned_of(op, report):
    limits = {"host_ops": ["sort"], "complete": False, "capacity_bytes": {"scratchpad": 1024}}
    text = printed(report([op("sort", bound="host")], **limits), width=200)
    assert "1 op on the host is not counted: sort" in text
    assert "needs 4 KiB of scratchpad, and the target has 1 KiB" in text


def test_names_stay_text(op, report):
    name = "[/red]\x1b[2J:smile:"
    text = printed(report([op(name, op=name)], target=name, changes=[name]), width=200)
    assert "\x1b" not in text
    assert text.count(r"[/red]\x1b[2J:smile:") == 4


@pytest.mark.parametrize("width", [80, 110, 160])
def test_long_names_leave_each_row_on_one_line(op, report, width):
    row = op(
        "/encoder" * 30 + "/end", 10**12, op="matmul+add" * 9, bound="overhead", dram_bytes=999, joules=1
    )
    text = printed(report([row], joules=1.0), width)
    assert re.search(r"/end +matmul.* overhead +1 +1,000,000,000,000 +100\.0%.* 1 J\n\s*\nTime", text)


def test_an_empty_report_prints(report):
    assert "0 cycles" in printed(report([]))


def test_units_round_into_the_next_one():
    assert [units.count(n) for n in (0, 999, 999_600, 1234)] == ["0", "999", "1M", "1.23k"]
    assert units.duration(1234.5) == "1,234 s"
    assert units.size(3 << 19) == "1.5 MiB"
