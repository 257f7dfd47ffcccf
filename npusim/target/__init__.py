"""The hardware description, and what is legal on it."""

from npusim.target.files import check_key, load_target, parse_settings, parse_value, shipped_targets
from npusim.target.keys import Key, flatten, target_keys
from npusim.target.spec import Target, WeightRule

__all__ = [
    "Key",
    "Target",
    "WeightRule",
    "check_key",
    "flatten",
    "load_target",
    "parse_settings",
    "parse_value",
    "shipped_targets",
    "target_keys",
]
