"""Times `MatMulNBits` through `program.run`, beside ONNX Runtime on the same model.

    python benchmarks/matmul.py [--shapes 12] [--seed 0] [--activations int8|float]

Shapes are drawn afresh unless a seed is given, so that nothing can be tuned to a list.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import npusim

SIZES = (512, 576, 768, 1024, 1536, 2048, 3072, 4096, 5632, 11008)
GROUPS = (32, 64, 128)
MANY_ROWS = (32, 50, 64, 128, 256)
GOALS = {("int8", "M >= 32"): 2.0, ("int8", "M = 1"): 1.2, ("float", "M >= 32"): 1.0, ("float", "M = 1"): 2.0}


class Case(NamedTuple):
    m: int
    k: int
    n: int
    group: int
    asymmetric: bool


def draw_cases(rng: np.random.Generator, count: int) -> Iterator[Case]:
    for _ in range(count):
        k, n = map(int, rng.choice(SIZES, 2))
        group, asymmetric = int(rng.choice(GROUPS)), bool(rng.integers(2))
        for m in (1, int(rng.choice(MANY_ROWS))):
            yield Case(m, k, n, group, asymmetric)


def make_model(case: Case, activations: str, rng: np.random.Generator) -> onnx.ModelProto:
    groups = -(-case.k // case.group)
    weights = {
        "codes": rng.integers(0, 256, (case.n, groups, case.group // 2), np.uint8),
        "scales": rng.uniform(0.005, 0.02, case.n * groups).astype(np.float32),
    }
    if case.asymmetric:
        weights["points"] = rng.integers(0, 256, case.n * -(-groups // 2), np.uint8)
    node = helper.make_node(
        "MatMulNBits",
        ["x", *weights],
        ["y"],
        domain="com.microsoft",
        K=case.k,
        N=case.n,
        bits=4,
        block_size=case.group,
        accuracy_level=4 if activations == "int8" else 0,
    )
    graph = helper.make_graph(
        [node],
        "matmul",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (case.m, case.k))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (case.m, case.n))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def median_seconds(call: Callable[[], object], budget: float = 0.03) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case: Case, activations: str, threads: int, rng: np.random.Generator) -> tuple[float, float]:
    """Our seconds and ONNX Runtime's: for each, the best of three alternating turns."""
    model = make_model(case, activations, rng)
    inputs = {"x": rng.standard_normal((case.m, case.k), np.float32)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    program = npusim.compile(npusim.load(model))

    def ours() -> np.ndarray:
        return program.run(inputs, threads=threads).outputs["y"]

    def theirs() -> np.ndarray:
        return session.run(None, inputs)[0]

    # Both quantise activations alike, but a value that is nearly a tie may get either code.
    error = np.abs(ours() - theirs()).max() / np.abs(theirs()).max()
    if not error < (2e-3 if activations == "int8" else 1e-4):
        raise SystemExit(f"{case}: the outputs differ by {error:.1e} of the largest")

    def turn(call: Callable[[], object]) -> float:
        time.sleep(0.05 if threads > 1 else 0)  # The other side's workers spin for a while.
        return median_seconds(call)

    our_turns, their_turns = zip(*((turn(ours), turn(theirs)) for _ in range(3)))
    return min(our_turns), min(their_turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=12)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--activations", choices=("int8", "float"), default="int8")
    parser.add_argument("--threads", type=int, nargs="+", default=(1, 2))
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    ratios: dict[tuple[int, str], list[float]] = {}
    print("   M      K      N  group  zero  threads   npusim ms   ONNX Runtime ms   ratio")
    for case in draw_cases(rng, args.shapes):
        for threads in args.threads:
            ours, theirs = measure(case, args.activations, threads, rng)
            ratios.setdefault((threads, "M = 1" if case.m == 1 else "M >= 32"), []).append(theirs / ours)
            print(
                f"{case.m:4} {case.k:6} {case.n:6} {case.group:6} {'yes' if case.asymmetric else 'no':>5} "
                f"{threads:8} {ours * 1e3:11.3f} {theirs * 1e3:17.3f} {theirs / ours:7.2f}"
            )
    for (threads, rows), values in sorted(ratios.items()):
        print(
            f"{threads} thread(s), {rows}: geometric mean {statistics.geometric_mean(values):.2f}x "
            f"({min(values):.2f} to {max(values):.2f}), goal {GOALS[args.activations, rows]}x"
        )


if __name__ == "__main__":
    main()
