"""Puts what a comparison found in the user's terms: ops, source nodes and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Data, Graph, Op
from npusim.ir.traits import only_presents
from npusim.ir.walk import cone
from npusim.verify.budgets import enough
from npusim.verify.findings import Findings, Mismatch
from npusim.verify.graphs import Flat, computing, rounded_step, run
from npusim.verify.links import compatible
from npusim.verify.measure import relative_error
from npusim.verify.params import is_code
from npusim.verify.probes import REAL
from npusim.verify.regions import RegionPair
from npusim.verify.trace import bound_to
from npusim.verify.verdict import Fault


def _drops_elements(view: Op) -> bool:
    return view.result.type.size < view.operands[0].type.size


def _main(region: RegionPair, lowered: Flat) -> Op | None:
    """The last op that does more than give a whole result another shape or dtype."""
    ops = [op for op in region.ours.ops if not only_presents(op) or _drops_elements(op)] or region.ours.ops
    op = ops[-1] if ops else region.value.producer
    return op and lowered.owners[op]


def culprit(region: RegionPair, lowered: Flat, op: Op | None = None) -> str:
    """The name of the main op, or that of the node in the user's file which became several numbered ops."""
    if not (op := lowered.owners[op] if op else _main(region, lowered)):
        return region.value.name
    node, _, number = op.name.rpartition(".")
    return node if number.isdecimal() and op.sources == (node,) else op.name


def blame(
    stage: str, mismatches: Sequence[Mismatch], source: Flat, lowered: Flat, inputs: Mapping[str, Data]
) -> list[Fault]:
    faults, errors = [], _accumulated([x.region for x in mismatches], source, lowered, inputs)
    for mismatch, accumulated in zip(mismatches, errors):
        region, finding = mismatch.region, mismatch.finding
        op = lowered.owners[mismatch.op] if mismatch.op else _main(region, lowered)
        name, nodes = culprit(region, lowered, mismatch.op), source.sources(region.source_ops)
        first = region.link.source  # an input, if the region has no ops of the source
        approximated = source.sources(computing(region.theirs.ops))
        amount = enough(finding.needed, is_code(region.value))
        faults.append(
            Fault(
                stage=stage,
                op=name,
                kind=op.label if op else "output",
                sources=nodes or [first.name, *source.sources(source.graph.users.get(first, ()))],
                ops=list(dict.fromkeys(lowered.owners[x].name for x in region.ours.ops)) or [name],
                reason=finding.reason or "",
                probe=mismatch.probe,
                isolated=finding.error,
                accumulated=accumulated,
                cause=finding.cause,
                allowance=amount and f"{(*approximated, name)[0]}={amount}",
            )
        )
    return faults


def blame_op(stage: str, op: Op, reason: str, error: float) -> Fault:
    return Fault(
        stage=stage,
        op=op.name,
        kind=op.label,
        sources=list(op.sources),
        ops=[op.name],
        reason=reason,
        probe=REAL,
        isolated=error,
        accumulated=error,
    )


def misshapen_output(source: Graph, lowered: Graph) -> Fault | None:
    for name, x in lowered.outputs.items():
        wanted = source.outputs[name]
        if x.shape != wanted.shape or not compatible(x, wanted):
            op = x.producer or Op("output", (), (), {}, name, ())
            op = replace(op, sources=wanted.producer.sources if wanted.producer else ())
            return blame_op(
                "lowering", op, f"the output '{name}' is {x.type} and should be {wanted.type}", np.inf
            )
    return None


def _accumulated(
    regions: Sequence[RegionPair], source: Flat, lowered: Flat, inputs: Mapping[str, Data]
) -> list[float]:
    if not regions:
        return []
    wanted = run(cone(x.link.source for x in regions), bound_to(source.graph.inputs, inputs))
    try:
        got = run(cone(x.value for x in regions), bound_to(lowered.graph.inputs, inputs), rounded_step)
    except NpusimError:
        return [np.inf] * len(regions)
    return [relative_error(x.link.as_source(data), want) for x, data, want in zip(regions, got, wanted)]


def notes_on(stage: str, found: Findings, lowered: Flat) -> list[str]:
    """What the user should know, though it is no fault."""
    cured = [
        f"{stage}: '{culprit(x, lowered)}' gives numbers where the source gives NaN" for x in found.cured
    ]
    return cured + [
        f"{stage}: '{culprit(region, lowered)}' was checked only to within {resolution:.0%} of its largest value"
        for region, resolution in found.unsure
    ]
