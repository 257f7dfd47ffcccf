import re
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import npusim
from npusim.errors import HazardError
from npusim.ir import Extent
from npusim.ops.samples import sample_inputs
from npusim.quant import Quantised
from npusim.target.strategies import targets
from npusim.testing.strategies import graphs
from npusim.tiles import Command, Loop, unroll
from tests.schedule.workloads import (
    attention,
    convolution,
    decoder,
    floats,
    inputs_for,
    short_extents,
    strided_convolution,
    workloads,
)


def bits(outputs):
    """Every output as bytes, with all NaNs made alike."""
    arrays = [a for x in outputs.values() for a in (x.arrays if isinstance(x, Quantised) else [x])]
    return [
        (a.shape, a.dtype, np.where(a == a, a, np.zeros_like(a)).tobytes(), (a != a).tobytes())
        for a in arrays
    ]


def assert_same_bits(program, make_inputs, extents=None):
    fast, strict = (program.run(make_inputs(program.graph), 1, mode, extents) for mode in (False, True))
    assert list(strict.outputs) == list(fast.outputs)
    assert bits(strict.outputs) == bits(fast.outputs)


@given(workloads(), targets(), st.booleans())
def test_cut_ops_give_the_bits_of_whole_ones(graph, target, short):
    program = npusim.compile(graph, target, passes=[])
    assert_same_bits(program, inputs_for, short_extents(graph) if short else None)


@given(graphs(), targets())
def test_drawn_graphs_give_the_same_bits(graph, target):
    assert_same_bits(npusim.compile(graph, target), sample_inputs)


@settings(max_examples=30)
@given(workloads([strided_convolution, convolution, attention, decoder]), targets(600, 12_000))
def test_a_schedule_for_a_small_scratchpad_is_safe_or_refused(graph, target):
    program = npusim.compile(graph, target, passes=[])
    try:
        peaks = program.estimate().peak_bytes
    except npusim.NpusimError as refusal:
        assert re.search(r"raise (scratchpad|accumulator)\.bytes", str(refusal))
        return
    assert peaks["scratchpad"] <= target.scratchpad.bytes
    if next(islice(unroll(program.tiles), 3000, None), None) is None:
        assert_same_bits(program, inputs_for)


def strided(b):
    x, w = b.input("x", (1, 32, 14, 14)), b.constant(floats(32, 32, 1, 1))
    return b.conv(x, w, strides=(2, 2), pads=(0, 0, 0, 0), dilations=(1, 1))


def windowed(b):
    k, v = (b.input(name, (1, 2, 256, 64)) for name in "kv")
    return b.attention(b.input("q", (1, 2, 64, 64)), k, v, scale=0.1, causal=True, window=40, key_block=128)


@pytest.mark.parametrize(("make", "cores", "kibibytes"), [(strided, 1, 32), (windowed, 2, 128)])
def test_buffers_fit_whatever_a_stride_or_a_mask_leaves_out(make, cores, kibibytes):
    b = npusim.Builder()
    keys = {"cores": cores, "scratchpad.bytes": kibibytes * 1024}
    program = npusim.compile(b.build({"y": make(b)}), set=keys)
    assert program.estimate().peak_bytes["scratchpad"] <= kibibytes * 1024
    assert_same_bits(program, inputs_for)


@pytest.mark.parametrize(("block", "safe"), [(1, True), (8, True), (32, False), (0, False)])
def test_the_padding_that_is_timed_is_run(block, safe):
    b = npusim.Builder()
    graph = b.build({"y": b.neg(b.input("x", (Extent(64, "tokens"), 16)))})
    pins = {"*": {"tile": {"d0": 64, "d1": 16}}}
    program = npusim.compile(graph, set={"policy.extent_block": block}, pins=pins)
    (step,) = program.tiles.steps
    for_8_tokens = {name: x._replace(slot_bytes=8 * 16 * 4) for name, x in step.routine.buffers.items()}
    step = replace(step, routine=replace(step.routine, buffers=for_8_tokens))
    program.tiles = replace(program.tiles, steps=(step,))
    with nullcontext() if safe else pytest.raises(HazardError, match="overrun"):
        outputs = program.run({"x": floats(5, 16)}, 1, True, {"tokens": 5}).outputs
        assert np.array_equal(outputs["y"], -floats(5, 16))


def two_layers(buffers=2, **keys):
    random, b = np.random.default_rng(0), npusim.Builder()
    x = b.input("x", (24, 64))
    for name in ("first", "second"):
        with b.at(name):
            x = b.matmul(x, b.constant(random.standard_normal((64, 64), np.float32)))
    pins = {"*": {"tile": {"m": 8, "n": 16, "k": 16}, "buffers": buffers}}
    return npusim.compile(b.build({"y": x}), set={"cores": 1} | keys, pins=pins)


def run_changed(program, index, **changes):
    steps = list(program.tiles.steps)
    steps[index] = replace(steps[index], **changes)
    mutant = npusim.Program(program.lowered, program.target)
    mutant.tiles = replace(program.tiles, steps=tuple(steps))
    return mutant.run(sample_inputs(program.graph), 1, strict=True)


def rewritten(routine, change):
    """The routine with each command replaced by `change(number, command)`, or dropped if that is None."""
    numbers = iter(range(1000))

    def walk(body):
        items = [
            x._replace(body=walk(x.body)) if isinstance(x, Loop) else change(next(numbers), x) for x in body
        ]
        return tuple(item for item in items if item is not None)

    return replace(routine, body=walk(routine.body))


def commands(routine):
    return [item for item in routine.walk() if isinstance(item, Command)]


def without_wait(routine, number, token):
    def change(at, command):
        return command._replace(waits=tuple(t for t in command.waits if (at, t) != (number, token)))

    return rewritten(routine, change)


def has_unordered_conflict(tiles, index):
    """An independent judge: the closure of the waits, and every pair of accesses in one step."""
    instructions = [x for x in unroll(tiles) if x.step == index and x.core == 0]
    before, last = {}, {}
    for x in instructions:
        parents = [*x.after, *([last[x.queue]] if x.queue in last else [])]
        before[x.index], last[x.queue] = set(parents).union(*(before[p] for p in parents)), x.index

    def overlap(these, those):
        places = [[access.place for access in side if hasattr(access, "place")] for side in (these, those)]
        return any(
            a.memory == b.memory and a.start < b.stop and b.start < a.stop
            for a in places[0]
            for b in places[1]
        )

    return any(
        a.index not in before[b.index]
        and (overlap(a.writes, b.reads + b.writes) or overlap(a.reads, b.writes))
        for position, b in enumerate(instructions)
        for a in instructions[:position]
    )


@settings(max_examples=25)
@given(workloads(), targets(), st.data())
def test_removing_a_wait_is_caught_exactly_when_it_is_needed(graph, target, data):
    program = npusim.compile(graph, target, passes=[])
    tiles = program.tiles
    assume(next(islice(unroll(tiles), 600, None), None) is None)  # the judge looks at every pair
    waits = [
        (index, number, token)
        for index, step in enumerate(tiles.steps)
        for number, command in enumerate(commands(step.routine))
        for token in command.waits
    ]
    for index, number, token in data.draw(st.permutations(waits))[:3]:
        routine = without_wait(tiles.steps[index].routine, number, token)
        steps = tuple(replace(s, routine=routine) if i == index else s for i, s in enumerate(tiles.steps))
        if has_unordered_conflict(replace(tiles, steps=steps), index):
            with pytest.raises(HazardError, match="race"):
                run_changed(program, index, routine=routine)
        else:
            run_changed(program, index, routine=routine)


@pytest.mark.parametrize("buffers", [1, 2])
def test_every_wait_of_a_long_loop_is_needed(buffers):
    program = two_layers(buffers)
    routine = program.tiles.steps[0].routine
    waits = [(number, token) for number, command in enumerate(commands(routine)) for token in command.waits]
    assert len(waits) >= 6
    for number, token in waits:
        with pytest.raises(HazardError, match=r"race: no wait orders `.+` .+ and `.+`"):
            run_changed(program, 0, routine=without_wait(routine, number, token))


def test_any_two_buffers_that_overlap_are_caught():
    program = two_layers(**{"accumulator.bytes": 0})
    addresses = program.tiles.steps[0].addresses
    for moved in addresses:
        for other in addresses.keys() - {moved}:
            with pytest.raises(HazardError, match="race|overwritten"):
                run_changed(program, 0, addresses={**addresses, moved: addresses[other] + 4})


def test_a_buffer_over_a_tensor_on_chip_is_caught():
    program = two_layers()
    ((_, place, _),) = program.tiles.allocation.values()
    for index, step in enumerate(program.tiles.steps):
        with pytest.raises(HazardError, match="race|overwritten"):
            run_changed(program, index, addresses={**step.addresses, "in1": place})


def test_a_prefetch_into_the_buffers_of_the_op_before_is_caught():
    program = two_layers()
    first, second = program.tiles.steps
    addresses = {**second.addresses, "in1": first.addresses["in1"]}
    with pytest.raises(HazardError, match="race: .* op 'first' and `fetch in1` .* op 'second'"):
        run_changed(program, 1, addresses=addresses, prefetch=True)


def test_overruns_are_caught():
    program = two_layers()
    step = program.tiles.steps[0]
    with pytest.raises(HazardError, match="overrun: .* of the scratchpad"):
        run_changed(program, 0, addresses={**step.addresses, "in0": program.target.scratchpad.bytes - 8})
    buffers = {**step.routine.buffers, "in0": step.routine.buffers["in0"]._replace(slot_bytes=100)}
    with pytest.raises(HazardError, match="overrun: `load in0` .* 512 bytes to a slot of 100"):
        run_changed(program, 0, routine=replace(step.routine, buffers=buffers))


def test_deadlock_is_caught():
    program = two_layers()
    silent = rewritten(program.tiles.steps[0].routine, lambda _, command: command._replace(signals=()))
    with pytest.raises(HazardError, match="deadlock: `.+` .* waits for"):
        run_changed(program, 0, routine=silent)


@pytest.mark.parametrize(
    ("verb", "message"), [("load", "which nothing has written"), ("store", "no store of op")]
)
def test_memory_that_nothing_wrote_is_caught(verb, message):
    program = two_layers()
    skipping = rewritten(
        program.tiles.steps[0].routine,
        lambda _, command: command._replace(verb="sync", subject=verb) if command.verb == verb else command,
    )
    with pytest.raises(HazardError, match=f"unwritten memory: .*{message}"):
        run_changed(program, 0, routine=skipping)


@pytest.mark.models
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("model.onnx", {}),
        ("model.onnx", {"target": "intel-npu3720"}),
        ("model_quantized.onnx", {}),
        ("model.onnx", {"weights": "int4:g32", "activations": "int8"}),
    ],
)
def test_minilm_gives_the_same_bits(file, options):
    graph = npusim.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), {"sequence_length": 77})
    assert_same_bits(npusim.compile(graph, **options), sample_inputs)
