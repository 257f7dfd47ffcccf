"""What must hold for every graph on every target."""

from collections import defaultdict
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.ir import F16, Builder, Extent
from npusim.schedule import schedule
from npusim.target import flatten, load_target
from npusim.target.strategies import targets
from npusim.tiles import Command, unroll
from npusim.timing import time_program
from npusim.timing.clock import RESOURCES, TICK, Clock, Event, Repeat, cycles_of
from npusim.timing.costs import CostModel
from npusim.timing.events import Timer, make_event
from npusim.timing.timeline import Progress
from tests.schedule.workloads import ONE_OP, decoder, network, short_extents, workloads
from tests.timing.toy import estimate, weights


def positions(body, outer=()):
    """For each command, its place in each body around it, with the loop that opens there."""
    for index, item in enumerate(body):
        if isinstance(item, Command):
            yield id(item), (*outer, (index, None))
        else:
            yield from positions(item.body, (*outer, (index, item)))


def in_rounds(step, instructions, extents):
    """The instructions that cores run together, in order: those of one command in the same iterations."""
    tiling, places, rounds = step.task.pipeline.tiling, dict(positions(step.routine.body)), defaultdict(list)
    for one in instructions:
        when = []
        for index, loop in places[id(one.command)]:
            first = loop and tiling.needed(loop.dim, one.ranges, extents).start // loop.step
            when += [index, loop and (one.ranges[loop.dim].start // loop.step - first) // loop.cores]
        rounds[tuple(x or 0 for x in when)].append(one)
    return [rounds[when] for when in sorted(rounds)]


def unrolled_timing(program, extents):
    """The cycles and the DRAM traffic, from the concrete instructions of every core."""
    by_step, progress = defaultdict(list), Progress(program.target)
    for instruction in unroll(program, extents):
        by_step[instruction.step].append(instruction)
    now = traffic = 0
    for index, step in enumerate(program.steps):
        pipeline, lead = step.task.pipeline, progress.lead(step.prefetch, step.overlap)
        timer = Timer(CostModel(pipeline, program.target), step.task, step.routine, extents)
        clock, tiling = timer.clock(lead), pipeline.tiling
        for together in in_rounds(step, by_step[index], extents):
            command, tiles, seen = together[0].command, [], set()
            for one in together:
                place = tuple(map(one.ranges.get, command.dims(pipeline)))
                shapes = {x: list(map(len, tiling.box(x, one.ranges, extents))) for x in tiling.axes}
                tiles.append((shapes.get, place not in seen, 1))
                seen.add(place)
            cost = timer.cost(command, tiles)
            clock.issue(make_event(command, cost, list(step.routine.tokens)))
            traffic += dict(cost.traffic).get("dram", 0)
        now += max(0, cycles_of(max(clock.done)) - lead.longest)
        progress.advance(timer.time(lead))
    return now, traffic


@settings(max_examples=30)
@given(workloads(), targets())
def test_folded_timing_equals_unrolled_timing(graph, target):
    program, extents = schedule(graph, target), short_extents(graph)
    report = time_program(program, extents)
    assert (report.cycles, report.dram_bytes) == unrolled_timing(program, extents)


@st.composite
def pipelines(draw):
    """Three queues in a row. Their rates are close, so that the lead changes hands late."""
    slots = [draw(st.integers(1, 5)) for _ in range(2)]

    def event(queue, cause, waits, signals):
        work, latency = draw(st.integers(40, 43)), draw(st.sampled_from([0, 9, 300]))
        times = latency * TICK["latency"], 0, work * TICK[cause]
        return Event(queue, waits, signals, *times, (), None, 0, Command("sync"))

    inner = [event(1, "dma", (1,), (0,)), event(3, "matrix", (0, 3), (1, 2)), event(4, "vector", (2,), (3,))]
    outer = [Repeat(draw(st.integers(1, 400)), inner), event(draw(st.integers(1, 4)), "dma", (), ())]
    return [0, slots[0], 0, slots[1]], outer, draw(st.integers(1, 12))


@given(pipelines())
def test_skipping_iterations_is_exact(pipeline):
    tokens, (loop, last), times = pipeline
    folded, plain = (Clock(tokens, [0] * 5, [0] * len(RESOURCES)) for _ in range(2))
    folded.run([Repeat(times, [loop, last])])
    plain.run([*loop.body * loop.times, last] * times)
    assert folded.done == plain.done


@given(workloads(), targets())
def test_engines_keep_to_their_floors_and_the_parts_add_up(graph, target):
    report = time_program(schedule(graph, target), short_extents(graph))
    assert report.cycles == sum(op.cycles for op in report.ops)
    assert report.cycles >= report.dram_bytes / target.dram_bytes_per_cycle
    for engine in ("matrix", "vector"):
        assert report.cycles >= sum(getattr(op, f"{engine}_cycles") for op in report.ops)
    assert report.fits is not False
    for op in report.ops:
        assert min(op.busy_cycles, *op.stalls.values(), 0) == 0
        assert op.busy_cycles + sum(op.stalls.values()) == op.cycles
        assert op.cycles >= max(op.matrix_cycles, op.vector_cycles) or target.policy.overlap_ops
        assert op.dma_cycles >= op.dram_bytes / target.dram_bytes_per_cycle - 1e-6
        assert not op.macs or op.matrix_cycles >= op.macs / target.macs_per_cycle(op.mac_type)


@settings(max_examples=25)
@given(
    workloads((*ONE_OP, network, decoder)),
    targets(),
    st.sampled_from(["cores", "dram.bytes_per_second", "scratchpad.bytes"]),
    st.sampled_from([1.1, 1.5, 2]),
)
def test_more_hardware_is_never_more_than_2_percent_slower(graph, target, key, factor):
    better = load_target(target, {key: ceil(flatten(target)[key] * factor)})
    before, after = (time_program(schedule(graph, chip)).cycles for chip in (target, better))
    assert after <= 1.02 * before


@pytest.mark.parametrize(
    ("target", "keys", "cores"),
    [("intel-npu4", {}, (11, 12)), ("generic", {"scratchpad.bytes": 2**19}, (16, 32))],
)
def test_more_cores_do_not_slow_a_decoder_block(target, keys, cores):
    b = Builder()
    x = b.rms_norm(b.input("x", (Extent(1024, "tokens"), 4096), F16))
    gate, up = (b.matmul(x, weights(b, (4096, 14336))) for _ in range(2))
    graph = b.build({"y": b.add(x, b.matmul(b.swiglu(gate, up), weights(b, (14336, 4096))))})
    fewer, more = (estimate(graph, load_target(target, keys | {"cores": count})).cycles for count in cores)
    assert more <= 1.02 * fewer
