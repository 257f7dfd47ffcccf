"""What can be told of pages without a browser."""

import re

import npusim
from npusim.explore import sweep
from npusim.report.folding import fold
from npusim.report.pages import cost_charts, report_page

MARKUP = "</script><img src=x>"


def graph():
    b = npusim.Builder()
    x = b.input(MARKUP, (4, 8))
    for layer in range(3):
        with b.at(f"{MARKUP}.{layer}"):
            x = b.tanh(x)
    return b.build({"y": x})


def test_a_page_escapes_names_and_links_to_nothing(op, report):
    page = report_page(report([op(MARKUP, op=MARKUP)], target=MARKUP, changes=[MARKUP]), MARKUP)
    assert "<img src=x" not in page
    markup = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    assert re.findall(r'(?:href|src)="(.*?)"', markup) == ["data:,"]


def test_a_long_timeline_is_thinned_without_gaps(op, report):
    long = report([op(f"op{i}", i % 7) for i in range(5000)])
    timeline = next(c for c in cost_charts.cost_charts(long, fold(long.ops)) if c.title == "Timeline")
    spans = timeline.spec["layer"][-1]["data"]["values"]
    assert 500 < len(spans) <= cost_charts.MAX_SPANS + 1
    assert [span["start"] for span in spans] == [0, *(span["end"] for span in spans[:-1])]
    assert sum(int(span["cycles"]) for span in spans) == long.cycles


def test_a_notebook_shows_graphs_reports_and_sweeps_without_scripts():
    estimate = npusim.compile(graph()).estimate()
    for thing, expected in [
        (graph(), "&lt;img src=x&gt;.*</summary>"),
        (estimate, f"{estimate.cycles:,} cycles"),
        (sweep(graph(), {"cores": "1,2"}), "Pareto front"),
    ]:
        html = thing._repr_html_()
        assert expected in html and "<img" not in html and "<script" not in html
