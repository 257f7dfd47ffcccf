"""A region of a quantised lowering, which can run again with other codes inside it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from npusim.ir import Array, Data, Graph, Op, Value
from npusim.ir.traits import only_moves
from npusim.ir.walk import cone
from npusim.ops.bounds import real
from npusim.ops.reference import evaluate_op
from npusim.verify.graphs import Evaluator, run
from npusim.verify.integer.constants import Stored
from npusim.verify.integer.shadow import Anchors, jittered
from npusim.verify.integer.state import Sides, Suspect, Tensor
from npusim.verify.params import (
    is_code,
)


def keeps_codes(op: Op) -> bool:
    """Whether an op only moves or clips codes, and so rounds nothing."""
    return only_moves(op) or op.kind in ("max", "min", "clip")


class Trial:
    """One value of the lowering, with the region that computes it from the anchors."""

    def __init__(self, sides: Sides, anchors: Anchors, value: Value, tensor: Tensor) -> None:
        self.sides, self.value, self.tensor = sides, value, tensor
        self.anchors, self.data = anchors, real(tensor.data)
        self.has_untried = False
        """Whether a value of the source could not be compared, since too few codes tell no scale for it."""

    @cached_property
    def piece(self) -> Graph:
        """The lowered ops back to the anchors."""
        return cone([self.value], {cut.value for cut in self.tensor.cuts})

    @cached_property
    def ops(self) -> list[Op]:
        return [op for op in self.piece.ops if op.results[0] in self.sides.varying]

    @cached_property
    def stored(self) -> list[Stored]:
        return [each for op in self.ops for each in Stored.among(op, self.sides.varying)]

    def jittered(self, rng: np.random.Generator | None) -> Array:
        """The value with each tensor of codes inside its region moved by one."""

        def step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
            results = evaluate_op(op, operands)
            return jittered(op, results, rng) if op in self.ops and self._is_inner(op) else results

        return self._again(step)

    def repaired(self, suspect: Suspect) -> Array:
        """The value as it would be if a suspect had the source's codes."""
        return self._again(
            lambda op, x: [suspect.repaired] if op.results == (suspect.value,) else evaluate_op(op, x)
        )

    def _again(self, step: Evaluator) -> Array:
        return real(run(self.piece, {cut.value: cut.data for cut in self.tensor.cuts}, step)[0])

    def _is_inner(self, op: Op) -> bool:
        return not all(map(keeps_codes, self.ops[self.ops.index(op) + 1 :]))

    @cached_property
    def has_inner_codes(self) -> bool:
        return any(is_code(op.results[0]) and self._is_inner(op) for op in self.ops)
