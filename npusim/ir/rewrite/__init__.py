"""Rewriting graphs with rules that match, check and replace in separate steps."""

from npusim.ir.rewrite.engine import SHARING, rewrite
from npusim.ir.rewrite.patterns import (
    Match,
    Operand,
    Pattern,
    constant,
    either,
    number,
    op,
    scalar,
    stands_for,
)
from npusim.ir.rewrite.rules import Rule, Stats, rule

__all__ = [
    "SHARING", "Match", "Operand", "Pattern", "Rule", "Stats",
    "constant", "either", "number", "op", "rewrite", "rule", "scalar", "stands_for",
]  # fmt: skip
