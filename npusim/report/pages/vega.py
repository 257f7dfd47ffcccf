"""Short ways to write the Vega-Lite that the charts have in common."""

import json
from collections.abc import Callable, Iterable, Mapping
from math import ceil, floor, log10
from typing import Any

from npusim.report.pages.layout import Spec

BLUE, GREEN, AMBER, PURPLE, RED, GREY = "#3b76d9", "#1fa187", "#e69f26", "#9467d0", "#d94b4b", "#98a2b3"
SERIES = [BLUE, AMBER, GREEN, PURPLE, RED, "#3fb6d3", "#c96aa6", "#8a9a2b", "#a0714f", GREY]
BOUNDS = {"matrix": BLUE, "vector": GREEN, "dma": AMBER, "overhead": PURPLE, "host": RED}

# A pinch also sets this key. Without it, scrolling down a page would get caught in every chart.
ZOOM = {
    "name": "zoom",
    "bind": "scales",
    "select": {"type": "interval", "encodings": ["x"], "zoom": "wheel![event.ctrlKey]"},
}

_INK, _LINE = "#555f70", "#8892a233"  # on a page, text takes the ink of its theme instead
_TEXT = {"labelColor": _INK, "titleColor": _INK, "labelFontSize": 11, "titleFontWeight": 500}
_CONFIG = {
    "font": "Inter, system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": _TEXT | {"gridColor": _LINE, "domainColor": _LINE, "tickColor": _LINE, "titlePadding": 8},
    "legend": _TEXT | {"orient": "top", "titleOrient": "left", "offset": 8},
    "range": {"category": SERIES},
    "text": {"color": _INK},
    "aria": False,  # a description of each of thousands of marks is slow, and the tables hold the same
}


def chart(height: int, *layers: Spec, renderer: str = "svg") -> Spec:
    """Layers over each other, as wide as the page has room for. A `canvas` is quicker for many marks."""
    options = {"embedOptions": {"renderer": renderer}}
    size = {"width": "container", "height": height, "autosize": {"type": "fit-x", "contains": "padding"}}
    drawn = [layer for layer in layers if layer["data"]["values"]]
    return {"layer": drawn, "background": "transparent", "config": _CONFIG, "usermeta": options} | size


def layer(rows: Iterable[Mapping[str, Any]], mark: Spec, **encoding: Any) -> Spec:
    return {"data": {"values": list(rows)}, "mark": mark, "encoding": encoding}


def number(field: str, title: str | None = None, **properties: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title} | properties


def category(field: str, title: str | None = None, **properties: Any) -> Spec:
    return {"field": field, "type": "nominal", "title": title} | properties


def prefixed(unit: str = "", sign: str = "") -> Spec:
    """An axis whose labels each take their own SI prefix."""
    return {"labelExpr": f"datum.value ? format(datum.value, '{sign}~s') + '{unit}' : '0'", "tickCount": 6}


def ticks(labels: Mapping[float, str]) -> Spec:
    """An axis with these ticks and no others."""
    values = list(labels)
    expression = f"{json.dumps(list(labels.values()))}[indexof({json.dumps(values)}, datum.value)]"
    return {"values": values, "labelExpr": expression, "labelOverlap": True, "labelSeparation": 6}


def logarithmic(low: float, high: float, show: Callable[[float], str]) -> Spec:
    """A scale and an axis with a few round ticks."""
    decades = range(floor(log10(low)), ceil(log10(high)) + 1)
    steps = (1,) if len(decades) > 5 else (1, 3) if len(decades) > 3 else (1, 2, 5)
    values = [float(f"{step}e{decade}") for decade in decades for step in steps]
    scale = {"type": "log", "nice": False, "padding": 16}
    return {"scale": scale, "axis": ticks({value: show(value) for value in values})}


def names(field: str, length: int = 34) -> Spec:
    """An axis of op names in the order of the data. A long name keeps its last whole parts."""
    cut = f"replace(truncate(datum.label, {length}, 'left'), /^…[^./]*[./*]+(?=[a-z])/i, '…')"
    axis = {"labelExpr": cut, "labelLimit": 0, "ticks": False}
    return category(field, sort=None, axis=axis | {"domain": False, "labelPadding": 6})


def colours(field: str, palette: Mapping[str, str], used: Iterable[str], title: str | None = None) -> Spec:
    """Fixed colours, with only those that are used in the legend."""
    present = set(used)
    domain = [name for name in palette if name in present]
    return category(field, title, scale={"domain": domain, "range": [palette[name] for name in domain]})


def tooltip(*fields: str) -> list[Spec]:
    return [category(field, field) for field in fields]
