"""Results as HTML pages. Each is one self-contained file that works offline.

The pages of `diff`, `sweep`, `compare` and `verify` are in the modules of those names.
"""

from npusim.report.pages.cost import report_page

__all__ = ["report_page"]
