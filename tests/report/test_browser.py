"""Every page in a real Chromium."""

import json
import re
import shutil
import time

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import npusim
from npusim.explore import advise, diff, sweep
from npusim.ir.text import save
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
# Each piece of visible text whose contrast with what lies behind it is below 4.5:1.
FAINT = """() => {
  const pixel = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data]
      .map((c) => c / 255).map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (x) => x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : ["white"];
  const written = (x) => [...x.childNodes].some((node) => node.nodeType == 3 && node.data.trim());
  return [...document.body.querySelectorAll("*")].filter((x) => written(x) && x.checkVisibility()).filter((x) => {
    const ink = getComputedStyle(x)[x.closest("svg") ? "fill" : "color"];
    const ratio = luminance([...behind(x), ink]) / luminance(behind(x));
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((x) => x.textContent);
}"""
# What reaches past the sides of its card.
CUT = """all => all.filter((x) => {
  const [box, card] = [x, x.closest(".card")].map((each) => each.getBoundingClientRect());
  return x.getAttribute("opacity") != "0" && box.width && (box.left < card.left || box.right > card.right);
}).map((x) => x.textContent)"""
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
    page.on(
        "request",
        lambda request: request.url in (path.as_uri(), "about:blank") or problems.append(request.url),
    )

    page.set_default_timeout(90_000)

    def open_page(html, charts=None):
        path.write_text(html, encoding="utf-8")
        assert path.stat().st_size < 5_000_000
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert charts is None or page.locator("figure h3").all_text_contents() == charts
        for chart in page.locator(".chart").all():
            assert chart.evaluate(MARKS) > 0 and "undefined" not in chart.text_content()
        return page

    open_page.page = page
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
    titles = [f"tokens_per_second by {key}" for key in ("cores", "weights", "area_mm2")]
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
    page = show(verify_page(Verdict(target="t", faults=[fault], layers=layers), "model"), ["Error by layer"])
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


def said(page, heading):
    notes = page.locator(".notes").filter(has=page.get_by_role("heading", name=heading, exact=True))
    return "\n".join(notes.locator("li").all_text_contents())


def failed():
    blame = {"stage": "fuse", "op": "op0", "kind": "add", "sources": ["node0"], "ops": ["op0"]}
    fault = Fault(**blame, reason="it differs", probe="model inputs", isolated=0.5, accumulated=0.5)
    return Verdict(target="t", faults=[fault], layers=[Layer("op0", "add", ["node0"], 0.5)])


@pytest.fixture(scope="module")
def pages(decoder):
    """One of each kind, with long names and many colours."""
    vary = {"cores": "1,2", "dram.bytes_per_second": "4GB..64GB:x2"}
    swept = sweep(DECODER, vary, goals=["tokens_per_second>=300"], prompt_tokens=4, new_tokens=2, jobs=1)
    other = npusim.llm.estimate(DECODER, weights="int8").decode
    return {
        "estimate": report_page({"decode": decoder.decode}, DECODER, advice=advise(DECODER, new_tokens=2)),
        "diff": diff_page({"report": diff(decoder.decode, other)}, "a.json", "b.json"),
        "sweep": sweep_page(swept, DECODER),
        "verify": verify_page(failed(), "model"),
    }


KINDS = ["estimate", "diff", "sweep", "verify"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_phone_has_room_for_plots_and_legends(show, pages, kind):
    show.page.set_viewport_size({"width": 390, "height": 800})
    page = show(pages[kind])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert min(page.locator("figure").evaluate_all("all => all.map((x) => x.view.width())")) > 220
    assert page.locator(".legend span").count() > 0
    assert page.locator(".legend span, .chart text, .brief td").evaluate_all(CUT) == []


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("kind", KINDS)
def test_text_stands_out(show, pages, kind, theme):
    show.page.emulate_media(color_scheme=theme)
    page = show(pages[kind])
    assert page.evaluate(FAINT) == []
    page.add_style_tag(content=".chart text { fill: #7a8494 !important }")
    assert page.evaluate(FAINT) != []


@pytest.mark.parametrize("kind", ["estimate", "sweep"])
def test_printing_clips_nothing(show, pages, kind):
    page = show(pages[kind])
    page.locator("tbody").last.evaluate("body => body.innerHTML = body.innerHTML.repeat(8)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
    assert page.locator("td, .chart svg, .chart canvas").evaluate_all(CUT) == []
    assert page.locator(".scroll").evaluate_all(
        "all => all.every((x) => x.scrollHeight <= x.clientHeight + 1)"
    )


def test_failed_does_not_look_like_ok(show):
    look = "x => [getComputedStyle(x).color, getComputedStyle(x, '::before').content]"
    good, bad = (
        show(verify_page(verdict, "model")).locator(".facts b").first.evaluate(look)
        for verdict in (Verdict(target="t"), failed())
    )
    assert good[0] != bad[0] and "✓" in good[1] and "✕" in bad[1]


def test_the_filter_takes_words_counts_and_survives_back(show, op, report):
    ops = [op("embed", op="gather", bound="dma"), op("fc", bound="dma"), op("head")]
    page = show(report_page(report(ops), "model"))
    assert page.inner_text(".count") == "3 rows"
    for words, name in [("gather ", "embed"), ("Matmul  dma", "fc")]:
        page.get_by_role("searchbox").fill(words)
        assert page.locator("tr:not([hidden]) summary").all_text_contents() == [name]
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("tr[hidden]", state="attached")
    assert page.get_by_role("searchbox").input_value() == "Matmul  dma"
    assert page.inner_text(".count") == "1 of 3 rows"


def test_a_diff_shows_only_slower_ops(show, op, report):
    before, after = report([op("up"), op("down")]), report([op("up", 150), op("down", 70)])
    page = show(diff_page({"report": diff(before, after)}, "a.json", "b.json"))
    page.get_by_label("Slower only").check()
    assert column(page, "change") == ["+50"] and page.inner_text(".count") == "1 of 2 rows"


def test_the_advice_on_a_page_holds_and_an_op_is_explained(show, cli, tmp_path):
    command = [
        "estimate",
        DECODER,
        "--prompt-tokens",
        16,
        "--new-tokens",
        5,
        "--set",
        "policy.extent_block=256",
    ]
    explained = cli(*command, "--explain", "matmul", "--html", tmp_path / "out.html").out
    page = show((tmp_path / "out.html").read_text(encoding="utf-8"), COST * 2)
    assert page.locator("pre").text_content() == explained.rstrip("\n")
    assert "tokens = 16 is padded to 256" in said(page, "Padding")
    assert said(page, "Options") == "--set policy.extent_block=256"

    def seconds(*options):
        data = json.loads(cli(*command, *options, "--json").out)
        return data["prefill"]["seconds"] + data["decode"]["seconds"]

    rows, before = page.locator(".brief tbody tr").all(), seconds()
    assert len(rows) >= 3
    for row in rows:
        _, saves, *_, options = row.locator("td").all_text_contents()
        assert saves == f"{1 - seconds(*options.split()) / before:.1%}"


def test_overhead_is_explained(show, op, report):
    waiting = op("small", 100, bound="overhead", busy_cycles=53, stalls={"launch": 37, "latency": 10})
    text = said(show(report_page(report([waiting]), "model")), "Overhead")
    assert "Launches take 37.0%" in text and "Latency takes 10.0%" in text and "launch_cycles" in text


def test_the_timeline_of_decoding_is_one_step(show, decoder):
    timeline = show(report_page({"decode": decoder.decode}, "model"), COST).locator("figure").nth(2)
    assert timeline.evaluate("x => x.view.scale('x').domain()") == [0, decoder.decode.seconds / 63]
    assert "One step of" in timeline.inner_text()


def test_pages_say_what_they_describe(show, cli, tmp_path, monkeypatch):
    def page_of(*command):
        assert cli(*command, "--html", "out.html").code == 0
        return show((tmp_path / "out.html").read_text(encoding="utf-8"))

    monkeypatch.chdir(tmp_path)
    b = npusim.Builder()
    save(b.build({"y": b.matmul(b.input("x", (4, 64)), b.constant(np.ones((64, 8), np.float32)))}), "m.mlir")
    options = ["--set", "launch_cycles=7", "--weights", "int8"]
    (tmp_path / "a.json").write_text(cli("estimate", "m.mlir", "--json").out)
    (tmp_path / "b.json").write_text(cli("estimate", "m.mlir", *options, "--json").out)
    for command, files, accuracy in [
        (["diff", "a.json", "b.json"], ["a.json", "b.json"], "Accuracy"),
        (
            ["sweep", "m.mlir", "--vary", "cores=1,2", "--jobs", 1, *options],
            ["m.mlir", "sweep.csv"],
            "Accuracy",
        ),
        (["verify", "m.mlir", *options], ["m.mlir"], "Accuracy of cycles"),
    ]:
        page = page_of(*command)
        assert "generic" in said(page, "Target") and " ".join(options) in said(page, "Options")
        assert re.search("x: .*4.*64", said(page, "Inputs")) and said(page, accuracy)
        assert all(file in page.inner_text(".about") for file in files)


def test_designs_are_marked_and_every_goal_is_drawn_for_each_model(show):
    b = npusim.Builder()
    graph = b.build({"y": b.matmul(b.input("x", (256, 256)), b.input("w", (256, 256)))})
    barely = npusim.compile(graph, set={"cores": 1}).estimate().seconds * 0.99999
    goals = [f"graph0:seconds<={barely:.7g}", "tokens_per_second>=1", "watts<=900W", "cores<=2"]
    result = sweep([graph, DECODER], {"cores": "1,2,4"}, goals=goals, prompt_tokens=4, new_tokens=2, jobs=1)
    page = show(sweep_page(result, "two"))
    drawn = page.locator(".chart .mark-text.role-mark text").all_text_contents()
    assert {text.split()[0] for text in drawn} == {"seconds", "tokens_per_second", "watts", "cores"}
    assert f"{DECODER}: Pareto front" in page.locator("figure h3").all_text_contents()

    models, cores, outcomes, times = (column(page, x) for x in ("model", "cores", "goals", "seconds"))
    rows = {(model, n): rest for model, n, *rest in zip(models, cores, outcomes, times)}
    assert [rows["graph0", n][0] for n in "124"] == ["misses seconds", "met, best", "misses cores"]
    assert rows[DECODER, "1"][0] == "another model misses"
    limit = next(text for text in drawn if text.startswith("seconds")).split()
    assert float(rows["graph0", "1"][1].split()[0]) > float(limit[2])
    page.get_by_label("Meeting the goals only").check()
    assert column(page, "cores") == ["2", "2"]
