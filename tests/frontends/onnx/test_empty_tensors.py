"""A tensor without elements is no special case to the user."""

import numpy as np
import pytest

import npusim
from npusim.testing import assert_verified
from tests.frontends.onnx.models import assert_close, compiled, normal, single

# The operands, then the result. Where it has elements, they are sums of no terms.
CASES = [
    ("MatMul", [(0, 2, 3), (0, 3, 4), (0, 2, 4)], {}),
    ("MatMul", [(0, 32), (32, 4), (0, 4)], {}),
    ("MatMul", [(2, 0), (0, 4), (2, 4)], {}),
    ("MatMul", [(2, 32), (32, 0), (2, 0)], {}),
    ("Conv", [(1, 2, 5, 5), (0, 2, 3, 3), (1, 0, 3, 3)], {}),
    ("Conv", [(0, 2, 5, 5), (4, 2, 3, 3), (0, 4, 3, 3)], {}),
    ("Conv", [(1, 0, 5, 5), (4, 0, 3, 3), (1, 4, 3, 3)], {}),
    ("ConvTranspose", [(1, 2, 3), (2, 0, 3), (1, 0, 7)], {"strides": [2]}),
    ("Attention", [(0, 2, 4, 8)] * 4, {"opset": 23}),
    ("LRN", [(1, 5, 0, 5)] * 2, {"size": 3}),
]
OPTIONS = [{}, {"passes": []}, {"target": "intel-npu3720", "weights": "int4:g32", "activations": "int8"}]


@pytest.mark.parametrize("options", OPTIONS, ids=["default", "as written", "quantised"])
@pytest.mark.parametrize(("op", "shapes", "node"), CASES, ids=[case[0] for case in CASES])
def test_an_op_on_empty_tensors_runs_and_is_timed(op, shapes, node, options):
    model, feeds = single(op, [normal(*shape) for shape in shapes[:-1]], **node)
    program, expected = compiled(model, feeds, **options), [np.zeros(shapes[-1], np.float32)]
    for strict in (False, True):
        assert_close(list(program.run(feeds, strict=strict).outputs.values()), expected)
    assert sum(row.macs for row in program.estimate().ops) == 0
    assert_verified(npusim.load(model), **options)
