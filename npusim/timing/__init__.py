"""Tile program to report: the only cost model."""

from npusim.timing.estimate import time_program, time_runs
from npusim.timing.report import OpReport, Report, cycles_by_bound, load_reports

__all__ = ["OpReport", "Report", "cycles_by_bound", "load_reports", "time_program", "time_runs"]
