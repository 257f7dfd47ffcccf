"""Convolutional networks: ONNX files beside OpenVINO and ONNX Runtime, and TFLite files beside LiteRT."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import npusim
from benchmarks.contest import Ratio, Row, milliseconds
from benchmarks.networks import QUANTISATION_NOISE, Entry, against_the_faster, times
from benchmarks.peers import Peers
from npusim.ir import Array, Graph

GOALS = {"float": 1.1, "int8": 1.3}


def draw_inputs(graph: Graph, rng: np.random.Generator) -> dict[str, Array]:
    return {
        name: rng.standard_normal(x.shape, np.float32)
        if x.type.is_float
        else rng.integers(*x.dtype.range, x.shape, x.dtype.numpy, endpoint=True)
        for name, x in graph.inputs.items()
    }


def loaded(path: Path, rng: np.random.Generator) -> Entry:
    program = npusim.compile(npusim.load(path))
    return Entry(path, program, draw_inputs(program.graph, rng))


def onnx_rows(
    peers: Peers, sources: list[Path], threads: int, rng: np.random.Generator, only: str
) -> Iterator[Row]:
    for precision, suffix in (("float", "onnx"), ("int8", "int8.onnx")):
        ratios, allowed = {}, 1e-4 if precision == "float" else QUANTISATION_NOISE
        for source in sources:
            if only in (work := f"{precision} {source.stem}"):
                path = peers.model(f"{source.stem}-drawn.{suffix}", source)
                row = against_the_faster(peers, work, loaded(path, rng), threads, 1, allowed)
                ratios[source.stem] = row.ratio
                yield row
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
            entry = loaded(path, rng)
            exact = not any(x.type.is_float for x in entry.program.graph.outputs.values())
            # XNNPACK rounds in its own way, so only the reference kernels are held to our values.
            contestants = {"LiteRtReference": 0 if exact else 1e-4, "LiteRt": None}
            ours, reference, tuned = times(peers, entry, contestants, threads)
            yield Row(work, threads, "XNNPACK", Ratio.of(ours, tuned), 1, milliseconds(ours, tuned))
            yield Row(
                work, threads, "the reference", Ratio.of(ours, reference), None, milliseconds(ours, reference)
            )
