"""Time and memory of whole commands on a 7B model: `python -m benchmarks.large_model`.

It writes a random checkpoint of Baichuan2-7B's shape, 15 GB, into the folder for temporary files.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

from npusim.frontends.checkpoint import open_checkpoint, shipped_shapes

SHAPE = "baichuan2-7b"


def measured(*arguments: str) -> tuple[dict, float, int]:
    """A command's JSON, its CPU seconds and its peak resident bytes."""
    command = [sys.executable, "-m", "npusim", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"npusim {' '.join(arguments)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return json.loads(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit


def write_checkpoint(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(shipped_shapes()[SHAPE]))
    # Drawing every weight would take longer than the run. No row length divides this pool, so rows differ.
    pool = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    for name, module in open_checkpoint(SHAPE).modules.items():
        shape = module.weight.type.shape
        values = np.resize(pool, shape) if len(shape) == 2 else np.ones(shape, np.float16)
        save_file({f"{name}.weight": values}, folder / f"{name}.safetensors")


def estimates() -> None:
    for target in ("generic", "intel-npu3720"):
        arguments = ["llama-3.1-8b", "--target", target, "--weights", "int4:g128"]
        runs = [
            measured("estimate", *arguments, "--prompt-tokens", "1024", "--new-tokens", "256")
            for _ in range(5)
        ]
        _, seconds, peaks = zip(*runs)
        print(
            f"estimate on {target}: {median(seconds):.2f} CPU seconds of 2, {max(peaks) / 1e6:.0f} MB of 300"
        )


def generation() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts from its parent's, so the writing is kept out of this process.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_checkpoint, Path(folder)).result()
        prompt = ",".join(map(str, range(100, 132)))
        reply, seconds, peak = measured(
            "generate", folder, "--weights", "int4:g128", "--token-ids", prompt, "--max-new-tokens", "8"
        )
    weights = reply["prefill"]["weight_bytes"]
    print(f"generate: {len(reply['token_ids'])} tokens in {seconds:.0f} CPU seconds, quantisation included")
    print(f"  {peak / 1e9:.2f} GB of {1.3 * weights / 1e9 + 1:.2f}, for {weights / 1e9:.2f} GB of weights")


if __name__ == "__main__":
    estimates()
    generation()
