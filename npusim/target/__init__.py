"""The hardware description, and what is legal on it."""

from npusim.target.files import load_target, parse_settings, shipped_targets
from npusim.target.keys import Key, flatten, target_keys
from npusim.target.spec import Target, WeightRule

__all__ = [
    "Key",
    "Target",
    "WeightRule",
    "flatten",
    "load_target",
    "parse_settings",
    "shipped_targets",
    "target_keys",
]
