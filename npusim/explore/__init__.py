"""Asking what if: two reports compared, and sweeps over many designs."""

from npusim.explore.effects import Effect
from npusim.explore.matching import Diff, OpMatch, diff, diff_phases
from npusim.explore.rows import Figures, Row
from npusim.explore.runner import Sweep, sweep

__all__ = ["Diff", "Effect", "Figures", "OpMatch", "Row", "Sweep", "diff", "diff_phases", "sweep"]
