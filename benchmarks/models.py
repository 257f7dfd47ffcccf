"""Whole ONNX models beside OpenVINO and ONNX Runtime, and in half precision beside our own float32."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import npusim
from benchmarks.contest import Row, median_seconds, race, require_agreement
from benchmarks.networks import QUANTISATION_NOISE, Entry, against_the_faster
from benchmarks.peers import Peers, relative_error
from npusim.ir import Array, Graph

AMP_NOISE = {"fp16": 0.02, "bf16": 0.15}


def draw_inputs(graph: Graph, rng: np.random.Generator) -> dict[str, Array]:
    draw = {
        "input_ids": lambda shape: rng.integers(1000, 20000, shape),
        "attention_mask": lambda shape: np.ones(shape, np.int64),
        "token_type_ids": lambda shape: np.zeros(shape, np.int64),
        "pixel_values": lambda shape: rng.standard_normal(shape, np.float32),
    }
    return {name: draw[name](value.shape) for name, value in graph.inputs.items()}


def cases(rng: np.random.Generator) -> Iterator[tuple[str, str, int | None]]:
    """A title, a file, and a number of tokens."""
    for title, name in (("MiniLM", "minilm"), ("BERT-base", "bert")):
        yield title, f"{name}.onnx", 128
        for tokens in (16, int(rng.integers(32, 256)), 512):
            yield title, f"{name}.int8.onnx", tokens
    yield "ViT-base", "vit.onnx", None
    yield "ResNet-50", "resnet50.onnx", None
    yield "ResNet-50", "resnet50.int8.onnx", None


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    for title, file, tokens in cases(rng):
        quantised, subject = "int8" in file, f"{title}, {tokens} tokens" if tokens else title
        if only not in (work := f"{'int8' if quantised else 'float'} {subject}"):
            continue
        path = peers.model(file)
        graph = npusim.load(path, shapes={"sequence_length": tokens} if tokens else None)
        program, inputs = npusim.compile(graph), draw_inputs(graph, rng)
        goal, allowed = 1.5 if quantised and tokens else 1, QUANTISATION_NOISE if quantised else 1e-4
        yield against_the_faster(peers, work, Entry(path, program, inputs), threads, goal, allowed)
        for amp in () if quantised else AMP_NOISE:
            runs = [partial(p.run, inputs, threads) for p in (npusim.compile(graph, amp=amp), program)]
            outputs = [next(iter(run().outputs.values())) for run in runs]
            require_agreement(f"{amp} {subject}", relative_error(*outputs), AMP_NOISE[amp])
            half, single = (partial(median_seconds, run) for run in runs)
            yield race(f"{amp} {subject}", half, single, threads, "our float32", 0.7)
