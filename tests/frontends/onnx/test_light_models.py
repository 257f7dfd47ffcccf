"""The models that ship with the onnx package, whose weights are ConstantOfShape nodes."""

from math import prod
from pathlib import Path

import onnx
import pytest

import npusim

MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_they_are_there():
    assert len(MODELS) >= 9


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_the_estimate_counts_the_macs_that_onnx_infers(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    shapes = {
        x.name: [d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.value_info, *graph.output)
    }
    shapes |= {tensor.name: tensor.dims for tensor in graph.initializer}
    macs = sum(
        prod(shapes[node.output[0]][2:]) * prod(shapes[node.input[1]])
        for node in graph.node
        if node.op_type in ("Conv", "Gemm")
    )
    report = npusim.compile(npusim.load(path)).estimate()
    assert report.complete
    assert sum(op.macs for op in report.ops) == macs
