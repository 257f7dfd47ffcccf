"""How long a sweep of 1,000 MiniLM designs takes, and how large and how quick pages are."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

VARIED = (
    "scratchpad.bytes=256KiB..4MiB:x2",
    "dram.bytes_per_second=16GB..128GB:+16GB",
    "cores=1..5",
    "matrix.rows=8..128:x2",
)


def npusim(*arguments: object) -> float:
    """The seconds that a command takes as a whole process."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "npusim", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def sweep(minilm: list[str], folder: Path) -> None:
    varied = [f"--vary={key}" for key in VARIED]
    for label in ("a sweep of 1,000 MiniLM designs, goal 60 s", "the same command again"):
        print(f"{label}: {npusim('sweep', *minilm, *varied, '-o', folder / 'sweep.csv'):.1f} s", flush=True)


def pages(minilm: list[str], folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    path = folder / "page.html"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for label, model in (("MiniLM", minilm), ("Llama-2-7B", ["llama-2-7b", "--weights", "int4:g128"])):
            npusim("estimate", *model, "--html", path)
            times = []
            for _ in range(5):
                with browser.new_page(offline=True) as page:
                    page.goto(path.as_uri())
                    times.append(float(page.locator("body[data-drawn]").get_attribute("data-drawn")) / 1e3)
            size = path.stat().st_size / 1e6
            print(f"the page of {label}, goals 5 MB and 2 s: {size:.2f} MB, drawn in {median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sweep", "pages"])
    measure = {"sweep": sweep, "pages": pages}[parser.parse_args().what]
    minilm = [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "--shape", "sequence_length=128"]
    with tempfile.TemporaryDirectory() as folder:
        measure(minilm, Path(folder))


if __name__ == "__main__":
    main()
