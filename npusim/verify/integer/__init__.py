"""Checks a statically quantised lowering: its arithmetic between codes, and the range of each quantiser."""

from npusim.verify.integer.compare import compare_integer, requantises, suited_inputs

__all__ = ["compare_integer", "requantises", "suited_inputs"]
