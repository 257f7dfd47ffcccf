"""The other runtimes. They live in an environment of their own, and each runs in its own process."""

import os
import pickle
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import npusim
from benchmarks.contest import Row, median_seconds, race, require_agreement
from npusim.ir import Array

ROOT = Path(__file__).parent.parent
PACKAGES = ["onnxruntime", "onnxruntime-genai", "llama-cpp-python", "gguf", "ai-edge-litert"]
EXPORTERS = ["torch==2.13.0", "transformers", "onnx", "onnx-ir", "onnxscript"]


class Peer:
    """An object of `peer/serve.py` in another process. Calling one of its methods waits for the answer."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def __call__(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit(f"the peer failed in '{method}'; its message is above") from None


class Peers:
    def __init__(self, folder: Path, avx2: bool, networks: list[Path]) -> None:
        """Installs the peers if need be. llama.cpp is built from source, for this host or else for AVX2."""
        self.folder, self.networks = folder, networks
        environment = folder / ("env-avx2" if avx2 else "env")
        self._python = environment / ("Scripts" if os.name == "nt" else "bin") / "python"
        if not (stamp := environment / "installed-2").exists():
            print(f"Installing the peers in {environment}; this takes some minutes.", file=sys.stderr)
            venv.create(environment, with_pip=True)
            cpu = (
                "-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
                if avx2
                else "-DGGML_NATIVE=ON"
            )
            # A wheel from pip's cache may have been built with other flags.
            pip = ["-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
            variables = os.environ | {"CMAKE_ARGS": f"{cpu} -DLLAVA_BUILD=OFF"}
            subprocess.run([self._python, *pip, *PACKAGES, *EXPORTERS], env=variables, check=True)
            # Its only other dependency is a telemetry client, which running a model does not need.
            subprocess.run([self._python, *pip, "--no-deps", "openvino"], check=True)
            stamp.touch()

    def model(self, name: str, *source: Path) -> Path:
        """A file or folder of `peer/export.py`, which is made once."""
        path = self.folder / "models" / name
        if not path.exists():
            print(f"Making {path}", file=sys.stderr)
            command = [
                str(self._python),
                "-m",
                "benchmarks.peer.export",
                *(str(x.resolve()) for x in (path, *source)),
            ]
            subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
        return path

    @contextmanager
    def start(self) -> Iterator[Peer]:
        command = [str(self._python), "-m", "benchmarks.peer.serve"]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield Peer(process)


def largest_error(ours: Array, theirs: Array) -> float:
    """The largest difference over the largest value."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-30))


def relative_error(ours: Array, theirs: Array) -> float:
    """The length of the difference over the length of theirs, for outputs that carry quantisation noise."""
    ours, theirs = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    # Not through BLAS, whose threads would spin on into the first round.
    return float(np.sqrt(np.square(ours - theirs).sum() / np.square(theirs).sum()))


def against_onnx_runtime(
    peer: Peer,
    work: str,
    model: bytes,
    program: npusim.Program,
    inputs: dict[str, Array],
    threads: int,
    goal: float | None,
    allowed: float,
) -> Row:
    """Checks that the outputs agree, then races `program.run` with a session's `run`."""
    theirs = peer("OnnxRuntime", model, inputs, threads)
    for ours, other in zip(program.run(inputs, threads).outputs.values(), theirs, strict=True):
        require_agreement(work, largest_error(ours, other), allowed)

    def our_turn() -> float:
        return median_seconds(lambda: program.run(inputs, threads).outputs)

    return race(work, our_turn, lambda: peer("turn"), threads, "ONNX Runtime", goal)
