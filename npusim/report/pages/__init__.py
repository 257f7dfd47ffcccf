"""Results as HTML pages. Each function returns one self-contained file that works offline."""

from npusim.report.pages.cost import report_page
from npusim.report.pages.diff import diff_page

__all__ = ["diff_page", "report_page"]
