"""How long a sweep of 1,000 MiniLM designs takes, and how large and how quick pages are."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

VARY = (
    "--vary=scratchpad.bytes=256KiB..4MiB:x2",
    "--vary=dram.bytes_per_second=16GB..128GB:+16GB",
    "--vary=cores=1..5",
    "--vary=matrix.rows=8..128:x2",
)


def npusim(*arguments: object) -> float:
    """The seconds that a command takes as a whole process."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "npusim", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def sweep(minilm: list[str], folder: Path) -> None:
    for label in ("a sweep of 1,000 MiniLM designs, goal 60 s", "the same command again"):
        print(f"{label}: {npusim('sweep', *minilm, *VARY, '-o', folder / 'sweep.csv'):.1f} s", flush=True)


def cluster(minilm: list[str], folder: Path) -> None:
    """The sweep again, on two Dask workers of this machine, one of which is killed midway."""
    from distributed import LocalCluster

    sweep(minilm, folder)
    path = folder / "cluster.csv"
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1) as dask,
        ThreadPoolExecutor() as background,
    ):
        done = background.submit(
            npusim, "sweep", *minilm, *VARY, "-o", path, "--scheduler", dask.scheduler_address
        )
        while not path.exists() or path.read_text().count("\n") < 500:
            if wait([done], timeout=0.2).done:
                raise SystemExit("the sweep ended before a worker could be killed")
        os.kill(dask.workers[0].pid, signal.SIGKILL)
        seconds = done.result()
    same = path.read_bytes() == (folder / "sweep.csv").read_bytes()
    print(f"on a cluster that loses a worker: {seconds:.1f} s, and {'the same' if same else 'ANOTHER'} file")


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
    parser.add_argument("what", choices=["sweep", "cluster", "pages"])
    measure = {"sweep": sweep, "cluster": cluster, "pages": pages}[parser.parse_args().what]
    minilm = [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "--shape", "sequence_length=128"]
    with tempfile.TemporaryDirectory() as folder:
        measure(minilm, Path(folder))


if __name__ == "__main__":
    main()
