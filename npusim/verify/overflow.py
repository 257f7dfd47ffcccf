"""Finds where fp16 overflows, also inside an op whose result is finite again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npusim.ir import F16, Data, Graph, Op, decomposition
from npusim.ir.traits import is_composite, only_moves, primitives
from npusim.ops.bounds import real
from npusim.ops.reference import evaluate_op, round_to
from npusim.verify.graphs import rounded_step, run

_GREATEST = F16.range[1]


@dataclass(frozen=True)
class Spill:
    op: Op
    peak: float
    masks: bool
    """Whether it only pushes masked scores to -inf and leaves some in every row, which a softmax takes well."""


def _is_f16(op: Op) -> bool:
    return op.attrs.get("acc") is F16 or op.results[0].type.element is F16


def spills_of(op: Op, operands: Sequence[Data]) -> list[Spill]:
    """Where finite operands give a value too large for fp16: in the op, or in those fused into it."""
    if is_composite(op):
        body = decomposition(op)
        found = spills_in(body, operands) if any(map(_is_f16, primitives(body.ops))) else []
        return found if op.kind == "fused" else [replace(spill, op=op) for spill in found]
    if not _is_f16(op) or only_moves(op):
        return []
    values = np.atleast_1d(real(evaluate_op(op, operands)[0]))
    if not (np.abs(values) > _GREATEST).any():
        return []
    over = np.isfinite(values) & np.isinf(round_to(values, F16))
    if not over.any():
        return []
    masks = op.kind in ("add", "sub") and (values[over] < 0).all() and (values > -_GREATEST / 2).any(-1).all()
    return [Spill(op, float(np.abs(values[over]).max()), bool(masks))]


def spills_in(graph: Graph, inputs: Sequence[Data]) -> list[Spill]:
    found: list[Spill] = []

    def step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
        found.extend(spills_of(op, operands))
        return rounded_step(op, operands)

    run(graph, dict(zip(graph.inputs.values(), inputs)), step)
    return found
