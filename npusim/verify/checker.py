"""`verify`: each pass, then each kernel; or a second model, or a dump, against the first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import Graph, Value, definition
from npusim.ir.traits import is_composite, is_matrix
from npusim.ops.bounds import real
from npusim.passes import Options, PassRun, Plugin, load_plugins, lower
from npusim.passes.precision.decoders import with_decoder_types
from npusim.program import samples_of
from npusim.runtime import Executable
from npusim.target import Target, load_target
from npusim.verify.blame import blame, blame_op, culprit, misshapen_output, notes_on
from npusim.verify.budgets import Budget, Budgets
from npusim.verify.costs import cost_of_fp32, count_both
from npusim.verify.dumps import Dump, DumpCheck
from npusim.verify.findings import Findings
from npusim.verify.graphs import Evaluator, Flat, rounded_step
from npusim.verify.inputs import chosen_extents, model_inputs, valid
from npusim.verify.integer import compare_integer, requantises, suited_inputs
from npusim.verify.interfaces import Scales, adapted
from npusim.verify.kernels import Kernels, narrowed
from npusim.verify.links import Link, Links
from npusim.verify.measure import relative_error
from npusim.verify.outputs import RUINED, UNSTABLE, bad_cast, is_beyond_rounding, ruined_as_written
from npusim.verify.reduce import Reduced, reduce_pass
from npusim.verify.rewrites import compare
from npusim.verify.trace import Baseline, Trace, bound_to
from npusim.verify.verdict import Coverage, Fault, Loss, Verdict


def verify(graph: Graph, lowered: Graph | None = None, **arguments: Any) -> Verdict:
    """Checks each pass and kernel of a graph's lowering, or that `lowered` computes the same as `graph`.

    It takes the arguments of `compile`, and `inputs`, `extents`, `seed`, `threads` and `with_cycles`. `allow`
    has budgets by kind of op or by node, as in `{"sigmoid": 1e-4, "conv*": "2codes"}`. `scales` has the scale
    and zero point of inputs and outputs whose file states none. `dump` has a board's tensors by name, which
    are then checked instead.
    """
    return Check(graph, lowered, **arguments).verdict


class Check:
    """One run of `verify`, which can also reduce the first fault that it finds."""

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
        allow: Mapping[str, str | float] | None = None,
        scales: Scales | None = None,
        dump: Dump | None = None,
        **options: Any,
    ) -> None:
        if (dump is not None and lowered) or (scales and not lowered):
            raise NpusimError("--dump takes one model, and --scale takes two")
        self._plugin = load_plugins([plugin] if isinstance(plugin, str | Path) else plugin)
        samples = samples_of(calibration)
        self._options = Options(**options, calibration=samples, plugins=[self._plugin])
        self._graph, self._target = graph, load_target(target, set)
        if lowered is None:
            self._graph = graph = with_decoder_types(graph, self._target, self._options)[0]
        self._threads, self._progress, self._seed, self._budgets = threads, progress, seed, Budgets(allow)
        self._reduce: Callable[[], Reduced] | None = None
        self._unstable: list[Callable[[], list[Fault]]] = []
        self._lossy_stage = ""
        if samples and dump is None:
            inputs = samples.inputs(graph)[0] | dict(inputs or {})
        self._given = list(inputs or ())
        with self._plugin.scope():
            self._extents = chosen_extents(graph, extents, short=dump is None)
            quantised = bool(lowered and requantises(graph, lowered))
            self._inputs = model_inputs(graph, inputs or {}, self._extents, seed, pads=not quantised)
            self._source = self._latest = Flat.of(graph, self._extents)
            # From the values of the latest graph to those of the source.
            self._links: Links = {x: Link(x) for x in self._source.positions}
            self.verdict = Verdict(target=self._target.name, extents=self._extents)
            if dump is not None:
                self._check_dump(dump)
            elif lowered is None:
                self._check_own()
            else:
                self._check_foreign(lowered, scales)
                if with_cycles:
                    count_both(graph, lowered, self._target, self._options, self.verdict)

    def reduced(self) -> Reduced | None:
        """The smallest program found that still shows the first fault, if there is one."""
        with self._plugin.scope():
            return self._reduce() if self._reduce else None

    @cached_property
    def _baseline(self) -> Baseline:
        self._progress("the reference")
        return Baseline.of(self._source, bound_to(self._source.graph.inputs, self._inputs))

    def _check_budgets(self, *flats: Flat) -> None:
        ops = [op for flat in flats for op in flat.graph.ops]
        for pattern in self._budgets.unused(ops):
            known = {name for op in ops for name in (op.kind, *op.sources)}
            raise NpusimError(f"--allow {pattern}: no op or node has that name; {suggest(pattern, known)}")

    def _check_dump(self, dump: Dump) -> None:
        lowered = lower(self._graph, self._target, self._options)
        flat = Flat.of(lowered.graph, self._extents)
        # Unless its arithmetic has changed, the model as written serves too, and has more tensors to name.
        if not (lowered.changes or any(definition(op.kind).arithmetic for op in flat.graph.ops)):
            flat = max(self._source, flat, key=lambda x: len(dump.keys() & {y.name for y in x.positions}))
        self._check_budgets(flat)
        self._progress("the dump")
        check, given = DumpCheck(flat, self._budgets), bound_to(flat.graph.inputs, self._inputs)
        check.run(dump, {name: given[flat.graph.inputs[name]] for name in self._given})
        self.verdict.faults, self.verdict.layers, self.verdict.notes = check.faults, check.layers, check.notes
        self.verdict.stages.append(Coverage("dump", len(check.layers), 0, not check.faults))

    def _check_own(self) -> None:
        try:
            lowered = lower(self._graph, self._target, self._options, self._observe)
            self._check_budgets(self._source, self._latest)
            self._progress("the kernels")
            kernels = Kernels(self._threads)
            trace = self._trace(self._graph, self._options, kernels)
        except NpusimError:
            if self.verdict.ok:  # after a wrong pass, the graph may not lower or run at all
                raise
            return
        self.verdict.stages.append(Coverage("kernel", kernels.calls, kernels.distinct, not kernels.misses))
        for miss in kernels.misses:
            fault = blame_op("kernel", miss.op, miss.reason, miss.error)
            errors = (layer.accumulated for layer in trace.layers if layer.op == miss.op.name)
            fault.probe, fault.accumulated = miss.probe, next(errors, miss.error)
            self._report([fault], partial(Reduced.of, miss.graph, miss.inputs))
        if self.verdict.ok:
            self._check_whole(Executable(lowered.graph), trace)
        self._check_outputs(trace)

    def _report(self, faults: list[Fault], reduce: Callable[[], Reduced] | None = None) -> None:
        if self.verdict.ok and faults:
            self._reduce = reduce
        self.verdict.faults += faults

    def _observe(self, stage: PassRun, before: Graph, after: Graph) -> None:
        if after is before:
            return
        self._progress(f"the pass {stage.name}")
        errors = {rule: Budget.parse(error) for rule, error in stage.errors.items()}
        budgets = self._budgets.with_ops(
            {
                op: sum((errors[x] for x in rules if x in errors), Budget())
                for op, rules in stage.fired.items()
            }
        )
        lowered = Flat.of(after, self._extents)
        found = self._compare(stage.name, lowered, budgets, stage)
        straight = {
            x: link for x, link in found.links.items() if link.source in self._links and not link.perm
        }
        earlier, self._links, self._latest = self._links, {}, lowered
        for x, link in straight.items():
            self._links[x] = replace(earlier[link.source], params=link.params or earlier[link.source].params)

    def _compare(self, name: str, lowered: Flat, budgets: Budgets, stage: PassRun | None = None) -> Findings:
        """Checks the graph of a pass, or without `stage` a second model, against the latest graph."""
        source, lossy = self._latest, stage is None or stage.lossy
        inputs = bound_to(source.graph.inputs, self._inputs)
        integer = lossy and requantises(source.graph, lowered.graph)
        if integer:
            # A quantised attention has quantisers inside, which need values of the source to stand for.
            kinds = {op.kind for op in source.graph.ops if is_composite(op) and is_matrix(op)}
            source = Flat.of(source.whole, {}, kinds - {op.kind for op in lowered.graph.ops})
            found = compare_integer(source, lowered, inputs, budgets, self._given != [])
        else:
            found = compare(
                source, lowered, inputs, lossy, budgets, None if stage else self._baseline.sketches
            )
        self.verdict.stages.append(Coverage(name, found.changed, found.distinct, not found.mismatches))
        self.verdict.losses += [
            Loss(name, culprit(region, lowered), source.sources(region.source_ops), error)
            for region, error in found.losses
            if error
        ]
        self.verdict.notes += notes_on(name, found, lowered)
        self._lossy_stage = name if lossy and (found.losses or not self._lossy_stage) else self._lossy_stage
        if found.unstable:
            self._unstable.append(partial(blame, name, found.unstable[:1], source, lowered, self._inputs))
        faults = blame(name, found.mismatches, source, lowered, self._inputs)
        for fault, mismatch in zip(faults, found.mismatches):
            names, region = [*fault.ops, *(op.name for op in mismatch.region.source_ops)], mismatch.region
            if stage:
                fault.rules = list(
                    dict.fromkeys(rule for name in names for rule in stage.fired.get(name, ()))
                )
            if stage and not integer:
                self._report([fault], partial(reduce_pass, stage, source, region, self._inputs, budgets))
            else:
                self._report([fault], partial(Reduced.of_region, region, mismatch.cuts))
        if integer:
            found.links = _in_terms_of(found.links, source, self._latest)
        return found

    def _check_foreign(self, model: Graph, scales: Scales | None) -> None:
        paired, self.verdict.notes = adapted(model, self._graph, scales)
        lowered = Flat.of(paired, self._extents)
        if fault := misshapen_output(self._source.whole, lowered.whole):
            return self._report([fault])
        self._check_budgets(self._source, lowered)
        self._progress("the lowering")
        if requantises(source := self._source.graph, lowered.graph):
            free, given = source.inputs.keys() - self._given, bound_to(source.inputs, self._inputs)
            suited = suited_inputs(source, lowered.graph, given, sorted(free), self._seed)
            self._inputs = {name: suited[x] for name, x in source.inputs.items()}
        found = self._compare("lowering", lowered, self._budgets)
        self._links, self._latest = {x: link for x, link in found.links.items() if x.producer}, lowered
        try:
            self._check_outputs(self._trace(model, Options(plugins=[self._plugin]), rounded_step))
        except NpusimError:
            if self.verdict.ok:  # a wrong lowering may not run at all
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
                return self._report([blame_op("runtime", x.producer, reason, relative_error(got, want))])

    def _check_outputs(self, trace: Trace) -> None:
        """Outputs that are far off need a declared loss that explains it, and one that the format must cost."""
        verdict, source, lowered = self.verdict, self._source.graph, self._latest.graph
        error, inputs = max(verdict.outputs.values(), default=0), bound_to(source.inputs, self._inputs)
        if not verdict.ok or error <= (RUINED if verdict.losses else UNSTABLE):
            return
        want = [self._baseline.outputs[name] for name in source.outputs]
        if error > RUINED and ruined_as_written(source, inputs, want):
            verdict.notes.append(
                "the source's own types ruin its outputs on these inputs, whatever the lowering"
            )
        elif error > RUINED and (cast := bad_cast(lowered, bound_to(lowered.inputs, self._inputs), want)):
            fault = blame_op(self._lossy_stage, self._latest.owners[cast.op], cast.reason, cast.error)
            fault.sources, fault.cause, fault.accumulated = self._latest.sources([cast.op]), "range", error
            verdict.faults.append(fault)
        elif self._unstable and is_beyond_rounding(source, inputs, trace.outputs):
            verdict.faults += self._unstable[0]()
        elif not verdict.losses and not trace.overflow and is_beyond_rounding(source, inputs, trace.outputs):
            verdict.faults += self._unexplained(error)
        for stage in verdict.stages:
            stage.ok &= all(fault.stage != stage.name for fault in verdict.faults)

    def _unexplained(self, error: float) -> list[Fault]:
        """Blames the first op that is about as far off as the outputs."""
        ops, stage = {op.name: op for op in self._latest.whole.ops}, self.verdict.stages[0].name
        layers = [x for x in self.verdict.layers if x.accumulated > min(error, RUINED) / 4]
        reason = "the outputs are far off from here on, and no declared loss explains it"
        return [blame_op(self._lossy_stage or stage, ops[x.op], reason, x.accumulated) for x in layers[:1]]


def _in_terms_of(links: Links, opened: Flat, flat: Flat) -> Links:
    """Links to the values of one flattening of a graph, as links to those of another."""
    same: dict[Value, Value] = {opened.values[x]: y for x, y in flat.values.items()}
    same |= {x: x for x in flat.graph.inputs.values()}
    return {x: replace(link, source=same[link.source]) for x, link in links.items() if link.source in same}
