"""What would make a whole model faster. The report says what to try, and a real estimate measures each try."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from npusim.errors import NpusimError
from npusim.explore.evaluate import estimate
from npusim.explore.setup import Setup
from npusim.explore.space import Design, is_target_key, spelled
from npusim.ir import Graph
from npusim.target import Target, flatten
from npusim.timing import Report

Kind = Literal["chip", "format", "lowering"]

_TRIES: dict[Kind, int] = {"chip": 3, "format": 1, "lowering": 1}  # estimates, which is what advice costs
_LEAST_GAIN = 0.01


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    kind: Kind
    change: str
    options: list[str]
    """What to add to the command, in place of any option that sets the same."""
    seconds: float
    gain: float
    """The share of the time that it saves."""
    area_mm2: float | None


class _Idea(NamedTuple):
    hope: float
    """The share of the time that it bears on."""
    kind: Kind
    change: str
    design: Design


def advise(model: str | Path | Graph, **options: Any) -> list[Advice]:
    """The changes that save most of a model's time, or of a checkpoint's whole request. `options` are a sweep's."""
    setup = Setup.of(model, {}, options, {})
    reports, request = estimate(setup, {})
    target = next(iter(request.passes.values()))[0].target if request else setup.target({})
    shares, before = _shares(reports), sum(report.seconds for report in reports)
    ideas = [
        *_for_chip(shares, target, reports),
        *_for_format(shares, setup),
        *_for_lowering(shares, target, setup),
    ]
    found, left = [], Counter(_TRIES)
    for idea in sorted(ideas, key=lambda idea: -idea.hope):
        if idea.hope < 2 * _LEAST_GAIN or not left[idea.kind]:
            continue
        try:
            changed = estimate(setup, idea.design)[0]
        except NpusimError:
            continue  # the target does not take it
        left[idea.kind] -= 1
        seconds = sum(report.seconds for report in changed)
        # Time that moves to the host is not saved.
        if seconds <= (1 - _LEAST_GAIN) * before and len(changed[0].host_ops) <= len(reports[0].host_ops):
            figures = {"seconds": seconds, "gain": 1 - seconds / before, "area_mm2": changed[0].area_mm2}
            found.append(Advice(kind=idea.kind, change=idea.change, options=_options(idea.design), **figures))
    return sorted(found, key=lambda advice: advice.seconds)


def _options(design: Design) -> list[str]:
    pairs = (
        ("--set", f"{key}={spelled(x)}") if is_target_key(key) else (f"--{key}", x)
        for key, x in design.items()
    )
    return [word for pair in pairs for word in pair]


def _shares(reports: Sequence[Report]) -> dict[str, float]:
    """The share of the time that goes to each engine, and to each kind of waiting."""
    cycles: Counter[str] = Counter()
    for op in (op for report in reports for op in report.ops):
        busy = {"matrix": op.matrix_cycles, "vector": op.vector_cycles, "dma": op.dma_cycles}
        engine = max(busy, key=busy.__getitem__)
        behind_array = engine == "matrix" and op.output_cycles >= 0.9 * op.matrix_cycles
        cycles.update({"output" if behind_array else engine: op.busy_cycles})
        cycles.update(op.stalls)
    total = cycles.total() or 1
    return {
        cause: cycles[cause] / total
        for cause in ("matrix", "output", "vector", "dma", "launch", "latency", "stack")
    }


def _for_chip(shares: dict[str, float], target: Target, reports: Sequence[Report]) -> Iterator[_Idea]:
    values = flatten(target)

    def scaled(hope: float, change: str, factor: float, *keys: str) -> Iterator[_Idea]:
        numbers = {key: values[key] * factor for key in keys if 0 < values.get(key, 0) < float("inf")}
        if numbers:
            yield _Idea(
                hope, "chip", change, {key: int(x) if x == int(x) else x for key, x in numbers.items()}
            )

    traffic, weights = sum(x.dram_bytes for x in reports), sum(op.weight_bytes for op in reports[0].ops)
    spilled = max(1 - weights / traffic, 0) if len(reports) == 1 and traffic else 0
    computing = shares["matrix"] + shares["output"] + shares["vector"]
    bandwidths = "dram.bytes_per_second", "dma.bytes_per_cycle", "flash.bytes_per_second"
    yield from scaled(0.99 * computing, "Twice the cores", 2, "cores")
    yield from scaled(shares["matrix"], "Twice the arrays in each core", 2, "matrix.arrays")
    yield from scaled(
        shares["output"],
        "An output stage twice as fast",
        2,
        "output.elements_per_cycle",
        "output.lookups_per_cycle",
    )
    if not target.stack.cpu_bytes_per_second:
        yield from scaled(shares["vector"], "Vector units twice as wide", 2, "vector.bytes_per_cycle")
    yield from scaled(shares["dma"], "Twice the memory bandwidth", 2, *bandwidths)
    yield from scaled(
        shares["dma"] * spilled, "Twice the memory on chip", 2, "scratchpad.bytes", "shared.bytes"
    )
    yield from scaled(shares["launch"], "Half the time to start an op", 0.5, "launch_cycles")
    yield from scaled(
        shares["latency"],
        "Half the latency of DRAM",
        0.5,
        "dma.load_latency_cycles",
        "dma.store_latency_cycles",
    )


def _for_format(shares: dict[str, float], setup: Setup) -> Iterator[_Idea]:
    weights, activations = setup.options.get("weights") or {}, str(setup.options.get("activations", ""))
    usual = str(weights.get("*", "") if isinstance(weights, dict) else weights)
    moving, computing = shares["dma"], shares["matrix"] + shares["vector"]
    ideas: list[tuple[float, str, Design]] = []
    if not setup.checkpoint and not activations.startswith("int8:static"):
        ideas += [(moving + computing, "An int8 network", {"weights": "int8", "activations": "int8:static"})]
    elif not usual.startswith("int4"):
        schemes = ["int4:g128", "int4"] if setup.checkpoint else ["int4"]
        ideas += [(moving, "4-bit weights", {"weights": scheme}) for scheme in schemes]
    if not usual:
        ideas += [(moving / 2, "8-bit weights", {"weights": "int8"})]
    elif not activations:
        ideas += [(shares["matrix"], "8-bit activations", {"activations": "int8"})]
    for hope, change, design in ideas:
        yield _Idea(hope, "format", f"{change}, if `compare` shows that the model bears it", design)


def _for_lowering(shares: dict[str, float], target: Target, setup: Setup) -> Iterator[_Idea]:
    policy, values = target.policy, flatten(target)
    ideas: list[tuple[bool, float, str, Design]] = [
        (
            setup.checkpoint and policy.extent_block != 1,
            1,
            "No padding of the prompt or the context",
            {"policy.extent_block": 1},
        ),
        (
            not (setup.checkpoint or policy.stripes),
            shares["dma"] / 2,
            "Chains of layers in stripes",
            {"policy.stripes": True},
        ),
        (
            policy.prefetch_ops == 1,
            shares["dma"] / 3,
            "Weights fetched several ops ahead",
            {"policy.prefetch_ops": 8},
        ),
        (
            not policy.overlap_ops,
            shares["launch"] + shares["latency"],
            "Ops that overlap",
            {"policy.overlap_ops": True},
        ),
    ]
    delays = {key: x / 2 for key, x in values.items() if key.startswith("stack.") and "_seconds" in key and x}
    ideas += [(bool(delays), shares["stack"] / 2, "Half the runtime's own time", delays)]
    yield from (_Idea(hope, "lowering", change, design) for applies, hope, change, design in ideas if applies)
