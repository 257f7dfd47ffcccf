"""Memories, buses and the output stage, each against a sum worked by hand on the toy chip."""

import pytest

from npusim.errors import NpusimError
from npusim.ir import F16, Builder
from npusim.schedule import schedule
from npusim.tiles import from_text, to_text
from npusim.timing import time_program
from tests.schedule.workloads import fuse
from tests.timing.toy import PINS, estimate, linear, toy, weights

FREE = float("inf")
OUTPUT = {"output__elements_per_cycle": 16, "vector__bytes_per_cycle": 1}


def negated(*shape, times=1):
    b = Builder()
    x = b.input("x", shape, F16)
    for _ in range(times):
        x = b.neg(x)
    return b.build({"y": x})


def layer(epilogue, k=64):
    b = Builder()
    operands = [
        b.input("x", (64, k), F16),
        weights(b, (k, 32)),
        weights(b, (32,)),
        b.input("skip", (64, 32), F16),
    ]
    with b.at("fc"):
        (y,) = fuse(b, operands, lambda b, x, w, bias, skip: epilogue(b, b.add(b.matmul(x, w), bias), skip))
    return b.build({"y": y})


def chain(count, rows=64, between=0):
    b = Builder()
    x = b.input("x", (rows, 64), F16)
    for _ in range(count):
        x = b.matmul(x, weights(b, (64, 64)))
        for _ in range(between):
            x = b.tanh(x)
    return b.build({"y": x})


def test_a_core_with_more_to_move_gets_the_bandwidth_that_the_other_leaves():
    pins = {"*": {"tile": {"d0": 48, "d1": 64}, "cores": {"d0": 2}}}
    report = estimate(negated(64, 64), toy(cores=2, vector__bytes_per_cycle=FREE), pins)
    assert report.cycles == 20 + 2 * (10 + 64 * 64 * 2 // 16)


def test_a_core_is_still_held_to_its_own_rate():
    pins = {"*": {"tile": {"d0": 48, "d1": 64}, "cores": {"d0": 2}}}
    report = estimate(
        negated(64, 64), toy(cores=2, vector__bytes_per_cycle=FREE, dma__bytes_per_cycle=8), pins
    )
    assert report.cycles == 20 + 2 * (10 + 48 * 64 * 2 // 8)


@pytest.mark.parametrize(("multicast", "copies"), [(False, 2), (True, 1)])
def test_an_operand_that_two_cores_need_is_sent_once_by_multicast(multicast, copies):
    pins = {"fc": {"tile": {"m": 64, "n": 16, "k": 64}, "cores": {"n": 2}}}
    report = estimate(linear(), toy(cores=2, dma__multicast=multicast), pins)
    assert report.dram_bytes == copies * 8192 + 4096 + 4096
    assert report.cycles == 20 + 10 + (copies * 8192 + 4096) // 16 + 302 + 10 + 4096 // 16


def test_weights_in_flash_come_over_a_bus_of_their_own():
    pins = {"fc": {"tile": {"m": 64, "n": 32, "k": 64}}}
    report = estimate(
        linear(), toy(flash__bytes_per_second=4e9, flash__latency_cycles=50, flash__bytes=4000), pins
    )
    (op,) = report.ops
    assert op.cycles == 20 + max(50 + 4096 // 4, 10 + 8192 // 16) + (16 + 8 * 64 + 30) + 10 + 4096 // 16
    assert (op.flash_bytes, op.dram_bytes) == (4096, 8192 + 4096)
    assert (report.peak_bytes["flash"], report.peak_bytes["dram"], report.fits) == (4096, 8192 + 4096, False)


def test_a_tensor_too_large_for_the_scratchpad_stays_in_shared_memory():
    graph, size = negated(512, 256, times=3), 512 * 256 * 2
    keys = {"scratchpad__bytes": 8192, "vector__bytes_per_cycle": FREE, "shared__bytes_per_cycle": 64}
    report = estimate(graph, toy(**keys, shared__bytes=2 * size))
    assert [(op.dram_bytes, op.onchip_bytes) for op in report.ops] == [
        (size, size),
        (0, 2 * size),
        (size, size),
    ]
    assert report.ops[1].cycles == 20 + 2 * size // 64
    assert report.peak_bytes["shared"] == 2 * size
    assert estimate(graph, toy(**keys, shared__bytes=size)).dram_bytes == 4 * size


def test_a_memory_slower_than_dram_is_left_empty():
    report = estimate(negated(64, 64, times=2), toy(scratchpad__bytes_per_cycle=1))
    assert report.dram_bytes == 4 * 64 * 64 * 2


def test_engines_use_resident_tensors_in_place():
    target = toy(scratchpad__bytes_per_cycle=1, scratchpad__direct=True, vector__bytes_per_cycle=32)
    middle = estimate(negated(64, 64, times=3), target).ops[1]
    assert (middle.cycles, middle.dma_cycles, middle.scratchpad_bytes) == (20 + 8192 // 32, 0, 2 * 8192)


@pytest.mark.parametrize(("rate", "cycles"), [(16, 302), (2, 64 * 16 // 2)])
def test_the_output_stage_works_beside_the_array(rate, cycles):
    graph, target = layer(lambda b, y, skip: b.relu(y)), toy(**OUTPUT | {"output__elements_per_cycle": rate})
    (op,) = estimate(graph, target, PINS).ops
    assert (op.matrix_cycles, op.output_cycles, op.vector_cycles) == (2 * cycles, 64 * 32 // rate, 0)


def test_the_output_stage_sees_each_result_once_however_the_sum_is_cut():
    graph = layer(lambda b, y, skip: b.relu(y), k=256)
    assert estimate(graph, toy(**OUTPUT), {"fc": {"tile": {"k": 64}}}).ops[0].output_cycles == 64 * 32 // 16


@pytest.mark.parametrize(
    ("epilogue", "key"),
    [
        (lambda b, y, skip: b.gelu(y), {"output__lookups_per_cycle": 8}),
        (lambda b, y, skip: b.mul(y, b.min(b.relu(y), 6.0)), {"output__lookups_per_cycle": 8}),
        (lambda b, y, skip: b.relu(b.add(y, skip)), {"output__residual": True}),
    ],
)
def test_what_the_output_stage_cannot_do_is_left_to_the_vector_engine(epilogue, key):
    (without,), (able,) = (estimate(layer(epilogue), toy(**OUTPUT, **more), PINS).ops for more in ({}, key))
    assert without.vector_cycles >= 64 * 32 * 2 and without.output_cycles == 64 * 32 // 16
    assert (able.vector_cycles, able.output_cycles) == (
        0,
        64 * 32 // key.get("output__lookups_per_cycle", 16),
    )


@pytest.mark.parametrize(
    ("keys", "on_stage"),
    [
        ({"output__pooling": True}, True),
        ({}, False),
        ({"output__pooling": True, "output__standalone": False}, False),
    ],
)
def test_a_pool_runs_on_an_output_stage_that_can_do_it_alone(keys, on_stage):
    b = Builder()
    window = {"window": (2, 2), "strides": (2, 2), "pads": (0,) * 4, "dilations": (1, 1)}
    graph = b.build({"y": b.pool(b.input("x", (1, 16, 16, 16), F16), kind="max", **window)})
    (op,) = estimate(graph, toy(**OUTPUT, **keys)).ops
    assert (op.output_cycles, op.vector_cycles > 0) == (16 * 16 * 16 // 16 * on_stage, not on_stage)


def test_a_norm_is_no_pooling():
    b = Builder()
    graph = b.build({"y": b.layer_norm(b.input("x", (2, 16, 64), F16))})
    able = toy(**OUTPUT, output__pooling=True, output__residual=True, output__lookups_per_cycle=8)
    assert estimate(graph, able).ops[0].output_cycles == 0


def test_weights_load_several_ops_ahead():
    graph, keys = (
        chain(3, between=4),
        {"dram__bytes_per_second": 4e9, "vector__bytes_per_cycle": 16, "scratchpad__bytes": 2**17},
    )
    near, far = (estimate(graph, toy(**keys, policy__prefetch_ops=ops)).ops[5] for ops in (1, 8))
    assert far.cycles == 20 + 16 + 16 * 64 + 30 < 8192 // 4 - 600 < near.cycles


def branches():
    b = Builder()
    x = b.input("x", (64, 64), F16)
    return b.build({"y": b.matmul(x, weights(b, (64, 64))), "z": b.neg(x)})


def test_ops_that_need_nothing_of_each_other_overlap_on_different_engines():
    keys = {"dram__bytes_per_second": FREE, "vector__bytes_per_cycle": 4}
    apart, together = (estimate(branches(), toy(**keys, policy__overlap_ops=x)) for x in (False, True))
    assert [op.cycles for op in apart.ops] == [40 + 16 + 16 * 64 + 30, 40 + 8192 // 4]
    assert together.cycles < apart.cycles - 900 and together.cycles >= apart.ops[1].cycles


def test_an_op_waits_for_the_one_whose_result_it_reads():
    assert estimate(chain(3), toy(policy__overlap_ops=True)) == estimate(chain(3), toy())


def test_a_concat_in_place_copies_only_what_cannot_lie_in_it():
    b = Builder()
    x = b.input("x", (64, 64), F16)
    first, second = b.neg(x), b.tanh(x)
    halves = [b.slice(first, starts=(start, 0), sizes=(32, 64), steps=(1, 1)) for start in (0, 32)]
    with b.at("both"):
        both = b.concat(*halves, second, axis=0)
    third = b.abs(both)
    with b.at("more"):
        more = b.concat(*halves, second, third, x, axis=0)
    graph, target = b.build({"y": more}), toy(scratchpad__resident_share=0, policy__concat_in_place=True)
    moved = {op.name: op.dram_bytes for op in estimate(graph, target).ops}
    assert (moved["both"], moved["more"]) == (0, 2 * 8192)


def test_a_concat_copies_a_tensor_that_lies_in_a_transposed_output():
    b = Builder()
    x = b.input("x", (64, 64), F16)
    first = b.neg(x)
    turned = b.transpose(first, perm=(1, 0))
    with b.at("both"):
        both = b.concat(first, b.tanh(x), axis=0)
    target = toy(scratchpad__resident_share=0, policy__concat_in_place=True)
    moved = {op.name: op.dram_bytes for op in estimate(b.build({"y": turned, "z": both}), target).ops}
    assert moved["both"] == 2 * 8192


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("load in0 ", "load in0 multicast ", "has no dma.multicast"),
        ("  buffer in0", "  direct in0\n  buffer in0", "has no scratchpad.direct"),
        ("scratchpad@", "shared@", "expected a memory for tensors"),
    ],
)
def test_a_tile_program_may_use_only_what_the_target_has(old, new, message):
    graph = chain(2)
    with pytest.raises(NpusimError, match=message):
        from_text(to_text(schedule(graph, toy())).replace(old, new), graph, toy())


def test_a_program_without_the_output_stage_is_timed_so_on_a_chip_that_has_one():
    graph = layer(lambda b, y, skip: b.relu(y))
    program = schedule(graph, toy(vector__bytes_per_cycle=1))
    assert time_program(from_text(to_text(program), graph, toy(**OUTPUT))).ops == time_program(program).ops


def test_a_program_of_format_1_is_upgraded():
    graph, target = chain(2), toy(scratchpad__bytes=2**17)
    text = to_text(schedule(graph, target))
    old = text.replace("tiles 2", "tiles 1").replace(" scratchpad@", "@").replace("prefetch 1", "prefetch")
    assert "keep out0@" in old and old.endswith(" prefetch\n")
    assert to_text(from_text(old, graph, target)) == text


@pytest.mark.parametrize(("shared", "kept"), [(9000, 8192), (5000, 4096), (0, 8192), (100, 0)])
def test_the_largest_input_that_fits_is_on_chip_before_the_run(shared, kept):
    b = Builder()
    graph = b.build({"y": b.matmul(b.input("a", (32, 64), F16), b.input("b", (64, 64), F16))})
    pins = {"*": {"tile": {"m": 32, "n": 64, "k": 64}}}
    (op,) = estimate(graph, toy(shared__bytes=shared, policy__prefetch_input=True), pins).ops
    assert (op.onchip_bytes, op.dram_bytes) == (kept, 4096 + 8192 + 4096 - kept)


def test_early_weights_do_not_wait_behind_a_load_that_cannot_begin():
    pins = {"*": {"tile": {"m": 64, "n": 32, "k": 64}, "buffers": 2, "resident": False}}
    target = toy(launch_cycles=1000, scratchpad__bytes=2**17, matrix__arrays=64)
    _, second = estimate(chain(2), target, pins).ops
    assert second.cycles == 1000 + (10 + 8192 // 16) + (16 + 8 + 30) + 2 * (10 + 4096 // 16)


def test_a_matrix_times_a_vector_can_run_as_a_reduction():
    b = Builder()
    graph = b.build({"y": b.matmul(b.input("a", (32, 64), F16), b.input("b", (64, 1), F16))})
    target = toy(policy__matvec_cycles=500)
    (op,) = estimate(graph, target, {"*": {"tile": {"m": 32, "k": 64}}}).ops
    assert (op.matrix_cycles, op.vector_cycles, op.stalls["launch"]) == (0, 2 * 32 * 64 * 4 // 64, 20 + 500)
    assert estimate(linear(1), target) == estimate(linear(1), toy())  # weights still go through the array


def test_only_the_input_of_a_product_is_preloaded():
    assert not estimate(negated(32, 64), toy(policy__prefetch_input=True)).ops[0].onchip_bytes
