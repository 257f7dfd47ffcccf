"""Asking what if: two reports or several formats compared, and sweeps over many designs."""

from npusim.explore.accuracy import NetworkComparison, compare
from npusim.explore.advice import Advice, advise
from npusim.explore.effects import Effect
from npusim.explore.matching import Diff, OpMatch, diff, diff_phases
from npusim.explore.results import Sweep
from npusim.explore.rows import Figures, Row
from npusim.explore.runner import sweep

__all__ = [
    "Advice",
    "Diff",
    "Effect",
    "Figures",
    "NetworkComparison",
    "OpMatch",
    "Row",
    "Sweep",
    "advise",
    "compare",
    "diff",
    "diff_phases",
    "sweep",
]
