"""Replaces composites by the primitives that they stand for."""

from npusim.ir import Builder, Value, decomposition
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import is_composite
from npusim.passes.base import rule_pass
from npusim.passes.simplify import TIDYING


@rule(op(None).where(is_composite))
def decompose_composite(b: Builder, m: Match) -> tuple[Value, ...]:
    """Any composite, whether the target has it or not."""
    return b.inline(decomposition(m.root), m.root.operands)


DECOMPOSE = rule_pass("decompose", (decompose_composite, *TIDYING), share=True)
