"""Adds the primitive `rsqrt` with two statements, and takes it through the whole simulator."""

import numpy as np
from hypothesis import find

import npusim
from npusim.ir import Builder
from npusim.ir.text import from_text, to_text
from npusim.kernels.elementwise.terms import define
from npusim.ops.bounds import Bound, enclose
from npusim.ops.bounds.pointwise import monotonic
from npusim.ops.declare import DIVISION
from npusim.ops.elementwise import declare_elementwise
from npusim.verify import verify

declare_elementwise("rsqrt", lambda x: 1 / np.sqrt(x), "float", 2, monotonic, DIVISION, "`1 / sqrt(x)`.")
define("rsqrt", lambda x: x.like(1) / x.intrinsic("sqrt"), ["f32"])


def alone(kind, shape=(64, 1000)):
    b = Builder()
    return b.build({"y": b.op(kind, b.input("x", shape))})


# It fuses, runs whole and tile by tile, survives the text, and passes the checker.
b, w = Builder(), np.random.default_rng(0).uniform(1, 2, (40, 300)).astype(np.float32)
graph = from_text(to_text(b.build({"y": b.rsqrt(b.matmul(b.input("x", (70, 40)), b.input("w", w.shape)))})))
program, inputs = npusim.compile(graph, set={"scratchpad.bytes": 1 << 15}), {"x": w[:, :70].T, "w": w}
assert [op.label for op in program.graph.ops] == ["matmul+rsqrt"]
y = program.run(inputs).outputs["y"]
np.testing.assert_allclose(y, (inputs["x"].astype(np.float64) @ w) ** -0.5, rtol=1e-6)
np.testing.assert_array_equal(program.run(inputs, strict=True).outputs["y"], y)
assert verify(graph).ok

# It costs what its class does, and its bound falls as its operand rises.
cycles = {
    kind: npusim.compile(alone(kind)).estimate().ops[0].vector_cycles for kind in ("rsqrt", "sqrt", "neg")
}
assert cycles["rsqrt"] == cycles["sqrt"] > cycles["neg"], cycles
(bound,) = enclose(alone("rsqrt", ()), [Bound(np.array(4.0), np.array(16.0))])
np.testing.assert_allclose([bound.low, bound.high], [0.25, 0.5], rtol=1e-6)

# The strategies draw it. They learn the ops when they are first imported.
from npusim.testing.strategies import graphs  # noqa: E402

assert find(graphs(["rsqrt"]), bool).ops[0].kind == "rsqrt"
