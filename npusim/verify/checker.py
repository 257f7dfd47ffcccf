"""`verify`: each pass, then each kernel; or a second model against the first."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Graph
from npusim.ops.bounds import real
from npusim.passes import Options, PassRun, Plugin, load_plugins, lower
from npusim.passes.precision.decoders import with_decoder_types
from npusim.program import samples_of
from npusim.runtime import Executable
from npusim.target import Target, load_target
from npusim.verify import verdict
from npusim.verify.blame import blame, blame_op, culprit, misshapen_output, notes_on
from npusim.verify.costs import cost_of_fp32, count_both
from npusim.verify.graphs import Evaluator, Flat, rounded_step
from npusim.verify.inputs import chosen_extents, model_inputs, renamed, valid
from npusim.verify.kernels import Kernels, narrowed
from npusim.verify.links import Link, Links
from npusim.verify.measure import relative_error
from npusim.verify.reduce import Reduced, reduce_pass
from npusim.verify.rewrites import Findings, compare
from npusim.verify.trace import Baseline, Trace, bound_to
from npusim.verify.verdict import Loss, Verdict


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
        plugin: str | Path | Sequence[str | Path | Plugin] = (),
        inputs: Mapping[str, Any] | None = None,
        extents: Mapping[str, int] | None = None,
        seed: int = 0,
        threads: int | None = None,
        with_cycles: bool = True,
        progress: Callable[[str], None] = lambda doing: None,
        calibration: Any = None,
        **options: Any,
    ) -> None:
        self._plugin = load_plugins([plugin] if isinstance(plugin, str | Path) else plugin)
        self._options = Options(**options, calibration=samples_of(calibration), plugins=[self._plugin])
        self._graph, self._target = graph, load_target(target, set)
        if lowered is None:
            self._graph = graph = with_decoder_types(graph, self._target, self._options)[0]
        self._threads, self._progress = threads, progress
        self._reduce: Callable[[], Reduced] | None = None
        with self._plugin.scope():
            self._extents = chosen_extents(graph, extents)
            self._inputs = model_inputs(graph, inputs or {}, self._extents, seed)
            self._source = self._latest = Flat.of(graph, self._extents)
            # From the values of the latest graph to those of the source.
            self._links: Links = {x: Link(x) for x in self._source.positions}
            self.verdict = Verdict(target=self._target.name, extents=self._extents)
            if lowered is None:
                self._check_own()
            else:
                self._check_foreign(lowered)
                if with_cycles:
                    count_both(graph, lowered, self._target, self._options, self.verdict)

    def reduced(self) -> Reduced | None:
        """The smallest program found that still shows the fault, if there is one."""
        with self._plugin.scope():
            return self._reduce() if self._reduce else None

    @cached_property
    def _baseline(self) -> Baseline:
        self._progress("the reference")
        return Baseline.of(self._source, bound_to(self._source.graph.inputs, self._inputs))

    def _check_own(self) -> None:
        try:
            lowered = lower(self._graph, self._target, self._options, self._observe)
        except _Stop:
            return
        self._progress("the kernels")
        kernels = Kernels(self._threads)
        trace = self._trace(self._graph, self._options, kernels)
        self.verdict.stages.append(
            verdict.Coverage("kernel", kernels.calls, kernels.distinct, not kernels.miss)
        )
        if miss := kernels.miss:
            fault = self.verdict.fault = blame_op("kernel", miss.op, miss.reason, miss.error)
            errors = (layer.accumulated for layer in trace.layers if layer.op == miss.op.name)
            fault.probe, fault.accumulated = miss.probe, next(errors, miss.error)
            self._reduce = lambda: Reduced.of(miss.graph, miss.inputs)
        else:
            self._check_whole(Executable(lowered.graph), trace)

    def _observe(self, stage: PassRun, before: Graph, after: Graph) -> None:
        if after is before:
            return
        self._progress(f"the pass {stage.name}")
        source, lowered = self._latest, Flat.of(after, self._extents)
        found = self._compare(stage.name, source, lowered, stage.lossy)
        if (mismatch := found.mismatch) and (fault := self.verdict.fault):
            names = [*fault.ops, *(op.name for op in mismatch.region.source_ops)]
            fault.rules = list(dict.fromkeys(rule for name in names for rule in stage.fired.get(name, ())))
            self._reduce = lambda: reduce_pass(stage, source, mismatch.region, self._inputs)
            raise _Stop
        straight = {x: link.source for x, link in found.links.items() if link.perm is None}
        self._links = {x: self._links[earlier] for x, earlier in straight.items() if earlier in self._links}
        self._latest = lowered

    def _compare(
        self, name: str, source: Flat, lowered: Flat, lossy: bool, foreign: bool = False
    ) -> Findings:
        inputs = bound_to(source.graph.inputs, self._inputs)
        found = compare(source, lowered, inputs, lossy, self._baseline.sketches if foreign else None)
        self.verdict.stages.append(verdict.Coverage(name, found.changed, found.distinct, not found.mismatch))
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
        self._latest = lowered = Flat.of(paired, self._extents)
        if fault := misshapen_output(self._source.whole, lowered.whole):
            self.verdict.fault = fault
            return
        self._progress("the lowering")
        found = self._compare("lowering", self._source, lowered, lossy=True, foreign=True)
        if mismatch := found.mismatch:
            region, cuts = mismatch.region, mismatch.cuts
            self._reduce = lambda: Reduced.of(
                region.source, dict(zip(region.source.inputs, cuts)), region.lowered
            )
        self._links = {x: link for x, link in found.links.items() if x.producer}
        try:
            self._trace(model, Options(plugins=[self._plugin]), rounded_step)
        except NpusimError:
            if not mismatch:  # a wrong lowering may not run at all
                raise

    def _trace(self, model: Graph, options: Options, step: Evaluator) -> Trace:
        trace = Trace.of(self._latest, self._inputs, self._links, self._baseline, step)
        self.verdict.layers, self.verdict.overflow = trace.layers, trace.overflow
        self.verdict.outputs = {
            name: relative_error(trace.outputs[name], self._baseline.outputs[name])
            for name in self._graph.outputs
        }
        if trace.overflow:
            trace.overflow.extra_cycles = cost_of_fp32(model, self._target, options, trace.overflow.sources)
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
                reason = f"the whole program's '{name}' differs from that of its ops run one by one"
                self.verdict.fault = blame_op("runtime", x.producer, reason, relative_error(got, want))
                return
