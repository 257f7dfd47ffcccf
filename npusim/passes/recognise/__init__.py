"""Finds composites in the primitives that exporters spell them out in.

Each rule takes one small step, and later ones build on it: a layer norm is the RMS norm of a centred
value, which then absorbs its gamma and its beta.
"""

from npusim.ir.rewrite import Rule
from npusim.passes.base import rule_pass
from npusim.passes.recognise import activations, attention, norms, rope
from npusim.passes.simplify import TIDYING

_MODULES = (norms, activations, rope, attention)
_RULES = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Rule)]

RECOGNISE = rule_pass("recognise", (*_RULES, *TIDYING), share=True)
