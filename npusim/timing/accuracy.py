"""What a report may claim about its own accuracy: the target's held-out error on like work, or nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from npusim.ir import Op, definition
from npusim.target.evidence import is_as_measured, summary
from npusim.target.spec import Evidence
from npusim.tiles import TileProgram
from npusim.timing.report import OpReport

_MARGIN = 2  # how far, as a factor, work may lie outside what was measured and still count as like it


class Traits(NamedTuple):
    """What makes two pieces of work alike."""

    work: str
    types: str
    bytes: float
    macs_per_byte: float


def statement(program: TileProgram, ops: Sequence[OpReport], runs: int) -> str:
    target = program.target
    if not target.calibration.evidence or not is_as_measured(target):
        return summary(target)
    evidence = {entry.work: entry for entry in target.calibration.evidence}
    whole, parts = whole_traits(program, ops, runs), op_traits(program, ops, runs)
    if whole.work in evidence and len(parts) > 1:
        parts = Counter({whole: 1})
    verdicts: Counter[tuple[str, str]] = Counter()
    for traits, cycles in parts.items():
        verdicts[traits.work, _verdict(traits, evidence.get(traits.work))] += cycles
    if not any(work in evidence for work, _ in verdicts):
        return f"extrapolated: there is no held-out measurement of such work. The target's {summary(target)}"
    if len(verdicts) == 1:
        return ": ".join(next(iter(verdicts)))
    shares = (
        f"{work}, {cycles / verdicts.total():.0%} of cycles: {verdict}"
        for (work, verdict), cycles in verdicts.most_common()
    )
    return "ops were measured alone, so their sum is extrapolated; " + "; ".join(shares)


def _verdict(traits: Traits, evidence: Evidence | None) -> str:
    if evidence is None:
        return "no held-out measurement"
    error = (
        f"{evidence.error:.1%} mean error on {evidence.rows} held-out measurement{'s' * (evidence.rows > 1)}"
    )
    if traits.types not in evidence.types:
        return f"extrapolated to {traits.types} ({error} of {', '.join(evidence.types)})"
    ranges = (traits.bytes, evidence.bytes), (traits.macs_per_byte, evidence.macs_per_byte)
    if not all(least / _MARGIN <= value <= most * _MARGIN for value, (least, most) in ranges):
        return f"extrapolated to this size or shape ({error} of others)"
    return error


def op_traits(program: TileProgram, ops: Sequence[OpReport], runs: int) -> Counter[Traits]:
    """The cycles that go to each sort of op."""
    products, found = _products(program), Counter[Traits]()
    for op, report in zip(program.source.ops, ops):
        if not report.cycles:
            continue
        if op in products:
            work, types = products[op].kind, _types(products[op])
        else:
            moves = op.host or definition(op.kind).family in ("movement", "view")
            work, types = "movement" if moves else "vector", str(op.results[0].type.element)
        size = max(1, sum(x.type.nbytes for x in (*op.operands, *op.results)))
        found[Traits(work, types, size, report.macs / runs / size)] += report.cycles
    return found


def whole_traits(program: TileProgram, ops: Sequence[OpReport], runs: int) -> Traits:
    """A program as one piece of work: a `model`, or a decoder's `prefill` or `decode`."""
    products, work = _products(program), "model"
    queries = [op.operands[0].shape[2] for op in products.values() if op.kind == "attention"]
    if queries and program.source.states:
        work = "decode" if max(queries) == 1 else "prefill"
    weights: Counter[str] = Counter()
    for op, report in zip(program.source.ops, ops):
        weights[_types(products[op]) if op in products else "no products"] += report.weight_bytes
    size = max(1, weights.total())
    types = max(weights, key=weights.__getitem__, default="")
    return Traits(work, types, size, sum(op.macs for op in ops) / max(1, runs) / size)


def _products(program: TileProgram) -> dict[Op, Op]:
    """The matmul, conv or attention within each op that has one."""
    return {
        program.split.owners[step.op]: product
        for step in program.steps
        for product in step.task.pipeline.tiling.matrix_ops[:1]
        if not step.op.host
    }


def _types(product: Op) -> str:
    return " x ".join(str(x.type.element) for x in product.operands[:2])
