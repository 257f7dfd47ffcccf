"""Reports against sums done on paper."""

import json
from math import ceil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.ir import F16, F32, I8, I32, Builder, Extent
from npusim.quant import INT4, INT8, Format
from npusim.schedule import schedule
from npusim.timing import Report, load_reports, time_program, time_runs
from npusim.timing.trace import trace
from tests.schedule.workloads import build, decoder
from tests.timing.toy import PINS, SAMPLES, estimate, linear, toy, weights


def test_the_example_in_the_manual():
    report = estimate(linear(), toy(), PINS)
    (op,) = report.ops
    assert report.cycles == 20 + 10 + 512 + 128 + 2 * 302 + 10 + 128 == 1412
    assert (op.matrix_cycles, op.dma_cycles, op.bound) == (2 * 302, 512 + 4 * 128, "dma")
    assert (op.busy_cycles, op.stalls) == (768, {"matrix": 604, "latency": 20, "launch": 20})
    assert (op.macs, op.dram_bytes, op.weight_bytes) == (64 * 32 * 64, 8192 + 4096 + 4096, 4096)
    assert report.peak_bytes == {"dram": 16384, "scratchpad": 8192 + 4 * 2048}
    assert report.seconds == 1412e-9


@given(*[st.integers(1, 300)] * 3, *[st.integers(1, 40)] * 2, st.sampled_from(["weight", "output", "input"]))
def test_an_array_without_overlap_follows_the_systolic_formulas(m, n, k, rows, columns, dataflow):
    shape = {"matrix__rows": rows, "matrix__columns": columns, "matrix__dataflow": dataflow}
    target = toy(
        **shape, matrix__overlap="none", scratchpad__bytes=2**50, dram__bytes_per_second=float("inf")
    )
    along_rows, along_columns, streamed = {"weight": (k, n, m), "output": (m, n, k), "input": (k, m, n)}[
        dataflow
    ]
    fold = rows * (dataflow != "output") + rows + columns + streamed - 2
    expected = ceil(along_rows / rows) * ceil(along_columns / columns) * fold
    assert estimate(linear(m, n, k, I8), target).ops[0].matrix_cycles == expected


def test_two_by_two_on_an_output_stationary_array_takes_four_cycles():
    target = toy(matrix__rows=2, matrix__columns=2, matrix__dataflow="output")
    assert estimate(linear(2, 2, 2), target).ops[0].matrix_cycles == 4


@pytest.mark.parametrize(
    ("held", "row_bytes"),
    [
        (Format(INT4, group=32), 100 + 7 * 2),
        (Format(INT8), 200 + 2),
        (Format(INT4, False, 128, zero="point"), 100 + 2 * 2 + 1),
    ],
)
def test_packed_weights_are_counted_with_their_scales(held, row_bytes):
    (op,) = estimate(linear(1, 48, 200, held=held), toy(), {"fc": {"tile": {"k": 200}}}).ops
    assert (op.weight_bytes, op.dram_bytes) == (48 * row_bytes, 48 * row_bytes + 2 * 200 + 2 * 48)


def test_smaller_groups_cost_compute():
    target = toy(weights__scale_engine="vector", weights__scales_per_cycle=4)
    for group in (16, 64):
        (op,) = estimate(linear(8, 32, 128, held=Format(INT4, group=group)), target).ops
        assert op.vector_cycles == 8 * 32 * (128 // group) // 4


@pytest.mark.parametrize(
    ("rate", "cycles"),
    [({"weights__unpack_per_cycle": 4}, 32 * 128 // 4), ({"weights__scales_per_cycle": 4}, 32 * 8 // 4)],
    ids=["unpacking", "scaling"],
)
def test_each_chosen_expert_pays_for_its_codes(rate, cycles):
    target = toy(
        **rate, weights__unpack_engine="vector", weights__scale_engine="vector", scratchpad__bytes=2**20
    )
    b = Builder()
    x, chosen = b.input("x", (1, 1, 128), F16), b.input("chosen", (1, 3), I32)
    graph = b.build({"y": b.indexed_matmul(x, b.input("w", (8, 32, 128), Format(INT4, group=16)), chosen)})
    assert estimate(graph, target).ops[0].vector_cycles == 3 * cycles


@given(st.integers(1, 40), st.integers(1, 40), st.booleans(), st.integers(0, 9), st.integers(-5, 5))
def test_attention_counts_only_visible_keys(queries, keys, causal, window, shift):
    b = Builder()
    q, k = b.input("q", (1, 2, queries, 4)), b.input("k", (1, 1, keys, 4))
    graph = b.build({"y": b.attention(q, k, k, scale=1.0, causal=causal, window=window, shift=shift)})
    behind = np.arange(queries)[:, None] + keys - queries + shift - np.arange(keys)
    visible = (behind >= (0 if causal else -99)) & (behind < (window or 99))
    assert estimate(graph, toy()).macs == 2 * visible.sum() * (4 + 4)


def test_a_strided_view_pays_for_each_run_and_a_reshape_is_free():
    b = Builder()
    x = b.input("x", (8, 4, 2))
    part = b.slice(x, starts=(0, 0, 0), sizes=(8, 2, 2), steps=(1, 1, 1))
    graph = b.build({"copied": part, "same": b.reshape(x, shape=(64,))})
    copied, same = estimate(graph, toy(dma__burst_bytes=32, dma__run_cycles=3)).ops
    assert copied.dma_cycles == 8 * 32 // 16 + 7 * 3 + 128 // 16
    assert same.cycles == 0


def test_gather_and_a_cache_update_move_only_their_rows():
    b = Builder()
    rows = b.gather(weights(b, (50_000, 64)), b.input("ids", (3,), I32))
    cache = b.update(b.input("cache", (Extent(4096, "length"), 64), F16), rows, axis=0)
    report = estimate(b.build({"new": cache}, {"cache": "new"}), toy(scratchpad__resident_share=0))
    assert [op.dram_bytes for op in report.ops] == [12 + 2 * 384, 2 * 384]
    assert report.peak_bytes["dram"] == (50_000 + 4096 + 3) * 128 + 12


def test_a_host_op_costs_its_transfers_and_leaves_the_report_incomplete():
    b = Builder()
    graph = b.build({"y": b.emit("erf", [b.input("x", (400,), F32)], {}, host=True).result})
    report = estimate(graph, toy())
    assert (report.cycles, report.ops[0].bound) == (20 + 20 + 3200 // 16, "host")
    assert (report.complete, report.host_ops) == (False, ["erf"])


def test_padding_is_charged_but_its_macs_are_not_counted():
    graph, pins = linear(Extent(64, "tokens")), {"fc": {"tile": {"m": 8}}}
    exact, blocks, static = (
        estimate(graph, toy(policy__extent_block=block), pins, {"tokens": 9}) for block in (1, 32, 0)
    )
    assert blocks.cycles == estimate(graph, toy(), pins, {"tokens": 32}).cycles > exact.cycles
    assert static.cycles == estimate(graph, toy(), pins).cycles
    assert exact.macs == blocks.macs == static.macs == 9 * 32 * 64


def test_energy_is_the_sum_of_its_parts():
    target = toy(energy__mac_pj__f16=2, energy__dram_pj=100, energy__scratchpad_pj=1)
    on_chip = 16384 + 2 * (8192 + 2048 + 2048)
    assert estimate(linear(), target, PINS).joules == pytest.approx((2 * 131072 + 1638400 + on_chip) * 1e-12)
    assert estimate(linear(), toy()).joules is None


@pytest.mark.parametrize(("count", "tolerance"), [(0, 0), (20, 0), (50, 0.01)])
def test_runs_add_up(count, tolerance):
    program = schedule(build(decoder, lambda most: most), toy())
    runs = [{"tokens": 1, "context": length + 1} for length in range(count)]
    total, each = time_runs(program, runs), [time_program(program, extents) for extents in runs]
    assert total.cycles == pytest.approx(sum(report.cycles for report in each), rel=tolerance, abs=0)
    assert total.macs == sum(report.macs for report in each)


def test_the_stored_report_loads_and_a_newer_one_is_refused(tmp_path):
    report = estimate(linear(), toy(), PINS)
    assert load_reports(SAMPLES / "toy-report.json")["report"].ops == report.ops
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    for text, message in [('{"format": 2}', "upgrade"), ('{"format": 1}', "not a report"), ("{", "as JSON")]:
        (tmp_path / "report.json").write_text(text)
        with pytest.raises(NpusimError, match=message):
            load_reports(tmp_path / "report.json")


def slices(timeline, track):
    events = timeline["traceEvents"]
    return [
        (event["args"]["start"], event["args"]["cycles"]) for event in events if event.get("cat") == track
    ]


def test_the_trace_shows_the_example():
    timeline = trace(schedule(linear(), toy(), PINS))
    assert slices(timeline, "ops") == [(0, 1412)]
    assert slices(timeline, "matrix") == [(670, 302), (972, 302)]


@pytest.mark.parametrize("graph", [linear(4096, 4096, 4096), build(decoder, lambda most: most)])
@pytest.mark.parametrize("limit", [3, 200])
def test_a_trace_is_bounded_and_reaches_the_end(graph, limit):
    program = schedule(graph, toy())
    timeline = trace(program, max_slices=limit)
    assert sum(event["ph"] == "X" for event in timeline["traceEvents"]) <= limit
    assert sum(slices(timeline, "ops")[-1]) == time_program(program).cycles


@pytest.mark.parametrize("whole", [round, int])
@pytest.mark.parametrize("clock_hz", [1.3e9, 0.94e9, 7e9])
def test_slices_of_a_track_do_not_overlap_in_whole_nanoseconds(clock_hz, whole):
    """Perfetto reads `ts` and `dur` one by one, by rounding or by truncating."""
    ends = {}
    for event in trace(schedule(linear(900, 700, 500), toy(clock_hz=clock_hz)))["traceEvents"]:
        if event["ph"] == "X":
            start = whole(event["ts"] * 1000)
            assert start >= ends.get(event["tid"], 0)
            assert abs(start - event["args"]["start"] * 1e9 / clock_hz) <= 0.5001
            ends[event["tid"]] = start + whole(event["dur"] * 1000)
