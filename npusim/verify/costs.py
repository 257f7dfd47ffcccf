"""What things cost on the target: two models, and keeping an op in fp32."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from npusim.errors import NpusimError
from npusim.files import read_text
from npusim.ir import F16, Graph
from npusim.passes import Options, lower
from npusim.passes.fusion.regions import within_regions
from npusim.passes.precision.amp_lists import COLOURS
from npusim.program import Program
from npusim.target import Target
from npusim.verify.verdict import Cycles, Verdict


def count_both(source: Graph, lowered: Graph, target: Target, options: Options, verdict: Verdict) -> None:
    """Enters the cycles of two models as written, with only what the target forces, and of our own lowering."""
    written = Options(passes=["legalise"], plugins=options.plugins, no_host=options.no_host)

    def attempt(graph: Graph, what: str) -> int | None:
        try:
            return _cycles(graph, target, written)
        except NpusimError as error:
            verdict.notes.append(f"no cycles for {what}: {error}")
            return None

    verdict.cycles = Cycles(attempt(source, "the source"), attempt(lowered, "the lowering"))
    if verdict.cycles.source is not None:
        verdict.cycles.compiled = _cycles(source, target, options)


def _cycles(graph: Graph, target: Target, options: Options) -> int:
    return Program(lower(graph, target, options), target).estimate().cycles


def cost_of_fp32(graph: Graph, target: Target, options: Options, nodes: Sequence[str]) -> int | None:
    """The cycles that putting nodes on the black list adds, or None if the target cannot run them in fp32."""
    # For a model that is already in fp16, O2 changes nothing else.
    mixed = replace(options, amp=options.amp or "fp16:O2")
    lists = options.amp_lists or {}
    kept = _with_black(lists if isinstance(lists, Mapping) else tomllib.loads(read_text(lists)), nodes)
    try:
        lowered = lower(graph, target, replace(mixed, amp_lists=kept))
        ops = [
            op for outer in lowered.graph.ops for op in within_regions(outer) if set(nodes) & set(op.sources)
        ]
        if any(op.kind != "cast" and F16 in (op.results[0].type.element, op.attrs.get("acc")) for op in ops):
            return None
        return Program(lowered, target).estimate().cycles - _cycles(graph, target, mixed)
    except NpusimError:
        return None


def _with_black(lists: Mapping[str, Any], nodes: Sequence[str]) -> dict[str, Any]:
    """An entry for one precision goes before a shared one."""
    own = lists.get("fp16", {})
    moved = {colour: [name for name in own.get(colour, ()) if name not in nodes] for colour in COLOURS}
    return {**lists, "fp16": moved | {"black": [*moved["black"], *nodes]}}
