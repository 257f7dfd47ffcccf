import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Two linear layers with a tanh between them, over an open number of `rows`."""
    values = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    weights = list(map(numpy_helper.from_array, values, ("w1", "w2")))
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["a"], name="first"),
        helper.make_node("Tanh", ["a"], ["b"], name="tanh"),
        helper.make_node("MatMul", ["b", "w2"], ["y"], name="second"),
    ]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 256])] for name in "xy")
    graph = helper.make_graph(nodes, "two layers", x, y, weights)
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path
