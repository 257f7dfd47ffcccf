"""Runs real ONNX exports beside ONNX Runtime, then estimates and verifies them.

    python benchmarks/onnx_models.py FOLDER [NAME ...] [--verify]

Models that are not in FOLDER yet are exported into it by `onnx_exports.py`.
"""

import argparse
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from onnx_exports import EXPORTS, FLOAT_MODELS, Inputs, exported

import npusim
from npusim.ir import Graph, Op

SAMPLES = 8  # inputs for a quantised model, whose top results are compared


def decoder_inputs(session: onnxruntime.InferenceSession, seed: int) -> Inputs:
    """A prompt for a genai export, with an empty cache."""
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, 16))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for past in (info for info in session.get_inputs() if info.name.startswith("past")):
        inputs[past.name] = np.zeros((1, past.shape[1], 0, 64), np.float32)
    return inputs


def leaves(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        yield from leaves(op.attrs["body"]) if op.kind == "fused" else [op]


def check(path: Path, verify: bool) -> str:
    session = onnxruntime.InferenceSession(path)
    model, _, form = path.stem.partition(".")
    seeds = range(1 if form in ("", "script") else SAMPLES)
    samples = [
        FLOAT_MODELS[model][2](seed) if model in FLOAT_MODELS else decoder_inputs(session, seed)
        for seed in seeds
    ]
    shapes = {name: array.shape for name, array in samples[0].items()}
    program = npusim.compile(npusim.load(path, shapes))
    expected = np.stack([session.run(None, inputs)[0] for inputs in samples])
    got = np.stack([next(iter(program.run(inputs).outputs.values())) for inputs in samples])
    same = got.argmax(-1) == expected.argmax(-1)
    products = Counter(
        f"{op.kind} {op.operands[1].type.element}"
        for op in leaves(program.graph)
        if op.kind.startswith(("conv", "matmul"))
    )
    report = program.estimate()
    cells = [
        path.stem,
        f"{np.abs(got - expected).max() / np.abs(expected).max():.1e}",
        f"{same.sum()} of {same.size}",
        ", ".join(f"{count} {label}" for label, count in products.items()),
        f"{report.cycles:,}" + ("" if report.complete else " (incomplete)"),
    ]
    if verify:
        options = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
        done = subprocess.run([sys.executable, "-m", "npusim", "verify", path, *options], capture_output=True)
        cells.append("fails" if done.returncode else "passes")
    return " | ".join(cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPORTS))
    parser.add_argument("--verify", action="store_true")
    arguments = parser.parse_args()
    print(
        "model | largest difference / largest value | same top result | products | cycles"
        + " | verify" * arguments.verify
    )
    for name in arguments.names:
        print(check(exported(arguments.folder, name), arguments.verify), flush=True)
