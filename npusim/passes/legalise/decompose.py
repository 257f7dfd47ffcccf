"""Replaces composites by the primitives that they stand for."""

from npusim.ir import Builder, Value, decomposition, definition
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import is_composite
from npusim.passes.base import rule_pass
from npusim.passes.simplify import TIDYING


@rule(op(None).where(lambda x: is_composite(x) and not definition(x.kind).arithmetic))
def decompose_composite(b: Builder, m: Match) -> tuple[Value, ...]:
    """Any composite, whether the target has it or not. One with an arithmetic of its own would lose it."""
    return b.inline(decomposition(m.root), m.root.operands)


DECOMPOSE = rule_pass("decompose", (decompose_composite, *TIDYING), share=True)
