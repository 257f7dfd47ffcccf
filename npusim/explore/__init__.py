"""Asking what if: two reports compared, and sweeps over many designs."""

from npusim.explore.matching import Diff, Match, diff, diff_phases

__all__ = ["Diff", "Match", "diff", "diff_phases"]
