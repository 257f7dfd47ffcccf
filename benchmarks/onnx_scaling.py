"""Time and memory of import, lowering and estimation as a model grows.

    python -m benchmarks.onnx_scaling [NODES ...]

Each size runs in a process of its own. Times are processor time.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import npusim

WIDTH = 64


def residual_network(nodes: int) -> onnx.ModelProto:
    """Blocks of ten nodes, with weights of their own and the shape arithmetic that exporters write."""
    made, weights = [], [numpy_helper.from_array(np.ones(WIDTH, np.float32), "ones")]
    for block in range(nodes // 10):
        x, t = f"t{block - 1}.9" if block else "x", [f"t{block}.{step}" for step in range(10)]
        weights.append(numpy_helper.from_array(np.zeros((WIDTH, WIDTH), np.float32), f"w{block}"))
        steps = [
            ("LayerNormalization", x, "ones"), ("MatMul", t[0], f"w{block}"), ("Add", t[1], "ones"),
            ("Gelu", t[2]), ("Flatten", t[3]), ("Shape", x), ("Reshape", t[4], t[5]), ("Softmax", t[6]),
            ("Mul", t[7], t[0]), ("Add", t[8], x),
        ]  # fmt: skip
        made += [helper.make_node(op, inputs, [output]) for (op, *inputs), output in zip(steps, t)]
    ends = [helper.make_tensor_value_info(name, 1, (1, 32, WIDTH)) for name in ("x", made[-1].output[0])]
    return helper.make_model(helper.make_graph(made, "network", ends[:1], ends[1:], weights))


def save(nodes: int, path: Path) -> None:
    onnx.save(residual_network(nodes), path)


def measure(path: Path) -> list[float]:
    """The seconds of each stage, and the megabytes that all of them add to the process's peak."""
    npusim.compile(npusim.load(residual_network(10))).estimate()  # loads the modules
    before, marks = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, [time.process_time()]
    result = path
    for stage in (npusim.load, npusim.compile, npusim.Program.estimate):
        result = stage(result)
        marks.append(time.process_time())
    return [*np.diff(marks), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024]


if __name__ == "__main__":
    print("nodes | import, s | lowering, s | estimate, s | memory, MB")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for nodes in map(int, sys.argv[1:] or (5_000, 15_000, 50_000)):
            pool.submit(save, nodes, path := Path(folder) / "model.onnx").result()
            print(nodes, *(f"{figure:.2f}" for figure in pool.submit(measure, path).result()), sep=" | ")
