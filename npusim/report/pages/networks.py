"""The page of `compare` for a network."""

from npusim.explore.accuracy import NetworkComparison
from npusim.report.networks import formats_table, layers_table, refusals
from npusim.report.pages import vega
from npusim.report.pages.layout import Chart, Notes, PageSection, render_page


def networks_page(comparison: NetworkComparison, title: str) -> str:
    section = PageSection(
        charts=[_trade_off(comparison)],
        tables=[formats_table(comparison, title), layers_table(comparison, 20)],
        notes=[Notes("Refused", refusals(comparison))],
    )
    return render_page(title, f"on {comparison.target}", [section])


def _trade_off(comparison: NetworkComparison) -> Chart:
    points = [
        {
            "format": f"{row.weights} with {row.activations}",
            "milliseconds": row.seconds * 1e3,
            "error": max(output.error for output in row.outputs.values()),
        }
        for row in comparison.rows
    ]
    x = vega.number("milliseconds", "milliseconds", scale={"zero": False, "padding": 60})
    y = vega.number("error", "error of the worst output", axis={"format": "~%"})
    mark = {"type": "circle", "size": 110, "opacity": 1}
    dots = vega.layer(points, mark, x=x, y=y, color=vega.category("format"), tooltip=vega.tooltip("format"))
    return Chart("Error against time", "Lower and further left is better.", vega.chart(280, dots))
