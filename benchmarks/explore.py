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

import numpy as np
from huggingface_hub import hf_hub_download

from npusim import Builder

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


def search(minilm: list[str], folder: Path) -> None:
    """Lists 5,000 designs of a feed-forward block, and then searches them for three goals."""
    from npusim.explore import sweep

    vary = {
        "cores": "1..8",
        "matrix.rows": "8..128:x2",
        "matrix.columns": "8..128:x2",
        "scratchpad.bytes": "64KiB..1MiB:x2",
        "dram.bytes_per_second": "8GB..128GB:x2",
    }
    b = Builder()
    x = b.input("x", (256, 512), "f16")
    for shape in ((512, 2048), (2048, 512)):
        x = b.gelu(b.matmul(x, b.constant(np.zeros(shape, np.float16))))
    graph = b.build({"y": x})
    rows = [row for row in sweep(graph, vary).rows if row.runs]
    for seed, share in enumerate((0.05, 0.25, 0.6)):
        limit = sorted(row["seconds"] for row in rows)[int(share * len(rows))]
        least = min(row["area_mm2"] for row in rows if row["seconds"] <= limit)
        found = sweep(graph, vary, goals=[f"seconds<={limit}"], budget=300, seed=seed)
        print(
            f"goal 2% in 300: {found.best[0]['area_mm2'] / least - 1:.1%} above the best, in {len(found.rows)}"
        )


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
    parser.add_argument("what", choices=["sweep", "cluster", "search", "pages"])
    measure = {"sweep": sweep, "cluster": cluster, "search": search, "pages": pages}[parser.parse_args().what]
    minilm = [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "--shape", "sequence_length=128"]
    with tempfile.TemporaryDirectory() as folder:
        measure(minilm, Path(folder))


if __name__ == "__main__":
    main()
