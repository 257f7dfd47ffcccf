"""The page of `compare`."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from npusim.llm import Comparison
from npusim.llm.comparison import FLOAT
from npusim.report import units
from npusim.report.folding import pattern
from npusim.report.llm import formats_table, layers_table, mix_options
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, Notes, PageSection, Spec, render_page
from npusim.report.summary import Fact

WORST_LAYERS = 20


def compare_page(comparison: Comparison) -> str:
    reference = comparison.reference_perplexity
    facts = [
        Fact("Formats", f"{len(comparison.rows):,}", ", ".join(row.weights for row in comparison.rows)),
        Fact("Text", units.plural(comparison.tokens, "token")),
        Fact(
            "Perplexity in float32", f"{reference.value:.2f}", f"{reference.low:.2f} to {reference.high:.2f}"
        ),
    ]
    domain = [row.weights for row in comparison.rows]
    colour = vega.category("weights", scale={"domain": domain})
    charts = [_trade_off(comparison, colour)] if comparison.rows else []
    if any(row.layer_errors for row in comparison.rows if row.weights != FLOAT):
        charts += [_by_layer(comparison, colour), _by_kind(comparison, colour)]
    section = PageSection(
        "",
        facts,
        [f"{row.weights} does not fit the target's memory." for row in comparison.rows if row.fits is False],
        charts,
        [replace(formats_table(comparison), title="Formats"), layers_table(comparison, WORST_LAYERS)],
        [
            Notes("Refused", [f"{name}: {reason}" for name, reason in comparison.refused.items()]),
            Notes("The mix", [mix_options(comparison.mix)] if comparison.mix else []),
        ],
    )
    return render_page(comparison.model, f"on {comparison.target}", [section])


def _trade_off(comparison: Comparison, colour: Spec) -> Chart:
    decodes = all(row.tokens_per_second for row in comparison.rows)
    points = [
        {
            "weights": row.weights,
            "speed": row.tokens_per_second if decodes else row.first_token_seconds,
            "change": row.perplexity_ratio.value - 1,
            "low": row.perplexity_ratio.low - 1,
            "high": row.perplexity_ratio.high - 1,
            "size": units.size(row.weight_bytes),
            "perplexity": f"{row.perplexity.value:.2f}",
        }
        for row in comparison.rows
    ]
    title = "tokens per second" if decodes else "seconds to the first token"
    x = vega.number("speed", title, scale={"zero": False, "padding": 60}, axis={"tickCount": 8})
    y = vega.number(
        "change", "change in perplexity", axis={"format": "+~%", "tickCount": 6}, scale={"padding": 12}
    )
    hints = vega.tooltip("weights", "size", "perplexity")
    label = {"type": "text", "align": "left", "dx": 10}
    spec = vega.chart(
        280,
        vega.layer(points, {"type": "rule"}, x=x, y=y | {"field": "low"}, y2={"field": "high"}, color=colour),
        vega.layer(
            points, {"type": "circle", "size": 110, "opacity": 1}, x=x, y=y, color=colour, tooltip=hints
        ),
        vega.layer(points, label, x=x, y=y, text=vega.category("weights")),
    )
    return Chart("Quality against speed", "Lower is better. Bars are 95% intervals.", spec)


def _mean_errors(comparison: Comparison, group: Callable[[str], object]) -> list[Spec]:
    errors = defaultdict(list)
    for row in comparison.rows:
        for name, error in row.layer_errors.items():
            if row.weights != FLOAT and (key := group(name)) is not None:
                errors[row.weights, key].append(error)
    return [{"weights": name, "group": key, "error": fmean(some)} for (name, key), some in errors.items()]


_ERROR = vega.number("error", "relative error", axis={"format": "~%", "tickCount": 5})
_HINTS = [*vega.tooltip("weights"), vega.number("error", "error", format=".2%")]


def _by_layer(comparison: Comparison, colour: Spec) -> Chart:
    rows = _mean_errors(
        comparison, lambda name: int(found[0]) if (found := re.search(r"\d+", name)) else None
    )
    x = vega.number("group", "layer", axis={"tickMinStep": 1, "grid": False}, scale={"nice": False})
    lines = vega.layer(rows, {"type": "line", "point": True}, x=x, y=_ERROR, color=colour, tooltip=_HINTS)
    return Chart("Error by layer", "The mean over its linears.", vega.chart(260, lines), half=True)


def _by_kind(comparison: Comparison, colour: Spec) -> Chart:
    mark = {"type": "circle", "size": 80, "opacity": 0.9}
    rows = _mean_errors(comparison, pattern)
    points = vega.layer(rows, mark, x=_ERROR, y=vega.names("group"), color=colour, tooltip=_HINTS)
    return Chart("Error by linear", "The mean over all layers.", vega.chart(260, points), half=True)
