"""Measured work as programs, which are lowered once and can then be timed on many variants of a target."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec

from npusim.errors import NpusimError
from npusim.explore.calibration.measurements import PHASES, TRANSFERS, Measurement, Work
from npusim.explore.calibration.operators import check_dtype, conv_shapes, one_op_model, sizes
from npusim.frontends import load, parse_sizes
from npusim.frontends.checkpoint import open_checkpoint
from npusim.ir import I8, Builder, DType, Extents, Graph, require
from npusim.llm.programs import Programs
from npusim.llm.workload import Workload
from npusim.program import compile
from npusim.schedule import schedule
from npusim.target import Target, load_target
from npusim.target.spec import Calibration
from npusim.target.stacks import for_graph, with_stack
from npusim.tiles import TileProgram, from_text
from npusim.timing import Report, time_runs
from npusim.timing.accuracy import Traits, traits_of

# The work is the first step. The second is only there to read its result, so that this may stay on chip.
_ONE_INSTRUCTION = """tiles 2
routine measured
  buffer in0 scratchpad 0 x 1
  buffer in1 scratchpad 0 x 1
  buffer out0 scratchpad 0 x 1
  {command}
end
routine idle
end
step "work" measured in0@0 in1@0 out0@0 {keep}
step "reader" idle
"""
_COMMANDS = {"load": "load in0", "store": "store out0", "copy": "stream", "copy_on_chip": "store out0"}


class Case:
    """Work that is lowered once. It keeps its last schedule, and the cycles that it has found under it."""

    def __init__(
        self, work: Work, graph: Graph, stack: str, runs: Sequence[Extents] = (None,), tiles: str = ""
    ) -> None:
        """`tiles` is a tile program that takes the scheduler's place."""
        self.work, self.graph, self.stack, self.runs, self.tiles = work, graph, stack, runs, tiles
        self._program: TileProgram | None = None
        self._known: dict[tuple[str, bool], float] = {}

    def report(self, target: Target, quick: bool = True) -> Report:
        """Under the last schedule. With `quick`, the middle run stands for all."""
        assert self._program
        runs = [self.runs[len(self.runs) // 2]] if quick else self.runs
        return time_runs(replace(self._program, target=target), runs)

    def cycles(self, target: Target, reschedule: bool = True, quick: bool = False) -> float:
        """Of one run, on the chip under this work's stack. An instruction is timed without its launch."""
        if not self._program or (reschedule and self._program.target != target):
            self._program = (
                from_text(self.tiles, self.graph, target) if self.tiles else schedule(self.graph, target)
            )
            self._known = {}
        if (key := (repr(target), quick and len(self.runs) > 1)) not in self._known:
            report = self.report(target, quick)
            require(report.complete, f"{target.name} leaves part of it to the host, which is not timed")
            self._known[key] = report.cycles / (1 if quick else len(self.runs))
            if self.tiles:
                stalls = report.ops[0].stalls
                self._known[key] = report.ops[0].cycles - stalls.get("launch", 0) - stalls.get("stack", 0)
        return self._known[key]

    def traits(self) -> Traits:
        assert self._program
        ops = self.report(self._program.target).ops
        return traits_of(self._program, ops[:1] if self.tiles else ops, 1)


class Cases(dict[Work, Case]):
    def __init__(self, measurements: Iterable[Measurement], target: Target) -> None:
        self.target = target
        self._decoders: dict[Work, Programs] = {}
        for row in measurements:
            with _at(row):
                if row.work not in self:
                    self[row.work] = self._case(row.work)

    def cycles(
        self, rows: Sequence[Measurement], target: Target, reschedule: bool = True, quick: bool = False
    ) -> list[float]:
        """What a variant of the target gives for each row."""
        chip, found = cache(partial(_as_measured, target)), []
        for row in rows:
            with _at(row):
                case = self[row.work]
                found.append(case.cycles(chip(case.stack, row.work.cores), reschedule, quick))
        return found

    def _case(self, work: Work) -> Case:
        if work.op in (*TRANSFERS, "array"):
            graph, tiles = _instruction(work)
            return Case(work, graph, for_graph(self.target, graph).stack.name, tiles=tiles)
        options: dict[str, Any] = {"weights": work.weights, "activations": work.activations, "amp": work.amp}
        options["set"] = {"cores": work.cores} if work.cores else None
        runs: Sequence[Extents] = (None,)
        if work.op in PHASES:
            if (
                key := msgspec.structs.replace(work, op="", prompt_tokens=1, new_tokens=1)
            ) not in self._decoders:
                self._decoders[key] = Programs(
                    open_checkpoint(work.model, weights=False), self.target, **options
                )
            programs = self._decoders[key]
            phases = Workload(work.prompt_tokens, work.new_tokens).phases(programs.target, programs.cache)
            step, runs = phases[work.op]
            require(runs, "decoding starts with the second token, so new_tokens must be at least 2")
            program = programs[step]
        else:
            graph = load(work.model, _named_shapes(work.shape)) if work.model else load(one_op_model(work))
            program = compile(graph, self.target, **options)
        return Case(work, program.graph, program.target.stack.name, runs)


def predict(measurements: Sequence[Measurement], target: Target) -> list[float]:
    """The cycles that a target gives for each measurement."""
    return Cases(measurements, target).cycles(measurements, target)


def _as_measured(target: Target, stack: str, cores: int | None) -> Target:
    """Without what only describes it, so that two variants that time alike are equal."""
    chip = with_stack(load_target(target, {"cores": cores} if cores else None), stack)
    return msgspec.structs.replace(chip, sources={}, calibration=Calibration())


@contextmanager
def _at(row: Measurement) -> Iterator[None]:
    try:
        yield
    except NpusimError as error:
        raise NpusimError(f"{row.where}: {error}") from None


def _named_shapes(text: str) -> dict[str, int | tuple[int, ...]]:
    pairs = [entry.rpartition("=") for entry in text.split()]
    require(all(name for name, _, _ in pairs), f"expected shapes such as input_ids=1x128, but got {text}")
    return {name: parse_sizes(shape) for name, _, shape in pairs}


def _instruction(work: Work) -> tuple[Graph, str]:
    b = Builder()
    if work.op == "array":
        check_dtype(work)
        x, filters = (b.input(name, shape, DType(work.dtype)) for name, shape in zip("xw", conv_shapes(work)))
        window = {"strides": (work.stride,) * 2, "pads": (work.pad,) * 4, "dilations": (1, 1)}
        first = b.emit("conv", (x, filters), window, name="work")
    else:
        x = b.input("x", sizes(work.shape, "bytes"), I8)
        kind, attrs = ("concat", {"axis": 0}) if work.op == "copy" else ("neg", {})
        first = b.emit(kind, (x,), attrs, name="work")
    graph = b.build({"y": b.emit("neg", first.results, {}, name="reader").result})
    keep = "keep out0 scratchpad@0" if work.op == "copy_on_chip" else ""
    return graph, _ONE_INSTRUCTION.format(command=_COMMANDS.get(work.op, "run conv"), keep=keep)
