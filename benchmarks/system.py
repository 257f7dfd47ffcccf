"""Whole commands from a cold start, and a run that has to share a core. The ratio is the limit over our time."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import npusim
from benchmarks.contest import Ratio, Row, race
from benchmarks.models import draw_inputs
from benchmarks.peers import Peers


def command_seconds(arguments: list[str], cache: str) -> float:
    """Until the command's first byte of output."""
    command = [sys.executable, "-c", "from npusim.cli import main; main()", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        if arguments[0] == "generate":
            process.stdout.read(1)
        else:
            process.stdout.read()
            process.wait()
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"npusim {' '.join(arguments)} failed")
    return seconds


def within(work: str, threads: int, times: list[float], limit: float) -> Row:
    return Row(
        work, threads, f"{limit} s", Ratio.of(times, [limit] * len(times)), 1, f"{np.median(times):.2f} s"
    )


def mean_seconds(program: npusim.Program, inputs: dict[str, object], threads: int) -> float:
    """A median would hide the runs that wait for a worker which has lost its core."""
    start, runs = time.perf_counter(), 0
    while time.perf_counter() - start < 0.5:
        program.run(inputs, threads)
        runs += 1
    return (time.perf_counter() - start) / runs


def busy_core(peers: Peers, threads: int, rng: np.random.Generator) -> Row:
    graph = npusim.load(peers.model("minilm.int8.onnx"), shapes={"sequence_length": 128})
    program, inputs = npusim.compile(graph), draw_inputs(graph, rng)
    program.run(inputs, threads)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            many, one = (partial(mean_seconds, program, inputs, count) for count in (threads, 1))
            return race("int8 MiniLM beside a busy process", many, one, threads, "1 thread", 1 / 1.3)
        finally:
            hog.kill()


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    if threads == 1:  # The commands use every core, so once is enough.
        return
    run = ["run", str(peers.model("minilm.onnx")), "--shape", "sequence_length=128"]
    generate = ["generate", str(peers.model("smollm2")), "--weights", "int4:g32", "--activations", "int8"]
    generate += ["--prompt", "What is the capital of France?", "--max-new-tokens", "2"]
    for work, arguments, cold, warm in (
        ("`run` of MiniLM", run, 30, 1.5),
        ("`generate` on SmolLM2, first token", generate, 45, 3),
    ):
        if only in work:
            with tempfile.TemporaryDirectory() as cache:
                first, *later = (command_seconds(arguments, cache) for _ in range(6))
            yield within(f"{work}, empty cache", threads, [first], cold)
            yield within(f"{work}, warm cache", threads, later, warm)
    if only in "`warm`":
        with tempfile.TemporaryDirectory() as cache:
            seconds, kernels = command_seconds(["warm"], cache), set(Path(cache).rglob("*"))
            for arguments in (run, [*run, "--amp", "fp16", "--weights", "int8:g64:asym"], generate):
                command_seconds(arguments, cache)
            if new := set(Path(cache).rglob("*")) - kernels:
                raise SystemExit(f"`warm` left out {sorted(path.name for path in new)}")
        print(f"`warm` took {seconds:.0f} s, and no run after it compiled anything.", file=sys.stderr)
    if only in "busy process":
        yield busy_core(peers, threads, rng)
