"""Measured work as programs, which are lowered once and can then be timed on many variants of a target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.explore.calibration.measurements import PHASES, TRANSFERS, Measurement, Work
from npusim.explore.calibration.operators import check_dtype, conv_shapes, one_op_model, sizes
from npusim.frontends import load, parse_sizes
from npusim.frontends.checkpoint import open_checkpoint
from npusim.ir import I8, Builder, DType, Graph, require
from npusim.llm.programs import Programs
from npusim.llm.workload import Workload
from npusim.program import compile
from npusim.schedule import schedule
from npusim.target import Target
from npusim.tiles import TileProgram, from_text
from npusim.timing import Report, time_runs
from npusim.timing.accuracy import Traits, op_traits, whole_traits

# The work is the first step. The second is only there to read its result, so that this may stay on chip.
_ONE_INSTRUCTION = """tiles 1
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

Schedules = dict[Graph, TileProgram]


class Case(NamedTuple):
    work: Work
    graph: Graph
    runs: Sequence[Mapping[str, int] | None] = (None,)
    tiles: str = ""
    """A tile program that takes the scheduler's place."""

    def report(self, target: Target, schedules: Schedules, quick: bool = False) -> Report:
        """It uses the schedule that is known, or else adds one. With `quick`, the middle run stands for all."""
        if self.graph not in schedules:
            schedules[self.graph] = (
                from_text(self.tiles, self.graph, target) if self.tiles else schedule(self.graph, target)
            )
        runs = [self.runs[len(self.runs) // 2]] if quick else self.runs
        return time_runs(replace(schedules[self.graph], target=target), runs)

    def cycles(self, target: Target, schedules: Schedules, quick: bool = False) -> float:
        """Of one run. An instruction is timed without the launch of an op."""
        report = self.report(target, schedules, quick)
        if self.tiles:
            return report.ops[0].cycles - sum(
                report.ops[0].stalls.get(cause, 0) for cause in ("launch", "stack")
            )
        return report.cycles / (1 if quick else len(self.runs))

    def traits(self, target: Target, schedules: Schedules) -> Traits:
        ops, program = self.report(target, schedules, quick=True).ops, schedules[self.graph]
        if self.work.model:
            return whole_traits(program, ops, 1)
        return op_traits(program, ops[:1] if self.tiles else ops, 1).most_common(1)[0][0]


class Cases(dict[Work, Case]):
    def __init__(self, measurements: Iterable[Measurement], target: Target) -> None:
        self.target, self.schedules = target, Schedules()
        self._decoders: dict[tuple[str | None, ...], Programs] = {}
        for row in measurements:
            try:
                if row.work not in self:
                    self[row.work] = case = self._case(row.work)
                    report = case.report(target, self.schedules, quick=True)
                    require(
                        report.complete, f"{target.name} leaves part of it to the host, which is not timed"
                    )
            except NpusimError as error:
                raise NpusimError(f"{row.where}: {error}") from None

    def _case(self, work: Work) -> Case:
        if work.op in PHASES:
            return self._phase(work)
        if work.op in (*TRANSFERS, "array"):
            return _instruction(work)
        graph = load(work.model, _named_shapes(work.shape)) if work.model else load(one_op_model(work))
        return Case(
            work, compile(graph, self.target, weights=work.weights, activations=work.activations).graph
        )

    def _phase(self, work: Work) -> Case:
        if (key := (work.model, work.weights, work.activations)) not in self._decoders:
            checkpoint = open_checkpoint(work.model, weights=False)
            self._decoders[key] = Programs(
                checkpoint, self.target, weights=work.weights, activations=work.activations
            )
        programs = self._decoders[key]
        step, runs = Workload(work.prompt_tokens, work.new_tokens).phases(self.target, programs.cache)[
            work.op
        ]
        require(runs, "decoding starts with the second token, so new_tokens must be at least 2")
        return Case(work, programs[step].graph, runs)


def predict(measurements: Sequence[Measurement], target: Target) -> list[float]:
    """The cycles that a target gives for each measurement."""
    cases = Cases(measurements, target)
    cycles = {work: case.cycles(target, cases.schedules) for work, case in cases.items()}
    return [cycles[row.work] for row in measurements]


def _named_shapes(text: str) -> dict[str, int | tuple[int, ...]]:
    pairs = [entry.rpartition("=") for entry in text.split()]
    require(all(name for name, _, _ in pairs), f"expected shapes such as input_ids=1x128, but got {text}")
    return {name: parse_sizes(shape) for name, _, shape in pairs}


def _instruction(work: Work) -> Case:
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
    keep = "keep out0@0" if work.op == "copy_on_chip" else ""
    return Case(
        work, graph, tiles=_ONE_INSTRUCTION.format(command=_COMMANDS.get(work.op, "run conv"), keep=keep)
    )
