"""Chains of ops in stripes: less traffic, and the same bits and MACs."""

import pytest
from hypothesis import assume, given, settings

import npusim
from npusim.errors import NpusimError
from npusim.ir import F16, Builder
from npusim.schedule import schedule
from npusim.tiles import from_text, to_text
from npusim.timing import time_program
from tests.schedule.workloads import inputs_for, network, workloads
from tests.strict.test_strict import assert_same_bits
from tests.timing.toy import estimate, toy, weights

SLOW_DRAM = {"dram.bytes_per_second": 1e9, "scratchpad.bytes": 12_000, "cores": 1, "matrix.issue_cycles": 300}


def bottleneck(height=64):
    """Its two inner tensors take 128 KiB each."""
    b = Builder()
    x = b.input("x", (1, 4, height, 32), F16)
    for name, filters, taps in (("widen", 32, 1), ("mix", 32, 3), ("narrow", 4, 1)):
        with b.at(name):
            w = weights(b, (filters, x.shape[1], taps, taps))
            x = b.conv(x, w, strides=(1, 1), pads=(taps // 2,) * 4, dilations=(1, 1))
    return b.build({"y": x})


def chip(stripes=True, size=128 * 1024):
    return toy(scratchpad__bytes=size, dram__bytes_per_second=2e9, policy__stripes=stripes)


def test_stripes_keep_large_images_on_chip():
    whole, striped = (estimate(bottleneck(), chip(stripes)) for stripes in (False, True))
    image = 32 * 64 * 32 * 2
    assert whole.dram_bytes > 4 * image > 4 * striped.dram_bytes / 1.5
    assert striped.cycles < 0.7 * whole.cycles
    assert [(op.name, op.macs) for op in striped.ops] == [(op.name, op.macs) for op in whole.ops]
    assert striped.ops[0].matrix_cycles > 32 * 64 * 2  # rows that two stripes need are computed twice


def test_images_that_fit_and_pinned_ops_are_not_striped():
    assert not schedule(bottleneck(), chip(size=2**20)).split.chains
    assert not schedule(bottleneck(), chip(), {"mix": {"buffers": 2}}).split.chains


@settings(max_examples=5)
@given(workloads([network]))
def test_stripes_give_the_bits_and_the_macs_of_whole_ops(graph):
    program = npusim.compile(graph, set=SLOW_DRAM | {"policy.stripes": True}, passes=[])
    assume(program.tiles.split.chains)
    assert_same_bits(program, inputs_for)
    report = program.estimate()
    assert report.macs == npusim.compile(graph, passes=[]).estimate().macs
    assert time_program(from_text(to_text(program.tiles), program.graph, program.target)).ops == report.ops


@pytest.mark.parametrize(
    "statement", ['"mix" "widen" rows 8', '"widen" "other" rows 8', '"widen" "mix" rows 64']
)
def test_a_chain_that_cannot_run_in_stripes_is_refused(statement):
    with pytest.raises(NpusimError, match=r":2: the ops from .* cannot run in stripes"):
        from_text(f"tiles 2\nstripe {statement}\n", bottleneck(), chip())
