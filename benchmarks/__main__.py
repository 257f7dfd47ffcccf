"""Races npusim with other CPU runtimes, and prints a Markdown table."""

import argparse
import os
import secrets
from importlib import import_module
from pathlib import Path

import numpy as np

SUITES = ("cnns", "decoders", "matmul", "models", "ops", "system")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose name has this text")
    parser.add_argument("--threads", type=int, nargs="+", default=(1, 2))
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000), help="of the drawn shapes")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where peers and models are kept")
    parser.add_argument(
        "--networks",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="ONNX and TFLite files for `cnns`",
    )
    parser.add_argument("--avx2", action="store_true", help="build our kernels and llama.cpp for AVX2 alone")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")

    from benchmarks.peers import Peers
    from npusim.kernels.isa import current_isa, host

    peers = Peers(options.peers.absolute(), options.avx2, options.networks)
    print(f"{host.cpu_name()}, {host.cores()} cores, {current_isa().name} kernels, seed {options.seed}\n")
    print("| Work | Threads | Against | Speed | Goal | Met | Measured |\n|---|---|---|---|---|---|---|")
    for suite in options.suites:
        for threads in options.threads:
            rng = np.random.default_rng(options.seed)
            for row in import_module(f"benchmarks.{suite}").measure(peers, threads, rng, options.only):
                verdict = (
                    [f"{row.goal:.2g}x", "yes" if row.ratio.median >= row.goal else "NO"]
                    if row.goal
                    else ["", ""]
                )
                print("|", " | ".join(map(str, [*row[:4], *verdict, row.note])), "|", flush=True)


if __name__ == "__main__":
    main()
