"""Results as people read them: tables for a terminal here, and pages in `npusim.report.pages`."""

from npusim.report.terminal import print_report

__all__ = ["print_report"]
