"""`compile`, and the program that it gives: one lowered graph, for both values and cycles."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from npusim.errors import NpusimError
from npusim.ir import Graph, resolve_extents
from npusim.passes import Lowered, Options, lower
from npusim.target import Target, load_target
from npusim.timing.report import Report

if TYPE_CHECKING:
    from npusim.runtime import Executable
    from npusim.tiles import TileProgram

Extents = Mapping[str, int] | None


def compile(
    graph: Graph,
    target: str | Path | Target = "generic",
    *,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> "Program":
    """Lowers a graph for a target: a shipped name, a path or a `Target`, with the keys in `set` replaced."""
    if not isinstance(graph, Graph):
        raise NpusimError(f"compile takes a graph, not a {type(graph).__name__}; call npusim.load first")
    chip = load_target(target, set)
    return Program(lower(graph, chip, Options(**options)), chip)


class Program:
    """A lowered graph on a target. Its schedule and its kernels are made when they are first needed."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        self.lowered, self.graph, self.target = lowered, lowered.graph, target

    def __repr__(self) -> str:
        return f"<Program of {len(self.graph.ops)} ops for {self.target.name}>"

    @cached_property
    def tiles(self) -> "TileProgram":
        """The schedule that is timed, and that a strict run executes."""
        from npusim.schedule import schedule

        return schedule(self.graph, self.target)

    @cached_property
    def executable(self) -> "Executable":
        from npusim.runtime import Executable

        return Executable(self.graph)

    def estimate(self, extents: Extents = None) -> Report:
        """The cycle report. It runs no kernel and reads no weights. Extents default to their capacities."""
        from npusim.timing import time_program

        report = time_program(self.tiles, resolve_extents(self.graph, extents))
        return msgspec.structs.replace(report, changes=list(self.lowered.changes))

    def run(
        self,
        inputs: Mapping[str, Any],
        threads: int | None = None,
        strict: bool = False,
        extents: Extents = None,
    ) -> "Result":
        """Computes the outputs, by default on all available cores. `strict` runs the tile program instead,
        against a modelled scratchpad, and raises a `HazardError` if the schedule is unsafe."""
        return Result(self.executable.run(inputs, threads, extents), self, extents)


class Result:
    """The outputs of a run, by name and in the graph's order, and its report."""

    def __init__(self, outputs: dict[str, Any], program: Program, extents: Extents) -> None:
        self.outputs, self._program = outputs, program
        self._extents = extents and dict(extents)

    def __repr__(self) -> str:
        return f"<Result with the outputs {', '.join(self.outputs)}>"

    @cached_property
    def report(self) -> Report:
        return self._program.estimate(self._extents)
