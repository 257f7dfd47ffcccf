"""Runs real ONNX exports beside ONNX Runtime, then estimates and verifies them.

    python -m benchmarks.onnx_models FOLDER [NAME ...] [--verify]

Models that are not in FOLDER yet are exported into it by `onnx_exports.py`.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import npusim
from benchmarks.onnx_exports import EXPORTS, FLOAT_MODELS, Inputs, exported
from npusim.ir import Graph, Op

IMAGES = 8  # for a quantised classifier
PROMPTS = [
    "The capital of France is Paris, and the capital of Germany is Berlin. The capital of Italy is the city of",
    "Once upon a time there was a little girl who lived with her mother in a small house at the edge of the",
    "def add(a, b): return a + b. This short function takes two numbers as its arguments and returns their",
    "Water boils at one hundred degrees Celsius and freezes at zero degrees. When it freezes, it turns into",
]


def prompts(session: onnxruntime.InferenceSession, folder: Path) -> list[Inputs]:
    """The first 16 tokens of each prompt, with an empty cache."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    pasts = [info for info in session.get_inputs() if info.name.startswith("past")]
    cache = {info.name: np.zeros((1, info.shape[1], 0, size), np.float32) for info in pasts}
    rows = [np.array([tokenizer.encode(prompt).ids[:16]]) for prompt in PROMPTS]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), **cache} for ids in rows]


def leaves(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        yield from leaves(op.attrs["body"]) if op.kind == "fused" else [op]


def check(path: Path, verify: bool) -> str:
    options = onnxruntime.SessionOptions()
    # Without VNNI, ONNX Runtime's u8 x i8 sums otherwise saturate in 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    model, _, form = path.stem.partition(".")
    if model in FLOAT_MODELS:
        samples = [FLOAT_MODELS[model][2](seed) for seed in range(IMAGES if form.startswith("q") else 1)]
    else:
        samples = prompts(session, path.parent)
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
        flags = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
        done = subprocess.run([sys.executable, "-m", "npusim", "verify", path, *flags], capture_output=True)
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
