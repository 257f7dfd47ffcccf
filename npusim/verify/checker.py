"""`verify`: each pass, then each kernel; or a second model against the first."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Graph, Op
from npusim.ops.bounds import real
from npusim.passes import Options, Stage, load_plugins, lower
from npusim.program import Program
from npusim.runtime import Executable
from npusim.target import Target, load_target
from npusim.verify import verdict
from npusim.verify.blame import blame, culprit, notes_on
from npusim.verify.graphs import Flat, Step, rounded_step
from npusim.verify.inputs import chosen_extents, model_inputs, renamed, valid
from npusim.verify.kernels import Kernels, narrowed
from npusim.verify.links import Link, Links, compatible
from npusim.verify.measure import relative_error
from npusim.verify.price import as_written, cycles, price_of_fp32
from npusim.verify.probes import REAL
from npusim.verify.reduce import Reduced, shrunk, surroundings
from npusim.verify.rewrites import Comparison, Mismatch, compare
from npusim.verify.trace import Baseline, Trace, bound_to
from npusim.verify.verdict import Fault, Loss, Verdict


def verify(graph: Graph, lowered: Graph | None = None, **arguments: Any) -> Verdict:
    """Checks each pass and kernel of a graph's lowering, or that `lowered` computes the same as `graph`.

    It takes the arguments of `compile`, and `inputs`, `extents`, `seed`, `threads` and `with_cycles`.
    """
    return Check(graph, lowered, **arguments).verdict


class _Stop(Exception):
    """Ends lowering at the first pass that fails."""


class Check:
    """One run of `verify`, which can also reduce the fault that it finds."""

    def __init__(
        self,
        graph: Graph,
        lowered: Graph | None = None,
        *,
        target: str | Path | Target = "generic",
        set: Mapping[str, Any] | None = None,
        plugin: Any = (),
        inputs: Mapping[str, Any] | None = None,
        extents: Mapping[str, int] | None = None,
        seed: int = 0,
        threads: int | None = None,
        with_cycles: bool = True,
        progress: Callable[[str], None] = lambda doing: None,
        **options: Any,
    ) -> None:
        self._plugin = load_plugins(Options(plugins=plugin).plugins)
        self._options = Options(**options, plugins=[self._plugin])
        self._graph, self._target, self._threads, self._progress = (
            graph,
            load_target(target, set),
            threads,
            progress,
        )
        self._reduce: Callable[[], Reduced] | None = None
        with self._plugin.scope():
            self._extents = chosen_extents(graph, extents)
            self._inputs = model_inputs(graph, inputs or {}, self._extents, seed)
            self._source = self._latest = Flat.of(graph, self._extents)
            self._links: Links = {
                x: Link(x) for x in self._source.positions
            }  # from the latest graph to the source
            self.verdict = Verdict(target=self._target.name, extents=self._extents)
            if lowered is None:
                self._check_own()
            else:
                self._check_foreign(lowered)
                if with_cycles:
                    self._price_both(lowered)

    def reduced(self) -> Reduced | None:
        """The smallest program found that still shows the fault, if there is one."""
        with self._plugin.scope():
            return self._reduce() if self._reduce else None

    @cached_property
    def _baseline(self) -> Baseline:
        self._progress("the reference")
        return Baseline.of(self._source, bound_to(self._source.graph.inputs, self._inputs))

    def _check_own(self) -> None:
        with suppress(_Stop):
            program = Program(lower(self._graph, self._target, self._options, self._observe), self._target)
            kernels = Kernels(self._threads)
            self._progress("the kernels")
            trace = self._trace(self._graph, self._options, kernels)
            self.verdict.stages.append(
                verdict.Stage("kernel", kernels.calls, kernels.distinct, not kernels.miss)
            )
            if miss := kernels.miss:
                errors = (layer.accumulated for layer in trace.layers if layer.op == miss.op.name)
                self._blame_op(
                    "kernel", miss.op, miss.reason, miss.probe, miss.error, next(errors, miss.error)
                )
                inputs = {name: narrowed(miss.inputs[name], x) for name, x in miss.graph.inputs.items()}
                self._reduce = lambda: Reduced(miss.graph, inputs=inputs)
            else:
                self._check_whole(program.executable, trace)

    def _observe(self, stage: Stage, before: Graph, after: Graph) -> None:
        if after is before:
            return
        self._progress(f"the pass {stage.name}")
        source, lowered = self._latest, Flat.of(after, self._extents)
        found = self._compare(stage.name, source, lowered, stage.lossy)
        if found.mismatch and self.verdict.fault:
            names = [*self.verdict.fault.ops, *(op.name for op in found.mismatch.region.source_ops)]
            self.verdict.fault.rules = list(
                dict.fromkeys(rule for name in names for rule in stage.fired.get(name, ()))
            )
            mismatch = found.mismatch
            self._reduce = lambda: self._reduce_pass(stage, source, mismatch)
            raise _Stop
        known = self._links
        self._latest = lowered
        self._links = {
            x: known[link.source]
            for x, link in found.links.items()
            if link.source in known and link.perm is None
        }

    def _compare(
        self, name: str, source: Flat, lowered: Flat, lossy: bool, foreign: bool = False
    ) -> Comparison:
        inputs = bound_to(source.graph.inputs, self._inputs)
        found = compare(source, lowered, inputs, lossy, self._baseline.sketches if foreign else None)
        self.verdict.stages.append(verdict.Stage(name, found.changed, found.distinct, not found.mismatch))
        self.verdict.losses += [
            Loss(name, culprit(region, lowered), source.sources(region.theirs.ops), error)
            for region, error in found.losses
            if error
        ]
        self.verdict.notes += notes_on(name, found, lowered)
        if found.mismatch:
            self.verdict.fault = blame(name, found.mismatch, source, lowered, self._inputs)
        return found

    def _check_foreign(self, model: Graph) -> None:
        paired = renamed(model, self._graph)
        if missing := paired.extents.keys() - self._extents.keys():
            raise NpusimError(
                f"the lowered model has an extent '{min(missing)}' that the source lacks; give both the same"
            )
        self._latest = lowered = Flat.of(paired, self._extents)
        for name, x in lowered.whole.outputs.items():
            wanted = self._source.whole.outputs[name]
            if x.shape != wanted.shape or not compatible(x, wanted):
                op = x.producer or Op("output", (), (), {}, name, ())
                op = replace(op, sources=wanted.producer.sources if wanted.producer else ())
                return self._blame_op(
                    "lowering", op, f"the output '{name}' is {x.type} and should be {wanted.type}"
                )
        self._progress("the lowering")
        found = self._compare("lowering", self._source, lowered, lossy=True, foreign=True)
        if mismatch := found.mismatch:
            region = mismatch.region
            inputs = {
                name: narrowed(data, x)
                for (name, x), data in zip(region.source.inputs.items(), mismatch.cuts)
            }
            self._reduce = lambda: Reduced(region.source, region.lowered, inputs)
        self._links = {x: link for x, link in found.links.items() if x.producer}
        try:
            self._trace(model, Options(plugins=[self._plugin]), rounded_step)
        except NpusimError:
            if not mismatch:  # a wrong lowering may not run at all
                raise

    def _price_both(self, model: Graph) -> None:
        written = as_written(self._options)
        jobs = {
            "source": (self._graph, written),
            "lowered": (model, written),
            "compiled": (self._graph, self._options),
        }
        for name, (graph, options) in jobs.items():
            try:
                setattr(self.verdict.cycles, name, cycles(graph, self._target, options))
            except NpusimError as error:
                if name == "compiled" and self.verdict.cycles.source is not None:
                    raise  # the target takes the model, so an option is at fault
                self.verdict.notes.append(f"no cycles for the {name} model: {error}")

    def _trace(self, model: Graph, options: Options, step: Step) -> Trace:
        trace = Trace.of(self._latest, self._inputs, self._links, self._baseline, step)
        self.verdict.layers, self.verdict.overflow = trace.layers, trace.overflow
        self.verdict.outputs = {
            name: relative_error(trace.outputs[name], self._baseline.outputs[name])
            for name in self._graph.outputs
        }
        if trace.overflow:
            trace.overflow.extra_cycles = price_of_fp32(model, self._target, options, trace.overflow.sources)
        return trace

    def _check_whole(self, executable: Executable, trace: Trace) -> None:
        """The runtime's own fusion, layouts and extents may change no bit of what the ops give one by one."""
        self._progress("the whole program")
        graph = self._latest.whole
        inputs = {name: narrowed(self._inputs[name], x) for name, x in graph.inputs.items()}
        outputs = executable.run(inputs, self._threads, self._extents)
        for name, x in graph.outputs.items():
            got, want = real(valid(outputs[name], x)), real(trace.outputs[name])
            if x.producer and not np.array_equal(got, want, equal_nan=True):
                reason = (
                    f"the output '{name}' of the whole program differs from that of its ops run one by one"
                )
                return self._blame_op("runtime", x.producer, reason, REAL, *[relative_error(got, want)] * 2)

    def _blame_op(
        self,
        stage: str,
        op: Op,
        reason: str,
        probe: str = REAL,
        isolated: float = np.inf,
        accumulated: float = np.inf,
    ) -> None:
        self.verdict.fault = Fault(
            stage=stage,
            op=op.name,
            kind=op.label,
            sources=list(op.sources),
            ops=[op.name],
            reason=reason,
            probe=probe,
            isolated=isolated,
            accumulated=accumulated,
        )

    def _reduce_pass(self, stage: Stage, source: Flat, mismatch: Mismatch) -> Reduced:
        def fails(graph: Graph) -> bool:
            try:
                before, after = Flat.of(graph, {}), Flat.of(stage(graph), {})
                inputs = bound_to(before.graph.inputs, model_inputs(graph, {}, {}, 0))
                return compare(before, after, inputs, stage.lossy).mismatch is not None
            except NpusimError:
                return False

        ops = {source.owners[op] for op in mismatch.region.source_ops}
        if start := next(filter(fails, surroundings(source.whole, ops)), None):
            return Reduced(shrunk(start, fails))
        # It takes the model's own inputs, or more of the model than any piece has.
        whole = source.whole
        return Reduced(
            whole, inputs={name: narrowed(self._inputs[name], x) for name, x in whole.inputs.items()}
        )
