"""Every timing key of a target changes the cycles of some workload."""

from functools import cache

import pytest

from npusim.ir import F16, Builder, Extent
from npusim.quant import INT4, Format
from npusim.target import load_target, target_keys
from tests.schedule.workloads import attention, build, convolution, long_rows
from tests.timing.toy import estimate, linear, weights

# These decide what is legal or what is reported, and reach cycles only through the lowered graph.
NOT_TIMING = (
    "name",
    "description",
    "sources",
    "calibration.",
    "energy.",
    "silicon.",
    "types.",
    "ops.",
    "stack",
)
# test_machine.py works these out by hand.
MACHINE = (
    "shared.",
    "flash.",
    "output.",
    "scratchpad.direct",
    "dma.multicast",
    "policy.prefetch_ops",
    "policy.overlap_ops",
    "policy.concat_in_place",
    "policy.prefetch_input",
    "policy.stripes",
    "policy.matvec_cycles",
)
# These need work or keys of their own, and are tested in test_convolutions.py and test_mechanisms.py.
ELSEWHERE = {
    "matrix.image_channels",
    "matrix.swaps_operands",
    "matrix.packs_groups",
    "matrix.depthwise_efficiency",
    "matrix.transposed_cycles",
}
NOT_TIMING_KEYS = {*ELSEWHERE, "dram.bytes", "weights.formats", "policy.key_block", "policy.split_k"}

CHANGES = {
    "clock_hz": 3e9,
    "cores": 4,
    "launch_cycles": 7,
    "reduction_cycles": 50,
    "scratchpad.bytes": 8192,
    "scratchpad.resident_share": 0,
    "scratchpad.bytes_per_cycle": 8,
    "scratchpad.latency_cycles": 90,
    "accumulator.bytes": 1024,
    "dram.bytes_per_second": 8e9,
    "dma.bytes_per_cycle": 4,
    "dma.channels": 1,
    "dma.load_latency_cycles": 30,
    "dma.store_latency_cycles": 30,
    "dma.burst_bytes": 512,
    "dma.run_cycles": 9,
    "dma.posted_copies": True,
    "dma.prefetch": False,
    "matrix.rows": 8,
    "matrix.columns": 8,
    "matrix.arrays": 2,
    "matrix.dataflow": "output",
    "matrix.rate": {"f16": 4},
    "matrix.load_cycles": 99,
    "matrix.fill_cycles": 0,
    "matrix.drain_cycles": 0,
    "matrix.overlap": "load",
    "matrix.stream_block": 48,
    "matrix.position_block": [7, 7],
    "matrix.efficiency": 0.5,
    "matrix.channel_block": 64,
    "matrix.packs_taps": False,
    "matrix.issue_cycles": 99,
    "matrix.overlaps_vector": False,
    "vector.bytes_per_cycle": 8,
    "vector.cycles": {"softmax": 50},
    "vector.convert_cycles": {"f16": 30},
    "vector.issue_cycles": 99,
    "weights.unpack_engine": "matrix",
    "weights.unpack_per_cycle": 2,
    "weights.scale_engine": "matrix",
    "weights.scales_per_cycle": 2,
    "policy.extent_block": 0,
    "policy.double_buffers": False,
    "policy.conv_positions": 1,
}


def two_layers():
    b = Builder()
    x = b.input("x", (Extent(200, "tokens"), 256), F16)
    hidden = b.tanh(b.matmul(x, weights(b, (256, 256))))
    return b.build({"y": b.matmul(hidden, weights(b, (256, 256)))})


def joined():
    b = Builder()
    return b.build({"y": b.concat(b.input("a", (64,), F16), b.input("b", (64,), F16), axis=0)})


def many_filters():
    b = Builder()
    x, window = (
        b.input("x", (1, 64, 256, 256), F16),
        {"strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1)},
    )
    return b.build({"y": b.conv(x, weights(b, (256, 64, 1, 1)), **window)})


WORKLOADS = [
    (joined(), None),
    (many_filters(), None),
    (linear(256, 500, 256), None),
    (two_layers(), {"tokens": 150}),
    (linear(64, 256, 512, held=Format(INT4, group=32)), None),
    *((build(kind, lambda most: most), None) for kind in (convolution, attention, long_rows)),
]


def cycles(index, target):
    graph, extents = WORKLOADS[index]
    return estimate(graph, target, extents=extents).cycles


@cache
def baseline(index):
    return cycles(index, load_target("generic"))


@pytest.mark.parametrize(
    "key",
    [key for key in target_keys() if not key.startswith(NOT_TIMING + MACHINE) and key not in NOT_TIMING_KEYS],
)
def test_the_key_changes_cycles(key):
    target = load_target("generic", {key: CHANGES[key]})
    assert any(cycles(index, target) != baseline(index) for index in range(len(WORKLOADS)))
