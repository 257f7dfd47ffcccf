"""Strict mode: runs the tile program that is timed, against modelled on-chip memories."""

from npusim.runtime.strict.machine import run_strictly

__all__ = ["run_strictly"]
