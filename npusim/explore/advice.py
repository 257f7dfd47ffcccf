"""What would make a whole model faster. The report says what to try, and a real estimate measures each try."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from npusim import llm
from npusim.errors import NpusimError
from npusim.explore.evaluate import LOWERING_KEYS
from npusim.explore.setup import LOAD_OPTIONS
from npusim.frontends import load, model_kind
from npusim.frontends.checkpoint import open_checkpoint
from npusim.ir import Extents, Graph
from npusim.llm.programs import Programs
from npusim.passes import load_plugins
from npusim.program import Program, compile
from npusim.spelling import as_options
from npusim.target import Target, flatten, load_target
from npusim.timing import Report

Kind = Literal["chip", "format", "lowering"]
_Options = dict[str, Any]

_TRIES: dict[Kind, int] = {"chip": 3, "format": 1, "lowering": 1}  # estimates, which is what advice costs
LEAST_GAIN = 0.01
_LEAST_HOPE = 0.1  # halving less of the time than this is not worth an estimate


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    """One change, and what an estimate with it gives."""

    kind: Kind
    change: str
    options: list[str]
    """What to add to the end of the command."""
    seconds: float
    gain: float
    """The share of the time that it saves."""
    area_mm2: float | None


class _Idea(NamedTuple):
    hope: float
    """The share of the time that it bears on."""
    kind: Kind
    change: str
    options: _Options


def advise(
    model: str | Path | Graph,
    *,
    baseline: Program | llm.Estimate | None = None,
    extents: Extents = None,
    **options: Any,
) -> list[Advice]:
    """The changes that save most of a model's time, or of a checkpoint's whole request, the best first.

    `options` are those of `npusim.load` and `npusim.compile`, or of `npusim.llm.estimate`. If you already
    have the program or the estimate that they give, pass it as `baseline` to save time.
    """
    if not isinstance(model, Graph) and (options.get("shapes") or model_kind(model) != "checkpoint"):
        loading = {name: options.pop(name) for name in ("shapes", *LOAD_OPTIONS) if name in options}
        plugin = options.get("plugin", ())
        plugins = load_plugins([plugin] if isinstance(plugin, str | Path) else plugin)
        options["plugin"] = [plugins] if plugin else []  # the graph's ops must be those that the passes know
        with plugins.scope():
            model = load(model, **loading)
    trials: _GraphTrials | _RequestTrials
    if isinstance(model, Graph):
        program = baseline if isinstance(baseline, Program) else compile(model, **options)
        trials = _GraphTrials(model, program, extents)
    else:
        request = baseline if isinstance(baseline, llm.Estimate) else llm.estimate(model, **options)
        trials = _RequestTrials(model, request)

    before, target = trials.before, trials.target
    shares = _shares(before)
    ideas = [
        *_for_chip(shares, target, before),
        *_for_format(shares, before, options),
        *_for_lowering(shares, target, before),
    ]
    found, left = [], Counter(_TRIES)
    for idea in sorted(ideas, key=lambda idea: -idea.hope):
        if idea.hope < _LEAST_HOPE or not left[idea.kind]:
            continue
        try:
            after = trials.estimate(_changed(options, idea.options), _lowers_alike(options, idea))
        except NpusimError:
            continue  # the target or the model does not take it
        left[idea.kind] -= 1
        seconds = sum(report.seconds for report in after)
        gain = 1 - seconds / sum(report.seconds for report in before)
        if gain >= LEAST_GAIN and all(map(_as_sound, before, after)):
            figures: _Options = {"seconds": seconds, "gain": gain, "area_mm2": after[0].area_mm2}
            found.append(
                Advice(kind=idea.kind, change=idea.change, options=as_options(idea.options), **figures)
            )
    return sorted(found, key=lambda advice: advice.seconds)


class _GraphTrials:
    def __init__(self, graph: Graph, program: Program, extents: Extents) -> None:
        self._graph, self._program, self._extents = graph, program, extents
        self.before, self.target = [program.estimate(extents)], program.target

    def estimate(self, options: _Options, lowers_alike: bool) -> list[Report]:
        if lowers_alike:
            program = self._program.on(load_target(options.get("target", "generic"), options["set"]))
        else:
            program = compile(self._graph, **options)
        return [program.estimate(self._extents)]


class _RequestTrials:
    def __init__(self, model: str | Path, request: llm.Estimate) -> None:
        self._checkpoint, self._request = open_checkpoint(model, weights=False), request
        self.before, self.target = [request.prefill, request.decode], request.passes["prefill"][0].target

    def estimate(self, options: _Options, lowers_alike: bool) -> list[Report]:
        workload, sizes = self._request.workload, {field.name for field in fields(llm.Workload)}
        programs = Programs(self._checkpoint, **{name: x for name, x in options.items() if name not in sizes})
        if lowers_alike:
            phases = workload.phases(programs.target, programs.cache)
            for name, (program, _) in self._request.passes.items():
                programs[phases[name].step] = program.on(programs.target)
        request = programs.estimate(workload)
        return [request.prefill, request.decode]


def _changed(options: _Options, change: _Options) -> _Options:
    """As on a command line, a later key or scheme replaces its like and leaves the others."""
    changed = options | change | {"set": {**(options.get("set") or {}), **change.get("set", {})}}
    if "weights" in change and isinstance(options.get("weights"), Mapping):
        changed["weights"] = {**options["weights"], "*": change["weights"]}
    return changed


def _lowers_alike(options: _Options, idea: _Idea) -> bool:
    """A plugin's passes may read any key, and a tile program has to be checked against each chip."""
    keys = idea.options.get("set", ())
    by_hand = options.get("plugin") or options.get("tiles")
    return bool(keys) and not by_hand and not any(key.startswith(LOWERING_KEYS) for key in keys)


def _as_sound(before: Report, after: Report) -> bool:
    """Time that moves to the host is not saved, and a model that no longer fits takes none."""
    return len(after.host_ops) <= len(before.host_ops) and (after.fits is not False or before.fits is False)


def _shares(reports: Sequence[Report]) -> dict[str, float]:
    """The share of the time that goes to each engine, and to each kind of waiting."""
    cycles: Counter[str] = Counter()
    for op in (op for report in reports for op in report.ops):
        busy = {"matrix": op.matrix_cycles, "vector": op.vector_cycles, "dma": op.dma_cycles}
        engine = max(busy, key=busy.__getitem__)
        behind_array = engine == "matrix" and op.output_cycles >= 0.9 * op.matrix_cycles
        cycles.update({"output" if behind_array else engine: op.busy_cycles})
        cycles.update(op.stalls)
    causes = "matrix", "output", "vector", "dma", "launch", "latency", "stack"
    return {cause: cycles[cause] / (cycles.total() or 1) for cause in causes}


def _scaled(target: Target, factor: float, *keys: str) -> _Options:
    """Those of the keys that the target limits."""
    values = flatten(target)
    numbers = {key: type(x)(x * factor) for key in keys if 0 < (x := values.get(key) or 0) < 2**59}
    return {"set": numbers} if numbers else {}


def _for_chip(shares: dict[str, float], target: Target, reports: Sequence[Report]) -> Iterator[_Idea]:
    traffic, weights = reports[0].dram_bytes, sum(op.weight_bytes for op in reports[0].ops)
    spilled = max(1 - weights / traffic, 0) if len(reports) == 1 and traffic else 0
    vector = 0 if target.stack.cpu_bytes_per_second else shares["vector"]
    ideas = [
        (shares["matrix"] + shares["output"] + vector, "Twice the cores", 2, "cores"),
        (shares["matrix"], "Twice the arrays in each core", 2, "matrix.arrays"),
        (
            shares["output"],
            "An output stage twice as fast",
            2,
            "output.elements_per_cycle output.lookups_per_cycle",
        ),
        (vector, "Vector units twice as wide", 2, "vector.bytes_per_cycle"),
        (shares["vector"] - vector, "A CPU twice as fast", 2, "stack.cpu_bytes_per_second"),
        (
            shares["dma"],
            "Twice the memory bandwidth",
            2,
            "dram.bytes_per_second dma.bytes_per_cycle flash.bytes_per_second",
        ),
        (shares["dma"] * spilled, "Twice the memory on chip", 2, "scratchpad.bytes shared.bytes"),
        (shares["launch"], "Half the time to start an op", 0.5, "launch_cycles"),
        (
            shares["latency"],
            "Half the latency of DRAM",
            0.5,
            "dma.load_latency_cycles dma.store_latency_cycles",
        ),
    ]
    for hope, change, factor, keys in ideas:
        if options := _scaled(target, factor, *keys.split()):
            yield _Idea(hope, "chip", change, options)


def _for_format(shares: dict[str, float], reports: Sequence[Report], options: _Options) -> Iterator[_Idea]:
    weights, decoder = options.get("weights") or {}, len(reports) > 1
    usual = weights.get("*", "") if isinstance(weights, Mapping) else weights
    in_floats = any(op.mac_type and op.mac_type != "i8" for op in reports[0].ops)
    moving, computing = shares["dma"], shares["matrix"] + shares["output"]
    network = {"weights": usual or "int8", "activations": "int8:static"}
    ideas: list[tuple[object, float, str, _Options]] = [
        (in_floats and not decoder, moving + computing + shares["vector"], "An int8 network", network),
        (decoder and not usual.startswith("int4"), moving, "4-bit weights", {"weights": "int4:g128"}),
        (not usual.startswith("int4"), moving, "4-bit weights", {"weights": "int4"}),
        (in_floats and not usual, moving / 2, "8-bit weights", {"weights": "int8"}),
        (
            in_floats and usual and not options.get("activations"),
            computing,
            "8-bit activations",
            {"activations": "int8"},
        ),
    ]
    yield from (_Idea(hope, "format", change, given) for applies, hope, change, given in ideas if applies)


def _for_lowering(shares: dict[str, float], target: Target, reports: Sequence[Report]) -> Iterator[_Idea]:
    policy, moving, waiting = target.policy, shares["dma"], shares["launch"] + shares["latency"]
    hidden = min(moving / 3, 1 - moving)  # a transfer can only hide behind other work
    ideas = [
        (any(report.padding for report in reports), 1, "No padding of run-time sizes", "extent_block", 1),
        (
            len(reports) == 1 and not policy.stripes,
            moving / 2,
            "Chains of layers in stripes",
            "stripes",
            True,
        ),
        (policy.prefetch_ops < 8, hidden, "Weights fetched several ops ahead", "prefetch_ops", 8),
        (not policy.overlap_ops, waiting, "Ops that overlap", "overlap_ops", True),
    ]
    for applies, hope, change, key, value in ideas:
        if applies:
            yield _Idea(hope, "lowering", change, {"set": {f"policy.{key}": value}})
    delays = (key for key in flatten(target) if key.startswith("stack.") and "_seconds" in key)
    if options := _scaled(target, 0.5, *delays):
        yield _Idea(shares["stack"] / 2, "lowering", "Half the runtime's own time", options)
