"""`MatMulNBits` with int4 weights on drawn shapes, with int8, float32 and fp16 activations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import npusim
from benchmarks.contest import Ratio, Row
from benchmarks.peers import Peers, against_onnx_runtime

SIZES = (512, 576, 768, 1024, 1536, 2048, 3072, 4096, 5632, 11008)
GROUPS = (32, 64, 128)
MANY_ROWS = (32, 50, 64, 128, 256)


class Activations(NamedTuple):
    name: str
    dtype: type
    accuracy_level: int
    shapes: int
    allowed: float  # the largest difference, over the largest value
    goals: dict[str, float]


KINDS = (
    # Both sides quantise alike, but a value that is nearly a tie may get either code.
    Activations("int8", np.float32, 4, 12, 2e-3, {"M = 1": 1.2, "M >= 32": 2}),
    Activations("float32", np.float32, 0, 5, 1e-4, {"M = 1": 2, "M >= 32": 1}),
    Activations("fp16", np.float16, 0, 5, 2e-3, {"M = 1": 2, "M >= 32": 1}),
)


class Case(NamedTuple):
    m: int
    k: int
    n: int
    group: int
    asymmetric: bool

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n} g{self.group}{' asym' if self.asymmetric else ''}"


def draw_case(rng: np.random.Generator, rows: str) -> Case:
    m, (k, n) = 1 if rows == "M = 1" else rng.choice(MANY_ROWS), rng.choice(SIZES, 2)
    return Case(int(m), int(k), int(n), int(rng.choice(GROUPS)), bool(rng.integers(2)))


def make_model(case: Case, kind: Activations, rng: np.random.Generator) -> onnx.ModelProto:
    groups, element = -(-case.k // case.group), helper.np_dtype_to_tensor_dtype(np.dtype(kind.dtype))
    weights = {
        "codes": rng.integers(0, 256, (case.n, groups, case.group // 2), np.uint8),
        "scales": rng.uniform(0.005, 0.02, case.n * groups).astype(kind.dtype),
    }
    if case.asymmetric:
        weights["points"] = rng.integers(0, 256, case.n * -(-groups // 2), np.uint8)
    sizes = {"K": case.k, "N": case.n, "bits": 4, "block_size": case.group}
    node = helper.make_node(
        "MatMulNBits",
        ["x", *weights],
        ["y"],
        domain="com.microsoft",
        accuracy_level=kind.accuracy_level,
        **sizes,
    )
    graph = helper.make_graph(
        [node],
        "matmul",
        [helper.make_tensor_value_info("x", element, (case.m, case.k))],
        [helper.make_tensor_value_info("y", element, (case.m, case.n))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    with peers.start() as peer:
        for kind in KINDS:
            for rows, goal in kind.goals.items():
                if only not in (title := f"int4 x {kind.name}, {rows}"):
                    continue
                ratios = []
                for case in (draw_case(rng, rows) for _ in range(kind.shapes)):
                    model, work = make_model(case, kind, rng), f"int4 x {kind.name}, {case}"
                    inputs = {"x": rng.standard_normal((case.m, case.k)).astype(kind.dtype)}
                    program, serialised = npusim.compile(npusim.load(model)), model.SerializeToString()
                    row = against_onnx_runtime(
                        peer, work, serialised, program, inputs, threads, None, kind.allowed
                    )
                    ratios.append(row.ratio)
                    yield row
                yield Row(title, threads, "ONNX Runtime", Ratio.over(ratios), goal, f"{len(ratios)} shapes")
