"""The parts that every page is made of, and their HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from npusim.report.summary import Fact
from npusim.report.tables import Table

Spec = dict[str, Any]
"""A Vega-Lite chart, or a part of one."""

_GLOBALS = "window.vegaEmbed = vegaEmbed;"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    spec: Spec
    half: bool = False
    """Whether it shares its row with another."""


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class PageSection:
    title: str = ""
    facts: Sequence[Fact] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[Notes] = ()
    about: Sequence[Notes] = ()
    """What the figures describe. Like the next two, it comes before the charts."""
    briefs: Sequence[Table] = ()
    """Tables of a few rows, which need no sorting and no filter."""
    texts: Sequence[str] = ()
    """Text that is laid out for a terminal."""
    tone: str = ""
    """`good` or `bad`, if the first fact is a verdict."""


def notes_of(lines: Mapping[str, Sequence[str]]) -> list[Notes]:
    return [Notes(*note) for note in lines.items() if note[1]]


def render_page(title: str, subtitle: str, sections: Sequence[PageSection]) -> str:
    """One file that needs no other, and no network."""
    library = _chart_library() if any(section.charts for section in sections) else ""
    return render("page.html", title=title, subtitle=subtitle, sections=sections, library=library)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    loader = PackageLoader(__package__)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)


@cache
def _chart_library() -> str:
    import vl_convert

    return vl_convert.javascript_bundle(_GLOBALS)
