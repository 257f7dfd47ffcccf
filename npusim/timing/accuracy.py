"""What a report may claim about its own accuracy: the target's held-out error on like work, or nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from npusim.ir import Op
from npusim.target.evidence import is_as_measured, summary
from npusim.target.stacks import is_decoder
from npusim.tiles import TileProgram
from npusim.timing.report import OpReport

_MARGIN = 2  # how far, as a factor, work may lie outside what was measured and still count as like it
_MOST = 0.9  # the share of the cycles at which one op stands for a program
_NAMES = {
    "model": "whole networks",
    "prefill": "prefills",
    "decode": "decode steps",
    "matmul": "single matmuls",
    "conv": "single convolutions",
    "attention": "single attentions",
    "vector": "single vector ops",
}


class Traits(NamedTuple):
    """What makes two pieces of work alike."""

    work: str
    stack: str
    cores: int
    types: str
    bytes: float
    macs_per_byte: float


def statement(program: TileProgram, ops: Sequence[OpReport], runs: int) -> str:
    target = program.target
    if not target.calibration.evidence or not is_as_measured(target):
        return summary(target)
    traits = traits_of(program, ops, runs)
    name, evidence = _NAMES[traits.work], target.calibration.evidence
    like = next((each for each in evidence if (each.work, each.stack) == (traits.work, traits.stack)), None)
    if like is None:
        return f"extrapolated: there is no held-out measurement of {name} on this chip"
    if traits.cores not in like.cores:
        return f"extrapolated: {name} were measured only with cores = {' or '.join(map(str, like.cores))}"
    if traits.types not in like.types:
        return f"extrapolated: {name} were not measured in {traits.types}"
    ranges = (traits.bytes, like.bytes), (traits.macs_per_byte, like.macs_per_byte)
    if not all(least / _MARGIN <= value <= most * _MARGIN for value, (least, most) in ranges):
        return f"extrapolated: no {name} of this size and shape were measured"
    rows = f"{like.rows} held-out measurement{'s' * (like.rows > 1)}"
    return f"expect an error of about {max(like.error, 0.01):.0%}, the mean over {rows} of {name}"


def traits_of(program: TileProgram, ops: Sequence[OpReport], runs: int) -> Traits:
    """A program as a decoder's `prefill` or `decode`, as a `model`, or as the one op that takes its time."""
    target, products, reports = program.target, _products(program), dict(zip(program.source.ops, ops))
    place = target.stack.name, target.cores
    macs = sum(op.macs for op in ops) / max(1, runs)
    longest = max(reports, key=lambda op: reports[op].cycles, default=None)
    if longest and len(products) < 2 and reports[longest].cycles >= _MOST * sum(op.cycles for op in ops):
        size = max(1, sum(x.type.nbytes for x in (*longest.operands, *longest.results)))
        if product := products.get(longest):
            return Traits(product.kind, *place, _types(product), size, macs / size)
        return Traits("vector", *place, str(longest.results[0].type.element), size, 0)
    work = "model"
    if is_decoder(program.source):
        queries = max(
            (op.operands[0].shape[2] for op in products.values() if op.attrs.get("causal")), default=0
        )
        work = "decode" if queries == 1 else "prefill"
    weights: Counter[str] = Counter()
    for op, report in reports.items():
        weights[_types(products[op]) if op in products else "no products"] += report.weight_bytes
    size = max(1, weights.total())
    return Traits(work, *place, max(weights, key=weights.__getitem__, default=""), size, macs / size)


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
