"""Charts of one report: the engines and the scratchpad over time, the roofline, the dearest ops."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from npusim.report import units
from npusim.report.folding import Fold
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, Spec
from npusim.timing import Report

MAX_SPANS = 1000  # about one to a pixel
MAX_POINTS = 500
MAX_BARS = 12

_ENGINES = ("dma", "vector", "matrix")  # from the bottom up
_SECONDS = vega.prefixed("s") | {"tickCount": {"expr": "ceil(width / 110)"}, "grid": False}
_GUTTER = {"minExtent": 58, "maxExtent": 58}  # lines up the charts that share the axis of time


def cost_charts(report: Report, folds: Sequence[Fold]) -> list[Chart]:
    if not report.cycles:
        return []
    spans = list(_spans(report))
    dearest = sorted(folds, key=lambda row: -row.cycles)
    products = [row for row in dearest if row.total("macs") and row.bound != "host"][:MAX_POINTS]
    charts = [_dearest(report, dearest[:MAX_BARS], half=bool(products))]
    if products:
        charts.append(_roofline(report, products))
    return [*charts, _timeline(report, spans), _scratchpad(report, spans)]


def _spans(report: Report) -> Iterator[dict[str, Any]]:
    """Each op's stretch of time. In a long program, neighbours too short to see become one."""
    least = report.cycles / MAX_SPANS if len(report.ops) > MAX_SPANS else 1
    tick = report.seconds / report.cycles / report.runs
    first = start = end = 0
    for stop, op in enumerate(report.ops, 1):
        end += op.cycles
        if end - start < least and stop < len(report.ops):
            continue
        if end > start:
            ops = report.ops[first:stop]
            longest = max(ops, key=lambda op: op.cycles)
            span = Fold(longest.name, longest.op, ops)
            held = max(op.scratchpad_bytes for op in ops)
            yield {
                "name": span.name,
                "op": span.op + (f" and {units.plural(len(ops) - 1, 'other op')}" if len(ops) > 1 else ""),
                "start": start * tick,
                "end": end * tick,
                "cycles": f"{span.cycles / report.runs:,.0f}",
                "limit": span.bound,
                "bytes": held,
                "held": units.size(held),
                **{engine: round(span.total(f"{engine}_cycles") / span.cycles, 3) for engine in _ENGINES},
            }
        first, start = stop, end


def _over_time(report: Report) -> Spec:
    scale = {"domain": [0, report.seconds / report.runs], "nice": False}
    return {"x": vega.number("start", axis=_SECONDS, scale=scale), "x2": {"field": "end"}}


def _timeline(report: Report, spans: list[dict[str, Any]]) -> Chart:
    lanes = {
        "values": [0.42, 1.42, 2.42, 3.15],
        "labelExpr": f"{[*_ENGINES, 'limit']}[floor(datum.value)]",
        "grid": False,
        "ticks": False,
        "domain": False,
        "labelPadding": 8,
    }
    colour = vega.colours("lane", vega.BOUNDS, [*_ENGINES, *(span["limit"] for span in spans)])
    busy = [vega.number(engine, f"{engine} busy", format=".0%") for engine in reversed(_ENGINES)]
    bars = vega.layer(
        spans,
        {"type": "rect", "clip": True},
        **_over_time(report),
        y=vega.number("bottom", axis=lanes | _GUTTER, scale={"domain": [0, 3.3], "nice": False}),
        y2={"field": "top"},
        color=colour,
        tooltip=vega.tooltip("name", "op", "cycles", "limit") + busy,
    )
    bars["params"] = [vega.ZOOM]
    bars["transform"] = [
        {"fold": [*_ENGINES, "limit"]},
        {"calculate": f"indexof({[*_ENGINES, 'limit']}, datum.key)", "as": "bottom"},
        {
            "calculate": "datum.bottom + (datum.key == 'limit' ? 0.3 : 0.85 * min(1, datum.value))",
            "as": "top",
        },
        {"calculate": "datum.key == 'limit' ? datum.limit : datum.key", "as": "lane"},
    ]
    tracks = vega.layer(
        [{"bottom": lane, "top": lane + 0.85} for lane in range(len(_ENGINES))],
        {"type": "rect", "color": vega.GREY, "opacity": 0.13},
        y=vega.number("bottom"),
        y2={"field": "top"},
    )
    caption = "How busy each engine is during each op. Pinch or Ctrl-scroll to zoom, and drag to move."
    if report.runs > 1:
        step = units.duration(report.seconds / report.runs)
        caption = f"One step of {step}, the mean of {report.runs:,}. {caption}"
    return Chart("Timeline", caption, vega.chart(190, tracks, bars, renderer="canvas"))


def _scratchpad(report: Report, spans: list[dict[str, Any]]) -> Chart:
    capacity = report.capacity_bytes.get("scratchpad", 0)
    top = max(capacity, *(span["bytes"] for span in spans))
    unit, name = (2**20, "MiB") if top >= 2**20 else (2**10, "KiB")
    axis = {"labelExpr": f"datum.label + ' {name}'", "format": "~f", "tickCount": 4} | _GUTTER
    used = vega.layer(
        [span | {"used": span["bytes"] / unit} for span in spans],
        {"type": "rect", "clip": True, "color": vega.BLUE, "opacity": 0.55},
        **_over_time(report),
        y=vega.number("used", axis=axis),
        y2={"datum": 0},
        tooltip=vega.tooltip("name", "op", "held"),
    )
    line = {"type": "rule", "color": vega.RED, "strokeDash": [5, 4]}
    limit = vega.layer([{"used": capacity / unit}] if capacity else [], line, y=vega.number("used"))
    caption = "What each core holds: the op's buffers and tensors kept on chip. The dashed line is capacity."
    return Chart(
        "Scratchpad", caption, vega.chart(110, used | {"params": [vega.ZOOM]}, limit, renderer="canvas")
    )


def _dearest(report: Report, folds: Sequence[Fold], half: bool) -> Chart:
    rows = []
    for row in folds:
        causes: Counter[str] = Counter()
        for op in row.ops:
            waits = {cause: cycles for cause, cycles in op.stalls.items() if cause in _ENGINES}
            busiest = max(_ENGINES, key=lambda engine: getattr(op, f"{engine}_cycles"))
            causes.update(waits)
            causes[busiest] += op.busy_cycles
            causes["overhead"] += op.cycles - op.busy_cycles - sum(waits.values())
        rows += [
            {"name": row.name, "op": row.op, "cause": cause, "cycles": f"{n:,}", "share": n / report.cycles}
            for cause, n in causes.items()
            if n
        ]
    bars = vega.layer(
        rows,
        {"type": "bar", "height": {"band": 0.72}},
        x=vega.number("share", "share of all cycles", axis={"format": "~%", "tickCount": 5}),
        y=vega.names("name"),
        color=vega.colours("cause", vega.BOUNDS, (str(row["cause"]) for row in rows)),
        tooltip=vega.tooltip("name", "op", "cause", "cycles"),
    )
    height = 250 if half else 22 * len(folds)
    caption = "The dearest ops over all layers, by what their cycles wait for."
    if any(row["cause"] == "overhead" for row in rows):
        caption += " Overhead is launches, latency and software."
    return Chart("Where the time goes", caption, vega.chart(height, bars), half)


def _roofline(report: Report, folds: Sequence[Fold]) -> Chart:
    clock = report.cycles / report.seconds
    bandwidth = report.peak_dram_bytes_per_cycle
    used = {op.mac_type for row in folds for op in row.ops}
    peaks = {kind: peak for kind, peak in report.peak_macs_per_cycle.items() if kind in used}

    intensities = [row.total("macs") / traffic for row in folds if (traffic := row.total("dram_bytes"))]
    corners = intensities + [peak / bandwidth for peak in peaks.values() if bandwidth] or [1.0]
    left, right = min(corners) / 4, max(corners) * 4
    points: list[dict[str, Any]] = []
    for row in folds:
        macs, traffic = row.total("macs"), row.total("dram_bytes")
        # An op whose weights came early adds less to the total than its engines need.
        cycles = sum(max(op.cycles, op.matrix_cycles, op.dma_cycles, 1) for op in row.ops)
        points.append(
            {
                "name": row.name,
                "op": row.op,
                "limit": row.bound,
                "x": macs / traffic if traffic else right,
                "y": macs / cycles * clock,
                "share": row.cycles / report.cycles,
                "speed": f"{units.count(macs / cycles * clock)} MAC/s",
                "traffic": units.size(traffic),
            }
        )
    roofs: list[dict[str, Any]] = [
        {"type": kind, "x": x, "y": (min(peak, x * bandwidth) if bandwidth else peak) * clock}
        for kind, peak in peaks.items()
        for x in (left, peak / bandwidth if bandwidth else left, right)
    ]
    heights = [place["y"] for place in points + roofs]
    plane = {
        "x": vega.number("x", "MACs per byte of DRAM traffic", **vega.logarithmic(left, right, units.count)),
        "y": vega.number("y", "MACs per second", **vega.logarithmic(min(heights), max(heights), units.count)),
    }
    spec = vega.chart(
        250,
        vega.layer(roofs, {"type": "line", "color": vega.GREY}, **plane, detail=vega.category("type")),
        vega.layer(
            [roof | {"label": f"{roof['type']} peak"} for roof in roofs if roof["x"] == right],
            {"type": "text", "align": "right", "dy": -8, "dx": -12},
            **plane,
            text=vega.category("label"),
        ),
        vega.layer(
            points,
            {"type": "circle", "opacity": 0.8},
            **plane,
            size=vega.number("share", legend=None, scale={"range": [40, 420]}),
            color=vega.colours("limit", vega.BOUNDS, (row.bound for row in folds)),
            tooltip=vega.tooltip("name", "op", "speed", "traffic", "limit"),
        ),
    )
    caption = "Area shows time. Ops with no DRAM traffic stand at the right edge."
    return Chart("Roofline", caption, spec, half=True)
