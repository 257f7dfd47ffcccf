"""An fp16 softmax as one op, and as the primitives that a target without it runs."""

import numpy as np
from showing import show

import npusim

b = npusim.Builder()
graph = b.build({"y": b.softmax(b.input("x", (64, 256), "f16"), axis=-1)})
inputs = {"x": np.random.default_rng(0).normal(0, 4, (64, 256)).astype(np.float16)}

before = show("one op", npusim.compile(graph, passes=[]), inputs)
after = show(
    "decomposed: it widens once and narrows once", npusim.compile(graph, passes=["decompose"]), inputs
)
