"""Lowering: passes from a model's graph to one that a target can run, and all that a plugin needs."""

from npusim.ir.rewrite import Match, Rule, constant, either, op, rule, scalar
from npusim.ops import composite
from npusim.ops.declare import with_arithmetic
from npusim.passes.base import Context, Pass, graph_pass, rule_pass
from npusim.passes.options import Options
from npusim.passes.pipeline import Lowered, PassRun, lower
from npusim.passes.plugins import Plugin, load_plugins

__all__ = [
    "Context",
    "Lowered",
    "Match",
    "Options",
    "Pass",
    "PassRun",
    "Plugin",
    "Rule",
    "composite",
    "constant",
    "either",
    "graph_pass",
    "load_plugins",
    "lower",
    "op",
    "rule",
    "rule_pass",
    "scalar",
    "with_arithmetic",
]  # fmt: skip
