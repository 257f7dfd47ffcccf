import numpy as np
import pytest
from onnx import helper

from npusim import NpusimError, onnx_backend
from tests.frontends.onnx.models import normal, parsed

RESHAPE = """g (float[N] x, int64[1] rows) => (y) {
    rest = Constant<value_ints = [-1]>()
    shape = Concat<axis = 0>(rows, rest)
    y = Reshape(x, shape)
}"""


def test_only_inputs_that_decide_a_shape_become_constants():
    prepared = onnx_backend.prepare(parsed(RESHAPE))
    for size, rows in ((6, 2), (6, 3), (8, 2)):
        inputs = [normal(size), np.int64([rows])]
        np.testing.assert_array_equal(prepared.run(inputs)["y"], inputs[0].reshape(rows, -1))
        assert list(prepared.program(inputs).graph.inputs) == ["x"]


def test_a_program_is_reused_for_other_values():
    prepared = onnx_backend.prepare(parsed(RESHAPE))
    first, second = ([normal(6, seed=seed), np.int64([2])] for seed in (0, 1))
    assert prepared.program(first) is prepared.program(second)


def test_an_input_may_replace_its_initialiser():
    prepared = onnx_backend.prepare(parsed("g (float x, float w) => (y) { y = Mul(x, w) }", w=np.float32(2)))
    assert prepared.run([np.float32(3)])[0] == 6
    assert prepared.run({"x": np.float32(3), "w": np.float32(5)})[0] == 15


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([1, 5]), np.float32(2)])[0].tolist() == [1, 2]


def test_refusals():
    model = parsed(RESHAPE)
    with pytest.raises(NpusimError, match="device CPU"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(NpusimError, match="but got 1"):
        onnx_backend.run_model(model, [normal(6)])
    with pytest.raises(NpusimError, match="'rows'"):
        onnx_backend.run_model(model, {"x": normal(6)})
