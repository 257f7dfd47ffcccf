"""Two spellings of one model, such as two exporters write, cost the same."""

import numpy as np
import pytest

from tests.frontends.onnx.models import assert_close, compiled, normal, onnx_runtime, parsed

X, TABLE = normal(1, 4, 40, 40), normal(1, 4, 50, 40)
PLACES = np.broadcast_to(np.arange(40)[::-1, None], X.shape).copy()
CONSTANTS = {"w": normal(4, 4, 3, 3), "pads": [0, 0, 1, 0, 0, 0, 2, 1], "table": TABLE, "places": PLACES}
CONSTANTS |= {
    "rows": PLACES[0, 0, :, 0],
    "picked": TABLE[:, :, 39::-1].copy(),
    "waves": np.sin(TABLE[:, :, 39::-1]),
}
CONSTANTS |= {
    "seen": np.ones((40, 1), bool),
    "square": [40, 40],
    "none": np.float32(0),
    "hidden": np.float32(-1e30),
}
PAIRS = {
    "padding": ("p = Pad(x, pads) y = Conv(p, w)", "y = Conv<pads = [1, 0, 2, 1]>(x, w)"),
    "elements of a constant": (
        "c = GatherElements<axis = 2>(table, places) y = Add(x, c)",
        "y = Add(x, picked)",
    ),
    "a function of a constant": (
        "c = Gather<axis = 2>(table, rows) s = Sin(c) y = Mul(x, s)",
        "y = Mul(x, waves)",
    ),
    "a mask that hides nothing": (
        "e = Expand(seen, square) m = Where(e, none, hidden) y = Attention(x, x, x, m)",
        "y = Attention(x, x, x)",
    ),
}


@pytest.mark.parametrize("target", ["generic", "tpu-v4"])
@pytest.mark.parametrize("name", PAIRS)
def test_the_long_spelling_costs_no_more(name, target):
    models = [
        parsed(f"g (float[1, 4, 40, 40] x) => (y) {{ {nodes} }}", 23, **CONSTANTS) for nodes in PAIRS[name]
    ]
    long, short = (compiled(model, {"x": X}, target=target) for model in models)
    assert long.estimate().cycles == short.estimate().cycles
    fast, strict = (long.run({"x": X}, strict=strict).outputs["y"] for strict in (False, True))
    assert fast.tobytes() == strict.tobytes()
    assert_close([fast], onnx_runtime(models[0], {"x": X}), 1e-5)
