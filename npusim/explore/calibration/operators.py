"""A measured op as the ONNX model that a user would write for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from npusim.errors import NpusimError, suggest
from npusim.explore.calibration.measurements import Work
from npusim.frontends import parse_sizes
from npusim.ir import require
from npusim.limits import MAX_MEASURED_WEIGHTS

_TYPES = {"f32": TensorProto.FLOAT, "f16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_TYPES["i8"] = TensorProto.INT8
_NAMES = {"layer_norm": "LayerNormalization", "rms_norm": "RMSNormalization"}
_OPSET = 23

Shape = Sequence[int]


def sizes(text: str, meaning: str = "") -> tuple[int, ...]:
    """A shape, with as many sizes as `meaning` names."""
    parsed = parse_sizes(text)
    shape = parsed if isinstance(parsed, tuple) else (parsed,)
    require(min(shape) > 0, f"the shape {text} has a size of 0")
    require(not meaning or len(shape) == len(meaning.split(" x ")), f"expected {meaning}, but got {text}")
    return shape


def conv_shapes(work: Work) -> tuple[Shape, Shape]:
    """Those of the input and of the filters."""
    image, kernel = sizes(work.shape, "batch x channels x height x width"), sizes(work.kernel)
    require(len(kernel) <= 2, f"expected a kernel such as 3 or 1x3, but got {work.kernel}")
    return image, (work.filters, image[1], kernel[0], kernel[-1])


def check_dtype(work: Work) -> None:
    if work.dtype not in _TYPES:
        raise NpusimError(f"unknown dtype '{work.dtype}'; {suggest(work.dtype, _TYPES)}")


def one_op_model(work: Work) -> ModelProto:
    check_dtype(work)
    model, integer = _Model(_TYPES[work.dtype]), work.dtype == "i8"
    if work.op == "matmul":
        m, k, n = sizes(work.shape, "M x K x N")
        if integer:
            return model.quantised("QLinearMatMul", (m, k), (k, n))
        return model.finish("MatMul", [model.input((m, k)), model.input((k, n))])
    if work.op == "conv":
        image, filters = conv_shapes(work)
        window = {"strides": [work.stride] * 2, "pads": [work.pad] * 4}
        if integer:
            return model.quantised("QLinearConv", image, filters, **window)
        return model.finish("Conv", [model.input(image), model.constant(filters)], **window)
    if work.op == "attention":
        shape = (1, *sizes(work.shape, "heads x tokens x head size"))
        return model.finish("Attention", [model.input(shape) for _ in "qkv"])
    if work.op in ("max_pool", "pad", "concat"):
        image = sizes(work.shape, "batch x channels x height x width")
        if work.op == "concat":
            return model.finish("Concat", [model.input(image), model.input(image)], axis=1)
        if work.op == "pad":
            pads = model.constant((8,), [0, 0, work.pad, work.pad] * 2, TensorProto.INT64)
            return model.finish("Pad", [model.input(image), pads])
        window = {"kernel_shape": list(conv_shapes(work)[1][2:]), "strides": [work.stride] * 2}
        return model.finish("MaxPool", [model.input(image)], **window)
    shape = sizes(work.shape)
    operands = [model.input(shape) for _ in range(2 if work.op in ("add", "sub", "mul", "div") else 1)]
    operands += [model.constant(shape[-1:]) for _ in range({"rms_norm": 1, "layer_norm": 2}.get(work.op, 0))]
    return model.finish(_NAMES.get(work.op, work.op.capitalize()), operands)


class _Model:
    def __init__(self, element: int) -> None:
        self.element = element
        self.inputs: list[Any] = []
        self.constants: list[TensorProto] = []

    def input(self, shape: Shape) -> str:
        self.inputs.append(helper.make_tensor_value_info(name := f"x{len(self.inputs)}", self.element, shape))
        return name

    def constant(self, shape: Shape, value: float | Sequence[int] = 1, element: int | None = None) -> str:
        fits = np.prod(shape, dtype=float) <= MAX_MEASURED_WEIGHTS
        require(fits, f"its weights are past the limit of {MAX_MEASURED_WEIGHTS:,} for one measured op")
        array = np.full(shape, value, helper.tensor_dtype_to_np_dtype(element or self.element))
        self.constants.append(numpy_helper.from_array(array, name := f"c{len(self.constants)}"))
        return name

    def quantised(self, op: str, x: Shape, weights: Shape, **attributes: Any) -> ModelProto:
        grid = self.constant((), 0.1, TensorProto.FLOAT), self.constant((), 0)
        return self.finish(op, [self.input(x), *grid, self.constant(weights), *grid, *grid], **attributes)

    def finish(self, op: str, operands: Sequence[str], **attributes: Any) -> ModelProto:
        node = helper.make_node(op, operands, ["y"], **attributes)
        output = helper.make_tensor_value_info("y", self.element, None)
        graph = helper.make_graph([node], op, self.inputs, [output], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
