"""From designs to their figures. A process lowers once for all designs that differ only in timing."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from npusim import llm
from npusim.errors import NpusimError
from npusim.explore.rows import Figures, Status
from npusim.explore.setup import LOAD_OPTIONS, Setup, digest
from npusim.explore.space import Design, is_target_key
from npusim.explore.suite import Suite
from npusim.frontends import load
from npusim.frontends.checkpoint import Checkpoint, Step, open_checkpoint
from npusim.ir import Graph
from npusim.ir.text import from_text
from npusim.llm.programs import Programs
from npusim.passes import Lowered, load_plugins
from npusim.program import Program, compile
from npusim.spelling import spelled
from npusim.timing import Report, cycles_by_bound

LOWERING_KEYS = (
    "name",
    "types.",
    "ops.",
    "policy.",
    "weights.formats",
    "stacks",
    "stack.converts_io",
    "stack.name",
    "stack.serves",
    "stack.checkpoint_amp",
)
"""All that our passes read of a target."""

_WORKLOAD = llm.estimate.__kwdefaults__ or {}


def lowering_key(setup: Setup, design: Design) -> str:
    """Equal for designs with the same lowered graph. A plugin's passes may read any key."""
    timing = (key for key in design if is_target_key(key) and not key.startswith(LOWERING_KEYS))
    ignored = set() if setup.options["plugin"] else set(timing)
    return digest({key: spelled(value) for key, value in design.items() if key not in ignored})


def evaluate(suite: Suite, batch: Mapping[int, Design]) -> dict[int, Figures]:
    for setup in suite.setups.values():
        _check_once(setup)
    outcomes = {}
    for index, design in batch.items():
        try:
            outcomes[index] = _outcome(*estimate(suite[design], design))
        except NpusimError as error:
            outcomes[index] = Figures(status="illegal", reason=" ".join(str(error).split()))
    return outcomes


def check_lowers(setup: Setup, designs: Sequence[Design]) -> None:
    """Refuses a sweep in which no design lowers, for then the model or a shared option is at fault."""
    failures: dict[str, NpusimError] = {}
    for design in designs:
        key = lowering_key(setup, design)
        try:
            setup.target(design)
        except NpusimError as error:
            failures.setdefault("", error)
            continue
        try:
            if key not in failures:
                programs(setup, design)
                return
        except NpusimError as error:
            failures[key] = error
    raise next(iter(failures.values()))


def programs(setup: Setup, design: Design) -> list[Program]:
    """A design's one program, or those of a checkpoint's phases."""
    if setup.checkpoint:
        return list(_decoder(setup, design)[0].values())
    target, options = setup.target(design), setup.arguments(design)
    known = _lowerings(setup, lowering_key(setup, design))
    if None not in known:
        shapes = json.dumps(options.pop("shapes", {}), default=int)
        options = {name: value for name, value in options.items() if name not in LOAD_OPTIONS}
        known[None] = compile(_graph(setup, shapes), target, **options).lowered
    return [Program(known[None], target)]


def estimate(setup: Setup, design: Design) -> tuple[list[Report], llm.Estimate | None]:
    """The report of each phase, and for a checkpoint what they mean in tokens."""
    if not setup.checkpoint:
        return [program.estimate() for program in programs(setup, design)], None
    decoder, workload = _decoder(setup, design)
    request = decoder.estimate(workload)
    return [request.prefill, request.decode], request


def _decoder(setup: Setup, design: Design) -> tuple[Programs, llm.Workload]:
    target, options = setup.target(design), setup.arguments(design)
    workload = llm.Workload(**{name: options.pop(name, usual) for name, usual in _WORKLOAD.items()})
    decoder = Programs(_checkpoint(setup), target, **options)
    known = _lowerings(setup, lowering_key(setup, design))
    for step, _ in workload.phases(decoder.target, decoder.cache).values():
        if step in known:
            decoder[step] = Program(known[step], decoder.target)
        known[step] = decoder[step].lowered
    return decoder, workload


def _outcome(reports: Sequence[Report], request: llm.Estimate | None) -> Figures:
    def total(figure: str) -> Any:
        return sum(getattr(report, figure) for report in reports)

    def peak(memory: str) -> int:
        return max(report.peak_bytes.get(memory, 0) for report in reports)

    hosted = max(len(report.host_ops) for report in reports)
    status: Status = "ok"
    reason = None
    if full := [(name, size) for name, size in reports[0].capacity_bytes.items() if peak(name) > size]:
        memory, size = full[0]
        status = "too large"
        reason = f"it needs {peak(memory):,} bytes of {memory.replace('dram', 'DRAM')}, and has {size:,}"
    elif hosted:
        status, reason = "incomplete", "some ops run on the host, and their time is not counted"
    last = reports[-1] if reports[-1].cycles else reports[0]
    tokens = request.decoded_tokens if request else 0
    return Figures(
        status=status,
        reason=reason,
        tokens_per_second=request.tokens_per_second if request else None,
        first_token_seconds=request.prefill.seconds if request else None,
        joules_per_token=last.joules / tokens if tokens and last.joules is not None else None,
        joules=None if last.joules is None else total("joules"),
        area_mm2=last.area_mm2,
        watts=max((report.watts for report in reports if report.watts), default=None),
        bound=next((bound for bound, _ in cycles_by_bound(last.ops)), None),
        peak_scratchpad_bytes=peak("scratchpad"),
        peak_dram_bytes=peak("dram"),
        weight_bytes=last.weight_bytes,
        host_ops=hosted,
        **{figure: total(figure) for figure in ("seconds", "cycles", "macs", "dram_bytes")},
    )


_check_once = lru_cache(maxsize=16)(Setup.check_unchanged)


@lru_cache(maxsize=16)
def _lowerings(setup: Setup, key: str) -> dict[Step | None, Lowered]:
    return {}


@lru_cache(maxsize=8)
def _graph(setup: Setup, shapes: str) -> Graph:
    options = {name: value for name, value in setup.options.items() if name in LOAD_OPTIONS}
    with load_plugins(setup.options["plugin"]).scope():
        return from_text(setup.model) if setup.inline else load(setup.model, json.loads(shapes), **options)


@lru_cache(maxsize=8)
def _checkpoint(setup: Setup) -> Checkpoint:
    return open_checkpoint(setup.model, weights=False)
