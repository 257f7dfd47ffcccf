"""Why an op takes the cycles that it does, and what would help."""

import re
from collections.abc import Iterator, Mapping, Sequence

from npusim.errors import NpusimError, suggest
from npusim.ir import Op
from npusim.schedule.candidates import Effort
from npusim.schedule.paths import Wish
from npusim.schedule.plans import FREE
from npusim.schedule.routines import STREAM
from npusim.schedule.search import Search
from npusim.schedule.steps import Opening, best_step
from npusim.target import Target, flatten, load_target
from npusim.tiles import Command, Loop, Step, TileProgram
from npusim.tiles.printer import summary
from npusim.timing import time_program
from npusim.timing.costs import CostModel
from npusim.timing.events import Timer
from npusim.timing.timeline import Timed, Timeline

_KNOBS = {
    "cores": 2,
    "matrix.arrays": 2,
    "vector.bytes_per_cycle": 2,
    "dram.bytes_per_second": 2,
    "dma.bytes_per_cycle": 2,
    "scratchpad.bytes": 2,
    "scratchpad.bytes_per_cycle": 2,
    "accumulator.bytes": 2,
    "shared.bytes_per_cycle": 2,
    "flash.bytes_per_second": 2,
    "output.elements_per_cycle": 2,
    "output.lookups_per_cycle": 2,
    "weights.unpack_per_cycle": 2,
    "weights.scales_per_cycle": 2,
    "matrix.load_cycles": 0.5,
    "dma.load_latency_cycles": 0.5,
    "dma.run_cycles": 0.5,
    "launch_cycles": 0.5,
    "stack.op_seconds": 0.5,
    "stack.cpu_bytes_per_second": 2,
}
_LIMITS = {
    "matrix": "the matrix engine",
    "vector": "the vector engine",
    "dma": "transfers",
    "overhead": "launch and latency",
    "host": "the host, whose own time is not counted",
}
_MEMORIES = {"dram": "DRAM", "scratchpad": "the scratchpad", "shared": "shared memory"}
_MAX_ROWS = 24


def explain(program: TileProgram, name: str, extents: Mapping[str, int] | None = None) -> str:
    """The tiling of an op, its cycles as sums, and the keys that would shorten it.

    `name` is the op's, that of one of its source nodes, its kind, or a row's as a table prints it.
    The first match is taken.
    """
    op = _find(program.source.ops, name)
    report = time_program(program, extents).ops[program.source.ops.index(op)]
    timings = zip(program.steps, Timeline(program).run(extents))
    parts = [(step, timed) for step, timed in timings if program.split.owners[step.op] is op]
    if not parts:
        return f"{op.name} is a view. It takes no cycles, since the ops that use it read through it."
    lines = [
        f"{op.name}: {report.cycles:,} cycles on {program.target.name}, limited by {_LIMITS[report.bound]}"
    ]
    if parts[0][0].op.name != op.name:
        lines.append(f"It is not run as one op, but in {len(parts)} parts.")
    for step, timed in parts:
        lines += ["", *_tiling(step, timed), "", *_sums(timed)]
    return "\n".join([*lines, "", *_advice(parts, program.target)])


def _find(ops: Sequence[Op], name: str) -> Op:
    row = _row_pattern(name)
    found = (
        [op for op in ops if op.name == name]
        or [op for op in ops if name in op.sources]
        or [op for op in ops if name in (op.kind, op.label)]
        or [op for op in ops if row.fullmatch(op.name)]
    )
    if not found:
        raise NpusimError(
            f"there is no op '{name}' to explain; {suggest(name, [op.name for op in ops[:1000]])}"
        )
    return found[0]


def _row_pattern(name: str) -> re.Pattern[str]:
    """Tables write `*` for the numbers in which layers differ, and dots for the start of a long name."""
    end = re.sub(r"^(\.\.\.|…)", "", name)
    # A `*` is a whole number, and with that no two can share digits, however many there are.
    return re.compile(".*" * (end != name) + r"(?:\d++|\*)".join(map(re.escape, end.split("*"))), re.DOTALL)


def _tiling(step: Step, timed: Timed) -> Iterator[str]:
    routine, tiling = step.routine, step.task.pipeline.tiling
    yield f"Tiling of {step.op.name} ({summary(step)})"
    loops = [item for item in routine.walk() if isinstance(item, Loop)]
    for loop in loops:
        tiles = -(-tiling.dims[loop.dim].size // loop.step)
        yield f"  {loop.dim} in {tiles} tiles of {loop.step}" + f", over {loop.cores} cores" * (
            loop.cores > 1
        )
    if not loops:
        yield "  none: it streams from memory to memory" if routine.body == STREAM.body else "  one tile"
    rows = [(f"{name} {step.task.pipeline.values[name].type}", "used in place") for name in routine.direct]
    for name, buffer in routine.buffers.items():
        storage, type = step.task.storage.get(name), step.task.pipeline.values[name].type
        kept = "between stages" if not storage else f"in {_MEMORIES.get(storage.memory, storage.memory)}"
        rows.append(
            (f"{name} {type}, {kept}", f"{buffer.slots} x {buffer.slot_bytes:,} bytes of {buffer.memory}")
        )
    yield from _table(rows)


def _sums(timed: Timed) -> Iterator[str]:
    timer, outcome = timed.timer, timed.time
    yield "Work of the slowest core, with the bytes of all"
    rows = []
    for (command, cost), times in timer.tally.items():
        size = sum(size for _, size in cost.traffic)
        notes = [f"{size:,} bytes each, after {cost.latency:,} cycles of latency"] * bool(size)
        notes += [f"matrix {cost.matrix:,}, vector {cost.vector:,}"] * bool(cost.matrix and cost.vector)
        notes += [f"of which the output stage needs {cost.output:,}"] * bool(cost.output)
        if command.verb != "sync":
            product = f"{times:,} x {cost.work:,} = {times * cost.work:,}"
            rows.append((str(Command(*command[:2])), product, *notes[:1]))
    rows.sort(key=lambda row: row[0])
    yield from _table(rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        yield f"  and {len(rows) - _MAX_ROWS} more kinds of tile"
    terms = " + ".join(f"{cycles:,} {cause}" for cause, cycles in outcome.causes.items() if cycles)
    yield "These overlap. The longest chain of them is"
    yield f"  {terms or 0} = {outcome.cycles:,} cycles"
    if timed.lead.fetch:
        yield f"  with weights fetched from {timed.lead.fetch:,} cycles before the op begins"
    if timed.lead.step:
        yield f"  after {timed.lead.step:,} cycles in which it runs beside the op before it"


def _advice(parts: Sequence[tuple[Step, Timed]], target: Target) -> Iterator[str]:
    """Each knob is really turned, and the op scheduled again."""
    base, values = _alone(parts, target), flatten(target)
    gains = []
    for key, factor in _KNOBS.items():
        if 0 < values.get(key, 0) <= (2048 if key in ("cores", "matrix.arrays") else 2**59):
            value = values[key] * factor
            cycles = _alone(parts, load_target(target, {key: value}))
            if cycles < 0.99 * base:
                gains.append((cycles, f"--set {key}={value:.12g}", f"{1 - cycles / base:.0%} fewer cycles"))
    yield "What would help" if gains else "No single key, doubled or halved, saves 1% of these cycles."
    yield from _table([gain[1:] for gain in sorted(gains)[:4]])


def _alone(parts: Sequence[tuple[Step, Timed]], target: Target) -> int:
    """The cycles of some steps when each is scheduled freely, with the whole scratchpad."""
    total, empty = 0, Opening(((0, target.scratchpad.bytes),), (), None, (), (), Wish())
    for step, timed in parts:
        task, routine, extents = step.task, step.routine, timed.timer.extents
        model = CostModel(task.pipeline, target)
        placed = (
            best_step(Search(model, FREE, Effort()), task, empty) if routine.body != STREAM.body else None
        )
        total += Timer(model, task, placed.routine if placed else STREAM, extents).time().cycles
    return total


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(2)] if rows else []
    for row in rows:
        yield "  " + "   ".join(cell.ljust(width) for cell, width in zip(row, [*widths, 0])).rstrip()
