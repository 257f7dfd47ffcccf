import os
import subprocess
import sys

import pytest
from hypothesis import given

from npusim.errors import NpusimError
from npusim.ir import F16, F32, Builder
from npusim.ops.tiling import Tiling
from npusim.quant import INT4, Format
from npusim.schedule import parse_pins, schedule
from npusim.schedule.explain import explain
from npusim.target import load_target
from npusim.target.strategies import targets
from npusim.testing.strategies import graphs
from npusim.tiles import Loop
from npusim.timing import time_program
from tests.schedule.exhaustive import fewest_cycles
from tests.schedule.workloads import fuse
from tests.timing.toy import PINS, estimate, linear, toy, weights

GENERIC = load_target("generic")


def loops(step):
    return [item[:3] for item in step.routine.walk() if isinstance(item, Loop)]


def layers(count, width=256):
    b = Builder()
    x = b.input("x", (64, width), F16)
    for index in range(count):
        with b.at(f"layer{index}"):
            x = b.softmax(b.matmul(x, weights(b, (width, width))))
    return b.build({"y": x})


@pytest.mark.parametrize(
    ("sizes", "keys"),
    [
        ((5, 8, 6), {"scratchpad__bytes": 120, "dram__bytes_per_second": 2e9}),
        ((4, 7, 4), {"cores": 2, "matrix__dataflow": "output", "dram__bytes_per_second": 4e9}),
        ((6, 5, 7), {"accumulator__bytes": 64, "matrix__overlap": "none", "dma__load_latency_cycles": 1}),
    ],
)
def test_the_schedule_is_within_2_percent_of_an_exhaustive_search(sizes, keys):
    program = schedule(linear(*sizes), toy(matrix__rows=2, matrix__columns=2, **keys))
    assert time_program(program).cycles <= 1.02 * fewest_cycles(program)


@pytest.mark.parametrize("element", [F32, F16])
def test_a_large_matmul_reaches_90_percent_of_peak(element):
    report = estimate(linear(4096, 4096, 4096, element), GENERIC)
    assert 4096**3 / report.cycles >= 0.9 * GENERIC.macs_per_cycle(element)


@pytest.mark.parametrize("group", [32, 128, None])
def test_one_row_of_int4_reaches_90_percent_of_the_bandwidth(group):
    report = estimate(linear(1, 4096, 4096, F32, Format(INT4, group=group)), GENERIC)
    assert report.weight_bytes / report.seconds >= 0.9 * GENERIC.dram.bytes_per_second


@given(graphs(), targets())
def test_every_op_has_a_cost(graph, target):
    program = schedule(graph, target)
    cycles = {op.name: op.cycles for op in time_program(program).ops}
    working = {program.split.owners[step.op].name for step in program.steps if step.op.results[0].type.size}
    assert all(cycles[name] > 0 for name in working)
    assert str(program) == str(schedule(graph, target))


def test_repeated_layers_share_their_routines():
    few, many = (schedule(layers(count), GENERIC) for count in (4, 40))
    assert len({step.routine for step in many.steps}) == len({step.routine for step in few.steps}) < 8


def test_tensors_stay_on_chip_and_weights_come_early():
    graph = layers(3)
    kept, cold = (estimate(graph, GENERIC, pins) for pins in (None, {"*": {"prefetch": False}}))
    spilled = estimate(graph, GENERIC, {"*": {"resident": False}})
    assert [op.dram_bytes for op in kept.ops[1:-1]] == [0, 256 * 256 * 2] * 2
    assert kept.cycles < cold.cycles < spilled.cycles


def test_pins_are_kept():
    pins = parse_pins(["f*:m=16,n=32,k=48,order=n/m,cores.m=2,buffers=3"])
    (step,) = schedule(linear(64, 64, 96), GENERIC, pins).steps
    assert loops(step) == [("n", 32, 1), ("m", 16, 2), ("k", 48, 1)]
    assert {buffer.slots for buffer in step.routine.buffers.values()} == {3}


def test_a_pin_on_several_ops_is_for_those_that_have_its_dimensions():
    steps = schedule(layers(2), GENERIC, {"layer1": {"tile": {"m": 8}}}).steps
    assert [("m", 8) in [loop[:2] for loop in loops(step)] for step in steps] == [False, False, True, False]


def test_a_pin_that_leaves_little_room_is_kept_with_thin_tiles():
    pins = {"fc": {"tile": {"m": 512, "n": 512}}}
    target = load_target(GENERIC, {"scratchpad.bytes": 512 * 512 * 4 + 4096})
    assert loops(schedule(linear(512, 512, 4096), target, pins).steps[0]) == [("k", 1, 1)]


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("fd:m=8", "matches no op"),
        ("fc:rows=8", "cannot be cut along 'rows'"),
        ("fc:k=48", "multiple of 32"),
        ("fc:m=0", "is wrong"),
        ("fc:cores=2", "name the dimension"),
        ("fc:cores.k=2", "one core"),
        ("fc:order=k/m", "innermost"),
        ("fc:cores.m=2", "target's 1 cores"),
        ("fc:m=512,n=512", "pin smaller tiles"),
        ("m=8", "expected OP:key=value"),
    ],
)
def test_a_pin_that_cannot_be_kept_is_refused(pin, message):
    with pytest.raises(NpusimError, match=message):
        schedule(linear(512, 512, 512, held=Format(INT4, group=32)), toy(), parse_pins([pin]))


def test_a_composite_that_does_not_fit_runs_in_parts_under_its_own_name():
    b = Builder()
    program = schedule(b.build({"y": b.softmax(b.input("x", (2, 100_000)))}), toy())
    report = time_program(program)
    assert program.split.names == ("softmax",)
    assert [op.name for op in report.ops] == ["softmax"]
    assert report.dram_bytes > 5 * 800_000 and report.fits is not False


def test_a_deep_nest_of_short_loops_is_timed():
    b = Builder()
    report = estimate(b.build({"y": b.neg(b.input("x", (3,) * 24))}), toy())
    assert report.dram_bytes == 2 * 4 * 3**24


def test_a_scratchpad_too_small_for_any_tile_is_named():
    with pytest.raises(NpusimError, match=r"raise scratchpad\.bytes"):
        schedule(linear(), toy(scratchpad__bytes=8))


@pytest.mark.parametrize(
    ("body", "dims"),
    [
        (lambda b, x, w: b.gelu(b.matmul(x, w)), "mnk"),
        (lambda b, x, w: b.layer_norm(b.matmul(x, w)), "mk"),
        (lambda b, x, w: b.matmul(b.rms_norm(x), w), "mn"),
        (lambda b, x, w: b.softmax(b.matmul(x, w), axis=0), "nk"),
    ],
)
def test_cuts_follow_from_the_body(body, dims):
    b = Builder()
    (result,) = fuse(b, [b.input("x", (8, 32)), b.input("w", (32, 16))], body)
    assert "".join(Tiling(result.producer).dims) == dims


def test_explain_shows_the_sums_and_a_key_that_helps():
    text = explain(schedule(linear(), toy(), PINS), "fc")
    assert "n in 2 tiles of 16" in text
    assert "2 x 302 = 604" in text
    assert "604 matrix + 768 dma + 20 latency + 20 launch = 1,412 cycles" in text
    assert text.split("What would help")[1].split()[1].startswith("dram.bytes_per_second=")
    with pytest.raises(NpusimError, match="did you mean 'fc'"):
        explain(schedule(linear(), toy()), "fc1")


def test_a_schedule_is_the_same_in_every_process():
    """Two tilings of one of its convolutions tie, so the last bit of a forecast decides."""
    script = (
        "from npusim import *; print(compile(load('efficientnet_b4'), 'snapdragon-8elite', amp='fp16').tiles)"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert b"routine" in first and first == second
