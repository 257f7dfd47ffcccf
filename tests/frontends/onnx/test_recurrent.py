"""Recurrent layers beside ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npusim
from npusim.testing import assert_verified
from tests.frontends.onnx.models import (
    assert_close,
    assert_like_runtime,
    codes,
    compiled,
    leaves,
    normal,
    onnx_runtime,
    run,
    single,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, BATCH = 6, 3


def operands_of(op, directions=1, steps=5):
    """Input, weights, biases, lengths, initial states and peepholes."""
    width, states = GATES[op] * HIDDEN, [normal(directions, BATCH, HIDDEN, seed=seed) for seed in (1, 2)]
    weights = [0.4 * normal(directions, *shape) for shape in ((width, 4), (width, HIDDEN), (2 * width,))]
    last = [*states, normal(directions, 3 * HIDDEN)] if op == "LSTM" else states[:1]
    return [normal(steps, BATCH, 4), *weights, np.int32([steps, 0, 2]), *last]


@pytest.mark.parametrize("op", GATES)
@given(
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sets(st.integers(3, 7)),
    st.booleans(),
    st.booleans(),
)
def test_any_direction_with_any_operands(op, direction, left_out, clip, variant):
    operands = [
        None if at in left_out else x
        for at, x in enumerate(operands_of(op, 1 + (direction == "bidirectional")))
    ]
    node = {"RNN": {}, "GRU": {"linear_before_reset": variant}, "LSTM": {"input_forget": variant}}[op]
    node |= {"direction": direction, "hidden_size": HIDDEN, "outputs": 2 + (op == "LSTM")} | (
        {"clip": 0.7} if clip else {}
    )
    assert_like_runtime(op, operands, fed=5 if variant else 1, **node)


def test_each_activation_takes_its_own_parameters():
    functions = ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"]
    node = {
        "activations": functions,
        "activation_alpha": [0.3, 0.1, 0.8, 0.5],
        "activation_beta": [0.4, 1.5, 0.2],
    }
    assert_like_runtime(
        "LSTM", operands_of("LSTM", 2), outputs=3, hidden_size=HIDDEN, direction="bidirectional", **node
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("scales", [(2,), (2, 4 * HIDDEN)])
def test_a_quantised_lstm_multiplies_codes(dtype, scales):
    x, _, _, biases, _, *rest = operands_of("LSTM", 2)
    w, r = (
        codes(dtype, 2, depth, 4 * HIDDEN) // 2 for depth in (4, HIDDEN)
    )  # so that no sum of theirs saturates
    parameters = [0.01 + np.abs(normal(*scales)) / 500, np.full(scales, 64 * (dtype is np.uint8), dtype)]
    operands = [x, w, r, biases, None, *rest, *parameters, *parameters]
    node = {"outputs": 3, "hidden_size": HIDDEN, "direction": "bidirectional"}
    model, feeds = single("com.microsoft.DynamicQuantizeLSTM", operands, **node)
    assert_close(run(model, feeds), onnx_runtime(model, feeds), 1e-4)
    assert {op.result.dtype for op in leaves(compiled(model, feeds).graph) if op.kind == "matmul"} == {"i32"}


def test_the_passes_reach_the_steps_and_a_target_may_keep_the_layer():
    model, feeds = single("LSTM", operands_of("LSTM", steps=40)[:4], hidden_size=HIDDEN)
    products = [op for op in leaves(compiled(model, feeds, weights="int8").graph) if op.kind == "matmul"]
    assert len(products) == 41
    assert all(op.operands[1].type.quantised for op in products)
    kept = compiled(model, feeds, set={"ops.composites": ["lstm"]})
    assert "lstm" in [op.kind for op in kept.graph.ops]
    np.testing.assert_array_equal(kept.run(feeds, strict=True).outputs["out0"], run(model, feeds)[0])
    assert_verified(npusim.load(single("LSTM", operands_of("LSTM"), hidden_size=HIDDEN)[0]), amp="fp16")
