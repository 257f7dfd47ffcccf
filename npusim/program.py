"""`compile`, and the program that it gives: one lowered graph, for both values and cycles."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from npusim.errors import OUT_OF_MEMORY, NpusimError
from npusim.files import read_text
from npusim.forking import delaying_forks
from npusim.ir import Array, Extents, Graph, resolve_extents
from npusim.passes import Lowered, Options, Plugin, lower
from npusim.passes.precompute import precomputed
from npusim.passes.unroll import unrolled
from npusim.spelling import as_options
from npusim.target import Target, load_target
from npusim.target.stacks import with_stack
from npusim.timing.report import Report

if TYPE_CHECKING:
    from npusim.runtime import Executable
    from npusim.runtime.samples import SampleData, SampleSet
    from npusim.schedule import Pins
    from npusim.tiles import TileProgram


def compile(
    graph: Graph,
    target: str | Path | Target = "generic",
    *,
    weights: str | Mapping[str, str] | None = None,
    activations: str | None = None,
    calibration: "SampleData | SampleSet | None" = None,
    amp: str | None = None,
    amp_lists: str | Path | Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    passes: Sequence[str] | None = None,
    disable: Sequence[str] = (),
    plugin: str | Path | Sequence[str | Path | Plugin] = (),
    no_host: bool = False,
    kv_cache: str | None = None,
    expert_skew: float | None = None,
    pins: "Pins | None" = None,
    tiles: str | Path | None = None,
) -> "Program":
    """Lowers a graph for a target: a shipped name, a path or a `Target`, with the keys in `set` replaced.

    The options are those of the command line. `weights` is a scheme such as `int4:g128`, or a dict of
    schemes by layer pattern. `calibration` is a list of input dicts, or an `.npz` file, from which static
    activations take their ranges. `passes=[]` takes the graph as written. `pins` fixes the scheduler's
    choices by op, and `tiles` is a tile program's file that takes the scheduler's place.
    """
    if not isinstance(graph, Graph):
        raise NpusimError(f"compile takes a graph, not a {type(graph).__name__}; call npusim.load first")
    if pins and tiles:
        raise NpusimError("a tile program already makes every choice; leave out --pin or --tiles")
    chip, plugins = load_target(target, set), [plugin] if isinstance(plugin, str | Path) else plugin
    options = Options(
        weights,
        activations,
        amp,
        amp_lists,
        passes,
        disable,
        plugins,
        no_host,
        kv_cache,
        samples_of(calibration),
        expert_skew,
    )
    formats = {"weights": weights, "activations": activations, "amp": amp, "amp_lists": amp_lists}
    lowering = {"passes": passes, "disable": disable, "no_host": no_host, "expert_skew": expert_skew}
    words = as_options({"set": set, **formats, "kv_cache": kv_cache, **lowering})
    # Pins and tile programs name the ops of every trip.
    if passes is None and not (pins or tiles) and (folded := unrolled(graph, chip, fold=True)).repeats:
        return _FoldedProgram(
            lambda: lower(graph, chip, options), lower(folded.graph, chip, options), chip, folded.times, words
        )
    program = Program(lower(graph, chip, options), chip, pins, words)
    if tiles:
        from npusim.tiles import from_text

        program.tiles = from_text(read_text(tiles), program._scheduled, program.target, str(tiles))
    return program


def samples_of(data: "SampleData | SampleSet | None") -> "SampleSet | None":
    if data is None:
        return None
    from npusim.runtime.samples import SampleSet

    return data if isinstance(data, SampleSet) else SampleSet(data)


def _evaluate(constant: Graph) -> Array:
    from npusim.runtime import Executable

    values: Array = Executable(constant).run({}, threads=1)["value"]
    return values


class Program:
    """A lowered graph on a target. Its schedule and its kernels are made when they are first needed."""

    def __init__(
        self, lowered: Lowered, target: Target, pins: "Pins | None" = None, options: Sequence[str] = ()
    ) -> None:
        self._lowered, self._pins, self._options = lowered, pins, options
        self.target = with_stack(target, lowered.stack)
        self._executable: Executable | None = None

    def __repr__(self) -> str:
        return f"<Program of {len(self.graph.ops)} ops for {self.target.name}>"

    def on(self, target: Target) -> "Program":
        """The same lowering, scheduled for a target that differs only in what the passes do not read."""
        return Program(self._lowered, target, self._pins)

    @cached_property
    def lowered(self) -> Lowered:
        return self._lowered

    @property
    def graph(self) -> Graph:
        return self.lowered.graph

    @cached_property
    def _scheduled(self) -> Graph:
        return precomputed(self.graph, _evaluate)

    @cached_property
    def tiles(self) -> "TileProgram":
        """The schedule that is timed, and that a strict run executes. `str` gives its text."""
        from npusim.schedule import schedule

        return schedule(self._scheduled, self.target, self._pins)

    @property
    def executable(self) -> "Executable":
        if self._executable is None:
            with delaying_forks():
                from npusim.runtime import Executable

                self._executable = Executable(self.graph)
        return self._executable

    def run(
        self,
        inputs: Mapping[str, Any],
        threads: int | None = None,
        strict: bool = False,
        extents: Extents = None,
    ) -> "Result":
        """Computes the outputs, by default on all available cores. `strict` runs the tile program instead,
        against a modelled scratchpad, and raises a `HazardError` if the schedule is unsafe."""
        try:
            if strict:
                with delaying_forks():  # It plans each tile as it goes.
                    from npusim.runtime.strict import run_strictly

                    return Result(run_strictly(self.tiles, inputs, threads, extents), self, extents)
            return Result(self.executable.run(inputs, threads, extents), self, extents)
        except MemoryError as error:
            raise NpusimError(f"{OUT_OF_MEMORY} ({error})") from None

    def dump(
        self, inputs: Mapping[str, Any], threads: int | None = None, extents: Extents = None
    ) -> dict[str, Any]:
        """The inputs and the result of every op, by the names of the model's tensors. Fused ops stay fused."""
        from npusim.runtime import Executable

        outputs = set(self.graph.outputs.values())
        results = {x.name: x for op in self.graph.ops for x in op.results if x not in outputs} | dict(
            self.graph.outputs
        )
        return {
            **inputs,
            **Executable(Graph(self.graph.inputs, self.graph.ops, results)).run(inputs, threads, extents),
        }

    def estimate(self, extents: Extents = None) -> Report:
        """The cycle report. It runs no kernel and reads no weights. Extents default to their capacities."""
        return self._estimate(extents, lambda op: 1)

    def _estimate(self, extents: Extents, times: Callable[[str], int]) -> Report:
        from npusim.timing.estimate import time_runs

        report = time_runs(self.tiles, [resolve_extents(self.graph, extents)], times)
        return msgspec.structs.replace(
            report, changes=list(self.lowered.changes), options=list(self._options)
        )

    def explain(self, op: str, extents: Extents = None) -> str:
        """One op's tiling, the sum behind its cycles, what limits it and which key would help."""
        from npusim.schedule.explain import explain

        return explain(self.tiles, op, extents)

    def trace(self, extents: Extents = None) -> dict[str, Any]:
        """A timeline of bounded size, which Perfetto opens once it is saved as JSON."""
        from npusim.timing.trace import trace

        return trace(self.tiles, extents)


class _FoldedProgram(Program):
    """A program with long loops. They are timed folded, and unrolled only for what needs every trip."""

    def __init__(
        self,
        whole: Callable[[], Lowered],
        folded: Lowered,
        target: Target,
        times: Callable[[str], int],
        options: Sequence[str] = (),
    ) -> None:
        super().__init__(folded, target)
        self._whole, self._folded, self._times = whole, Program(folded, target, options=options), times

    def __repr__(self) -> str:
        return repr(self._folded)

    def on(self, target: Target) -> Program:
        return _FoldedProgram(self._whole, self._lowered, target, self._times)

    @cached_property
    def lowered(self) -> Lowered:
        return self._whole()

    def estimate(self, extents: Extents = None) -> Report:
        return self._folded._estimate(extents, self._times)


class Result:
    """The `outputs` of a run, by name and in the graph's order, and its `report`."""

    def __init__(self, outputs: dict[str, Any], program: Program, extents: Extents) -> None:
        self.outputs, self._program = outputs, program
        self._extents = extents and dict(extents)

    def __repr__(self) -> str:
        return f"<Result with the outputs {', '.join(self.outputs)}>"

    @cached_property
    def report(self) -> Report:
        """Equal to `program.estimate()` at this run's extents, and made on first access."""
        return self._program.estimate(self._extents)
