"""bf16 with an empty black list, with the shared one, and with layer norm moved to the white list."""

import numpy as np
from showing import show

import npusim

random = np.random.default_rng(0)
b = npusim.Builder()
weights = b.constant(random.standard_normal((256, 256), np.float32) / 16, "weights")
graph = b.build({"y": b.softmax(b.layer_norm(b.matmul(b.input("x", (64, 256)), weights)))})
inputs = {"x": random.standard_normal((64, 256), np.float32)}

LISTS = {
    "an empty black list": {"inherit": False, "white": ["matmul"]},
    "the shared black list": None,
    "layer norm on the white list": {"white": ["layer_norm"]},
}
exact = show("f32", npusim.compile(graph, passes=[]), inputs).outputs["y"]
errors = {}
for title, lists in LISTS.items():
    program = npusim.compile(graph, amp="bf16", amp_lists=lists, passes=["amp"])
    errors[title] = np.abs(show(f"bf16 with {title}", program, inputs).outputs["y"] - exact).mean()
    print(f"mean error: {errors[title]:.2e}")
