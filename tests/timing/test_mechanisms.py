"""What measurements of real chips added to the machine model, each against a sum by hand."""

from pathlib import Path

import pytest

from npusim.ir import F16, F32, Builder
from npusim.schedule import schedule
from npusim.target import load_target
from npusim.tiles import Loop
from npusim.timing.engines import array_cycles
from tests.timing.toy import estimate, linear, toy, weights

TOY = Path(__file__).parents[1] / "samples" / "toy.toml"
ROOMY = {"scratchpad.bytes": "16MiB"}
WHOLE = {"*": {"tile": {"m": 9999, "n": 9999, "k": 9999}}}


def conv(height, width, filters=16):
    b = Builder()
    x, w = b.input("x", (1, 16, height, width), F16), weights(b, (filters, 16, 1, 1))
    return b.build({"y": b.conv(x, w, strides=(1, 1), pads=(0,) * 4, dilations=(1, 1))})


def only_op(graph, settings, pins=None):
    return estimate(graph, load_target(TOY, ROOMY | settings), pins).ops[0]


def test_positions_are_padded_to_blocks():
    pins = {"*": {"tile": {"y": 5, "x": 7}}}
    assert only_op(conv(5, 7), {}, pins).matrix_cycles == 16 + 5 * 7 + 30
    assert only_op(conv(5, 7), {"matrix.position_block": [4, 4]}, pins).matrix_cycles == 16 + 8 * 8 + 30


def test_efficiency_stretches_the_array():
    assert only_op(linear(64, 16, 64), {"matrix.efficiency": 0.5}, WHOLE).matrix_cycles == 2 * 302


@pytest.mark.parametrize("tile", [{"m": 64, "n": 32, "k": 64}, {"m": 16, "n": 16, "k": 32}])
def test_each_element_is_converted_once_whatever_the_tiles(tile):
    settings, pins = {"vector.convert_cycles.f16": 8}, {"*": {"tile": tile}}
    assert only_op(linear(), settings, pins).vector_cycles == (64 * 64 + 64 * 32 + 64 * 32) * 2 * 8 / 64
    assert only_op(linear(element=F32), settings, pins).vector_cycles == 0


@pytest.mark.parametrize(
    ("m", "n", "k", "slow"),
    [(64, 64, 50, False), (50, 64, 64, False), (64, 40, 50, False), (64, 40, 64, True), (32, 40, 50, True)],
)
def test_a_product_against_its_layout(m, n, k, slow):
    turning = {"matrix.transposed_cycles": 2}
    settings = {}, turning, turning | {"vector.convert_cycles.f16": 1}
    plain, native, converted = (only_op(linear(m, n, k), keys, WHOLE).matrix_cycles for keys in settings)
    assert (native, converted) == (plain, plain + slow * 2 * m * n * k / 256)


@pytest.mark.parametrize(("kind", "reductions"), [("relu", 0), ("rms_norm", 1), ("layer_norm", 2)])
def test_each_reduction_adds_a_start(kind, reductions):
    b = Builder()
    graph = b.build({"y": b.op(kind, b.input("x", (4, 64), F16))})
    assert only_op(graph, {"reduction_cycles": 100}).stalls["launch"] == 20 + 100 * reductions


def test_a_posted_copy_waits_once():
    b = Builder()
    graph = b.build({"y": b.concat(b.input("a", (80,), F16), b.input("b", (80,), F16), axis=0)})
    assert only_op(graph, {}).cycles == 20 + 10 + 10 + 40
    assert only_op(graph, {"dma.posted_copies": True}).cycles == 20 + 10 + 40


def test_the_compilers_policies_bind_the_search():
    def routine(graph, settings):
        return schedule(graph, load_target(TOY, settings)).steps[0].routine

    single = routine(linear(256, 256, 256), {"policy.double_buffers": False})
    assert {buffer.slots for buffer in single.buffers.values()} == {1}
    for side, most in ((32, 16), (8, 64)):
        fixed = routine(conv(side, side, filters=256), {"policy.conv_positions": 256})
        outermost = next(item for item in fixed.walk() if isinstance(item, Loop))
        assert outermost.dim == "n"
        assert outermost.step <= most


def test_a_narrow_product_is_run_transposed():
    def cycles(m, n, **keys):
        return array_cycles(toy(**keys).matrix, "f16", m, n, 16)

    assert cycles(512, 2, matrix__swaps_operands=True) == min(cycles(512, 2), cycles(2, 512))
    assert cycles(512, 2, matrix__swaps_operands=True, matrix__load_cycles=1) < cycles(512, 2) / 4
