"""Every page in a real Chromium."""

import re
import shutil
import time

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import npusim
from npusim.explore import diff, sweep
from npusim.llm import Comparison
from npusim.llm.comparison import FormatRow, Interval
from npusim.report.pages import report_page
from npusim.report.pages.compare import compare_page
from npusim.report.pages.diff import diff_page
from npusim.report.pages.sweep import sweep_page
from npusim.report.pages.verify import verify_page
from npusim.verify import Fault, Layer, Verdict

pytestmark = pytest.mark.browser

DECODER = "smollm2-135m:num_hidden_layers=2"
MARKUP = "</script><img src=x onerror=alert(1)>\"'&amp;"
# Marks that take up room, or on a canvas coloured pixels below the legend.
MARKS = """chart => {
  const canvas = chart.querySelector("canvas");
  if (!canvas) return [...chart.querySelectorAll(".role-mark path")].filter(m => m.getBBox().width).length;
  const pixels = canvas.getContext("2d").getImageData(0, 30, canvas.width, canvas.height).data;
  return pixels.filter((red, i) => i % 4 == 0 && pixels[i + 2] - red > 100).length;
}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and fails the test if that ever logs a message, throws, or asks for another file."""
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "page.html"
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def open_page(html, charts):
        path.write_text(html, encoding="utf-8")
        assert path.stat().st_size < 5_000_000
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert page.locator("figure h3").all_text_contents() == charts
        for chart in page.locator(".chart").all():
            assert chart.evaluate(MARKS) > 0 and "undefined" not in chart.text_content()
        return page

    yield open_page
    page.close()
    assert problems == []


COST = ["Where the time goes", "Roofline", "Timeline", "Scratchpad"]


def column(page, heading):
    table = page.locator(".listing table").last
    index = table.locator("th").all_text_contents().index(heading) + 1
    return table.locator(f"tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


def sort_by(page, heading):
    page.locator(".listing table").last.get_by_role("button", name=re.compile(f"^{heading}")).click()


@pytest.fixture(scope="module")
def decoder():
    return npusim.llm.estimate(DECODER, weights="int4:g32")


def test_a_7b_decoder(show):
    cost = npusim.llm.estimate("llama-2-7b", weights="int4:g128")
    page = show(report_page({"prefill": cost.prefill, "decode": cost.decode}, "llama-2-7b"), COST * 2)
    assert sum(int(text.replace(",", "")) for text in column(page, "cycles")) == cost.decode.cycles


def test_minilm(show, cli, tmp_path):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    done = cli("run", model, "--shape", "sequence_length=128", "--html", tmp_path / "run.html")
    page = show((tmp_path / "run.html").read_text(encoding="utf-8"), COST)
    assert f"{sum(int(text.replace(',', '')) for text in column(page, 'cycles')):,} cycles" in done.out


def test_tables_sort_by_value_and_by_name(show, op, report):
    sizes = {"b": 900, "c": 2**20, "a": 2048}
    page = show(report_page(report([op(name, dram_bytes=n) for name, n in sizes.items()]), "model"), COST)
    sort_by(page, "DRAM")
    assert column(page, "DRAM") == ["1 MiB", "2 KiB", "900 B"]
    sort_by(page, "DRAM")
    assert column(page, "DRAM") == ["900 B", "2 KiB", "1 MiB"]
    sort_by(page, "name")
    assert page.locator("summary").all_text_contents() == ["a", "b", "c"]


def test_a_click_on_a_bar_leads_to_the_source_nodes(show, op, report):
    ops = [op("fused", 900, sources=["MatMul_7", "Add_8"]), op("other")]
    page = show(report_page(report(ops), "model"), COST)
    page.locator(".chart .role-mark path").first.click()
    assert len(column(page, "name")) == 1
    page.locator("summary").first.click()
    assert "MatMul_7, Add_8" in page.locator(".listing tbody").inner_text()


def test_the_timeline_zooms(show, op, report):
    page = show(report_page(report([op("first"), op("second")]), "model"), COST)
    canvas = page.locator("canvas").first
    canvas.hover()
    whole = canvas.evaluate("canvas => canvas.toDataURL()")
    deadline = time.monotonic() + 30
    page.keyboard.down("Control")
    page.mouse.wheel(0, -500)
    while canvas.evaluate("canvas => canvas.toDataURL()") == whole and time.monotonic() < deadline:
        page.wait_for_timeout(50)
    assert canvas.evaluate("canvas => canvas.toDataURL()") != whole


def test_names_stay_text(show, op, report):
    odd = report([op(MARKUP, op=MARKUP)], target=MARKUP, changes=[MARKUP], calibration=MARKUP)
    page = show(report_page(odd, MARKUP), COST)
    page.locator(".chart .role-mark path").first.hover()
    assert MARKUP in page.locator("#vg-tooltip-element").inner_text()
    assert page.locator("h1").inner_text() == f"{MARKUP} on {MARKUP}"
    assert page.locator("img").count() == 0


def test_a_very_long_program_stays_small(show, op, report):
    page = show(report_page(report([op(f"layer.{i}/fc") for i in range(100_000)]), "model"), COST)
    assert column(page, "count") == ["100,000"]


def test_a_diff(show, decoder):
    other = npusim.llm.estimate(DECODER, weights="int8").decode
    html = diff_page({"report": diff(decoder.decode, other)}, "a.json", "b.json")
    changes = column(show(html, ["Largest changes", "Through the model"]), "change")
    assert sum(int(text.replace(",", "")) for text in changes) == other.cycles - decoder.decode.cycles


def test_a_sweep(show):
    vary = {"dram.bytes_per_second": "4GB..16GB:x2", "cores": "0,1,2", "weights": "int4,int8"}
    result = sweep(DECODER, vary, goals=["tokens_per_second>=300"], prompt_tokens=4, new_tokens=2, jobs=1)
    titles = [f"tokens_per_second by {key}" for key in ("cores", "weights")]
    page = show(sweep_page(result, "model"), ["Pareto front", *titles])
    assert page.locator(".chart").first.locator(".mark-symbol.role-mark path").count() == 12
    assert sum("on the front" in text for text in column(page, "status")) == len(result.front)


def test_a_verdict(show):
    b = npusim.Builder()
    weights = b.constant(np.random.default_rng(0).standard_normal((64, 64), np.float32))
    verdict = npusim.verify.verify(
        b.build({"y": b.matmul(b.input("x", (4, 64)), weights)}), weights="int4:g32"
    )
    page = show(verify_page(verdict, "model"), ["Error by layer", "Declared loss"])
    assert len(column(page, "order")) == len(verdict.layers) and "no fault found" in page.inner_text("dl")


def test_a_fault_that_ends_in_nan(show):
    layers = [
        Layer(f"op{i}", "add", [f"node{i}"], error) for i, error in enumerate([0, 1e-7, 0.5, float("nan")])
    ]
    blame = {"stage": "fuse", "op": "op2", "kind": "add", "sources": ["node2"], "ops": ["op2"]}
    fault = Fault(**blame, reason="it differs", probe="model inputs", isolated=0.5, accumulated=0.5)
    page = show(verify_page(Verdict(target="t", fault=fault, layers=layers), "model"), ["Error by layer"])
    assert "the pass 'fuse' breaks add 'op2'" in page.inner_text(".warning")
    sort_by(page, "accumulated error")
    assert column(page, "order") == ["3", "2", "1", "0"]


def test_a_comparison(show):
    def row(weights, loss):
        errors = {f"layers.{i}.{name}": loss / (i + 1) for i in range(4) for name in ("q_proj", "up_proj")}
        ratio = Interval(1 + loss, 1 + loss / 2, 1 + loss * 2)
        quality = {"perplexity": ratio, "perplexity_ratio": ratio, "kl_divergence": loss}
        quality["kind_divergences"] = {"q_proj": loss / 2, "up_proj": loss / 4}
        speed = {"first_token_seconds": 0.1, "tokens_per_second": 10 + 100 * loss, "fits": True}
        return FormatRow(
            weights=weights, weight_bytes=9, top_token_agreement=1, layer_errors=errors, **quality, **speed
        )

    rows = [row("float", 0), row("int8", 0.01), row("int4", 0.1)]
    counts = {"tokens": 99, "prompt_tokens": 8, "new_tokens": 8, "refused": {}, "set_apart": {}}
    result = Comparison(model="m", target="t", reference_perplexity=rows[0].perplexity, rows=rows, **counts)
    page = show(compare_page(result), ["Quality against speed", "Error by layer", "Error by linear"])
    sort_by(page, "error")
    assert column(page, "error")[0] == "10.0%"
