"""On kunlun-r200, layer norm and leaky ReLU are one op only for rows of up to 832 elements."""

import numpy as np
from showing import show

import npusim

results = {}
for row in (832, 833):
    b = npusim.Builder()
    graph = b.build({"y": b.leaky_relu(b.layer_norm(b.input("x", (8192, row))), slope=1.5)})
    inputs = {"x": np.random.default_rng(0).standard_normal((8192, row), np.float32)}

    before = show(f"rows of {row}, as written", npusim.compile(graph, "kunlun-r200", passes=[]), inputs)
    program = npusim.compile(graph, "kunlun-r200")
    results[row] = before, show(f"rows of {row}, lowered", program, inputs)
    for (rule, op), reason in program.lowered.stats["fuse"].missed.items():
        print(f"{rule} did not fire at '{op}': {reason}")
