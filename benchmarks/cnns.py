"""Convolutional networks: ONNX files beside OpenVINO and ONNX Runtime, and TFLite files beside LiteRT."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import npusim
from benchmarks.contest import Ratio, Row, median_seconds, require_agreement, take_turns
from benchmarks.models import QUANTISATION_NOISE
from benchmarks.peers import Peers, largest_error, relative_error
from npusim.ir import Array, Graph

ROUNDS = 5
GOALS = {"float": 1.1, "int8": 1.3}


def draw_inputs(graph: Graph, rng: np.random.Generator) -> dict[str, Array]:
    return {
        name: rng.standard_normal(x.shape, np.float32)
        if x.type.is_float
        else rng.integers(*x.dtype.range, x.shape, x.dtype.numpy, endpoint=True)
        for name, x in graph.inputs.items()
    }


def times(
    peers: Peers, path: Path, contestants: dict[str, float | None], threads: int, rng: np.random.Generator
) -> list[list[float]]:
    """Ours, then each contestant's, or NaN if it fails. Its outputs must be within the given error of ours."""
    program = npusim.compile(npusim.load(path))
    inputs = draw_inputs(program.graph, rng)
    ours = np.concatenate([x.ravel() for x in program.run(inputs, threads).outputs.values()])
    # On one thread, CPU time leaves out whatever else the machine is doing.
    clock = time.process_time if threads == 1 else time.perf_counter
    turns = [partial(median_seconds, partial(program.run, inputs, threads), clock=clock)]
    with ExitStack() as stack:
        for name, allowed in contestants.items():
            peer = stack.enter_context(peers.start())
            try:
                theirs = np.concatenate([x.ravel() for x in peer(name, str(path), inputs, threads)])
            except SystemExit as failure:
                print(f"{path.name}: {failure}", file=sys.stderr)
                turns.append(partial(float, "nan"))
                continue
            if allowed is not None:
                error = relative_error if allowed == QUANTISATION_NOISE else largest_error
                require_agreement(f"{path.name} on {name}", error(ours, theirs), allowed)
            turns.append(partial(peer, "turn", clock))
        return take_turns(turns, ROUNDS, threads)


def milliseconds(*contestants: list[float]) -> str:
    ours, *theirs = (f"{np.median(seconds) * 1e3:.3g}" for seconds in contestants)
    return f"{ours} against {', '.join(theirs)} ms"


def onnx_rows(
    peers: Peers, sources: list[Path], threads: int, rng: np.random.Generator, only: str
) -> Iterator[Row]:
    for precision, suffix in (("float", "onnx"), ("int8", "int8.onnx")):
        ratios, allowed = {}, 1e-4 if precision == "float" else QUANTISATION_NOISE
        for source in sources:
            if only in (work := f"{precision} {source.stem}"):
                path = peers.model(f"{source.stem}-drawn.{suffix}", source)
                ours, *theirs = times(
                    peers, path, {"OpenVino": allowed, "OnnxRuntime": allowed}, threads, rng
                )
                ratios[source.stem] = Ratio.of(ours, theirs[np.nanargmin(np.median(theirs, axis=1))])
                yield Row(
                    work,
                    threads,
                    "OpenVINO, ONNX Runtime",
                    ratios[source.stem],
                    1,
                    milliseconds(ours, *theirs),
                )
        if len(ratios) > 1:
            worst = f"worst: {min(ratios, key=ratios.__getitem__)}"
            mean = Ratio.over(list(ratios.values()))
            yield Row(f"{len(ratios)} {precision} CNNs", threads, "the faster", mean, GOALS[precision], worst)


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    yield from onnx_rows(
        peers, [path for path in peers.networks if path.suffix == ".onnx"], threads, rng, only
    )
    for path in peers.networks:
        if path.suffix == ".tflite" and only in (work := f"TFLite {path.stem}"):
            exact = not any(x.type.is_float for x in npusim.load(path).outputs.values())
            # XNNPACK rounds in its own way, so only the reference kernels are held to our values.
            contestants = {"LiteRtReference": 0 if exact else 1e-4, "LiteRt": None}
            ours, reference, tuned = times(peers, path, contestants, threads, rng)
            yield Row(work, threads, "XNNPACK", Ratio.of(ours, tuned), 1, milliseconds(ours, tuned))
            yield Row(
                work, threads, "the reference", Ratio.of(ours, reference), None, milliseconds(ours, reference)
            )
