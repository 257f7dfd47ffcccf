"""From timed steps to a report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from math import isfinite
from typing import Any

from msgspec.structs import replace

from npusim.ir import Extents, Graph, Op, Value
from npusim.target import Target
from npusim.target.boundary import runtime_conversions
from npusim.target.memories import constant_memory, memories
from npusim.target.sections import Operand
from npusim.tiles import TileProgram
from npusim.timing.accuracy import statement
from npusim.timing.report import OpReport, Report
from npusim.timing.silicon import Energies, area, energies
from npusim.timing.stack import stack_cycles, with_stack_time
from npusim.timing.timeline import Timed, Timeline

EXACT_RUNS = 32


def time_program(program: TileProgram, extents: Extents = None) -> Report:
    """The cost of one run. An extent that is not given is at its capacity."""
    return time_runs(program, [extents])


def time_runs(
    program: TileProgram, runs: Sequence[Extents], times: Callable[[str], int] = lambda op: 1
) -> Report:
    """The cost of several runs together, such as the steps of decoding with a growing context.

    Up to `EXACT_RUNS` are timed one by one. Of more, the middle run of each short stretch stands
    for the stretch, which is exact for all that grows evenly from run to run. `times` says how many trips
    of a folded loop the op of each name stands for.
    """
    timeline = Timeline(program)
    by_step: list[Counter[Timed]] = [Counter() for _ in program.steps]
    for extents, weight in (samples := list(_samples(runs))):
        for tally, timed in zip(by_step, timeline.run(extents)):
            tally[timed] += weight

    parts: dict[Op, list[tuple[Timed, int]]] = defaultdict(list)
    held: dict[Op, int] = defaultdict(int)
    for step, tally, kept in zip(program.steps, by_step, _on_chip(program, "scratchpad")):
        owner = program.split.owners[step.op]
        parts[owner] += tally.items()
        held[owner] = max(held[owner], kept)

    costs: dict[tuple[tuple[Timed, int], ...], dict[str, Any]] = {}
    ops, energy = [], energies(program.target)
    for op in program.source.ops:
        key = tuple(parts[op])
        if key not in costs:
            costs[key] = _costs(key, program.target, energy)
        weights = _weight_bytes(op, program) if key else 0
        names: dict[str, Any] = {"name": op.name, "op": op.label, "sources": list(op.sources)}
        ops.append(OpReport(**names, **costs[key], weight_bytes=weights, scratchpad_bytes=held[op]))
    conversions = {op for op in runtime_conversions(program.source, program.target) if op.host}
    ops = with_stack_time(program.source, ops, program.target, samples, conversions)
    ops = [_repeated(op, count) if (count := times(op.name)) > 1 else op for op in ops]
    host_ops = [op.name for op in program.source.ops if op.host and op not in conversions]
    if energy is None:
        return _report(program, ops, runs, host_ops)
    ops = [_with_leakage(op, energy.leakage_watts, program.target) for op in ops]
    report, parts_mm2 = _report(program, ops, runs, host_ops), area(program.target)
    return replace(
        report,
        area_mm2=sum(parts_mm2.values()) or None,
        area_by_component=parts_mm2,
        **_power(ops, report.seconds),
    )


def _repeated(op: OpReport, count: int) -> OpReport:
    sums = [name for name in op.__struct_fields__ if name.endswith("cycles")] + [
        "macs",
        "dram_bytes",
        "flash_bytes",
        "onchip_bytes",
    ]
    return replace(
        op,
        **{name: getattr(op, name) * count for name in sums},
        stalls={cause: cycles * count for cause, cycles in op.stalls.items()},
        joules_by_component={part: joules * count for part, joules in op.joules_by_component.items()},
    )


def _samples(runs: Sequence[Extents]) -> Iterator[tuple[Extents, int]]:
    start = 0
    while start < len(runs):
        length = min(-(-len(runs) // EXACT_RUNS) | 1, len(runs) - start)
        length -= 1 - length % 2  # only an odd stretch has a middle
        yield runs[start + length // 2], length
        start += length


def _costs(parts: Sequence[tuple[Timed, int]], target: Target, energy: Energies | None) -> dict[str, Any]:
    """The fields of an op's report that its timed steps decide."""
    usage: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    for timed, times in parts:
        usage.update({name: amount * times for name, amount in timed.timer.usage.items()})
        causes.update({cause: cycles * times for cause, cycles in timed.time.causes.items() if cycles})
    busy = {engine: usage[engine] for engine in ("matrix", "vector", "dma")}
    bound = busiest = max(busy, key=busy.__getitem__)
    if any(timed.timer.task.op.host for timed, _ in parts):
        bound = "host"
    elif causes["launch"] + causes["latency"] >= busy[busiest]:
        bound = "overhead"
    macs = sum(timed.macs * times for timed, times in parts)
    mac_type = next((target.operand_type(op) for timed, _ in parts for op in timed.timer.task.products), None)
    return {
        "cycles": causes.total(),
        **{f"{engine}_cycles": usage[engine] for engine in (*busy, "output")},
        "macs": macs,
        "dram_bytes": usage["dram_bytes"],
        "flash_bytes": usage["flash_bytes"],
        "onchip_bytes": usage["scratchpad_bytes"] + usage["shared_bytes"],
        "bound": bound,
        "busy_cycles": causes[busiest],
        "stalls": {cause: cycles for cause, cycles in causes.items() if cause != busiest},
        "mac_type": mac_type,
        "joules_by_component": _joules(usage, macs, mac_type, target, energy) if energy else {},
    }


def _joules(
    usage: Counter[str], macs: int, mac_type: Operand | None, target: Target, costs: Energies
) -> dict[str, float]:
    moved = {True: usage["buffer_bytes"] * costs.memory["scratchpad"], False: 0.0}
    for name, memory in memories(target).items():
        moved[memory.on_chip] += usage[f"{name}_bytes"] * costs.memory[name]
    picojoules = {
        "matrix": macs * costs.mac.get(mac_type, 0) if mac_type else 0,
        "vector": usage["vector_bytes"] * costs.vector,
        "sram": moved[True],
        "dram": moved[False],
    }
    return {part: amount * 1e-12 for part, amount in picojoules.items()}


def _with_leakage(op: OpReport, watts: float, target: Target) -> OpReport:
    parts = op.joules_by_component | {"leakage": watts * op.cycles / target.clock_hz}
    return replace(op, joules=sum(parts.values()), joules_by_component=parts)


def _power(ops: Sequence[OpReport], seconds: float) -> dict[str, Any]:
    joules: dict[str, float] = defaultdict(float)
    for op in ops:
        for part, amount in op.joules_by_component.items():
            joules[part] += amount
    watts = {part: amount / seconds if seconds else 0.0 for part, amount in joules.items()}
    return {
        "joules": sum(joules.values(), 0.0),
        "watts": sum(watts.values(), 0.0),
        "watts_by_component": watts,
    }


def _weight_bytes(op: Op, program: TileProgram) -> int:
    bases = {x: program.tensors.base(x) for x in op.operands}
    return sum(min(x.type.nbytes, base.type.nbytes) for x, base in bases.items() if base.recipe is not None)


def _held(program: TileProgram, sizes: Mapping[Value, int]) -> list[int]:
    """The bytes of some tensors that are alive at each step."""
    changes = [0] * (len(program.steps) + 1)
    for tensor, size in sizes.items():
        life = program.tensors.lifetimes[tensor]
        changes[life.start] += size
        changes[life.stop] -= size
    return list(accumulate(changes))


def _on_chip(program: TileProgram, memory: str) -> list[int]:
    """The bytes of a memory that tensors and buffers take at each step."""
    places = {
        x: place.stop - place.start for x, place in program.allocation.items() if place.memory == memory
    }
    buffers = cache(lambda routine: routine.bytes_in(memory))
    return [held + buffers(step.routine) for held, step in zip(_held(program, places), program.steps)]


def _ring_bytes(update: Op, graph: Graph) -> int | None:
    """A cache that is only read through a sliding window is kept as a ring of that many entries."""
    cache, windows = update.result.type, [op.attrs.get("window") for op in graph.users[update.result]]
    if update.attrs.get("axis") != 2 or not windows or not all(windows):
        return None
    return (
        cache.with_axis(2, longest).nbytes
        if (longest := max(filter(None, windows))) < cache.shape[2]
        else None
    )


def _peaks(program: TileProgram) -> dict[str, int]:
    """Off chip, constants, inputs and outputs are there throughout. A state is its own output."""
    graph, tensors, target = program.graph, program.tensors, program.target
    in_place = {op.result for op in tensors.working if tensors.in_place(op)}
    lasting = {*graph.inputs.values(), *tensors.outputs} - {*graph.constants}
    passing = {
        x: x.type.nbytes for x in tensors.lifetimes if x not in lasting and x not in program.allocation
    }
    peaks = {
        name: max(_on_chip(program, name), default=0) if memory.on_chip else 0
        for name, memory in memories(target).items()
    }
    sizes = {x: x.type.nbytes for x in lasting - in_place}
    for update in (x.producer for x in in_place):
        if update and (ring := _ring_bytes(update, graph)):
            # The new entries of a prefill may outnumber the ring's, and last until attention has read them.
            sizes[update.operands[0]], passing[update.result] = ring, update.operands[1].type.nbytes
    peaks["dram"] = sum(sizes.values()) + max(_held(program, passing))
    peaks[constant_memory(target)] += sum(x.type.nbytes for x in graph.constants)
    return peaks


def _padding(program: TileProgram, runs: Sequence[Extents]) -> Iterator[str]:
    for name, extent in program.source.extents.items():
        sizes = {(run or {}).get(name, int(extent)) for run in runs}
        padded = {program.target.policy.padded(size, int(extent)) for size in sizes}
        if padded != sizes:
            given, timed = (" to ".join(f"{n:,}" for n in sorted({min(x), max(x)})) for x in (sizes, padded))
            yield f"{name} = {given} is padded to {timed}, and costs as much: the target has static shapes"


def _report(
    program: TileProgram, ops: list[OpReport], runs: Sequence[Extents], host_ops: list[str]
) -> Report:
    target, cycles = program.target, sum(op.cycles for op in ops)
    bandwidth = target.dram_bytes_per_cycle
    return Report(
        target=target.name,
        cycles=cycles,
        seconds=cycles / target.clock_hz,
        ops=ops,
        weight_bytes=sum(constant.type.nbytes for constant in program.source.constants),
        peak_bytes=_peaks(program),
        inputs={name: str(x.type) for name, x in program.source.inputs.items()},
        runs=len(runs),
        padding=list(_padding(program, runs)),
        host_ops=host_ops,
        complete=not host_ops,
        calibration=statement(program, ops, len(runs)),
        stack=target.stack.name,
        stack_cycles=stack_cycles(ops, target),
        clock_hz=target.clock_hz,
        capacity_bytes={name: memory.bytes for name, memory in memories(target).items() if memory.bytes},
        peak_macs_per_cycle={type: target.macs_per_cycle(type) for type in target.matrix.rate},
        peak_dram_bytes_per_cycle=bandwidth if isfinite(bandwidth) else None,
    )
