"""Float ONNX models, their static quantisation by ONNX Runtime, and planted faults in it."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

Feeds = dict[str, np.ndarray]

QDQ, OPERATORS = {"quant_format": QuantFormat.QDQ}, {"quant_format": QuantFormat.QOperator}
_UNSIGNED = {"activation_type": QuantType.QUInt8}
SCHEMES = {
    "qdq": QDQ,
    "qdq-channel": QDQ | {"per_channel": True},
    "qdq-u8": QDQ | _UNSIGNED | {"weight_type": QuantType.QUInt8},
    "qdq-symmetric": QDQ | {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "qdq-7bit": QDQ | _UNSIGNED | {"per_channel": True, "reduce_range": True},
    "qdq-a16": QDQ | {"per_channel": True, "activation_type": QuantType.QUInt16},
    "qdq-w16a16": QDQ | {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt16},
    "operators": OPERATORS | _UNSIGNED,
    "operators-channel": OPERATORS | _UNSIGNED | {"per_channel": True},
    "operators-u8": OPERATORS | _UNSIGNED | {"per_channel": True, "weight_type": QuantType.QUInt8},
}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Feeds]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def quantised(model: onnx.ModelProto, samples: list[Feeds], scheme: str) -> onnx.ModelProto:
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
            onnx.save(model, source)
            quantization.quantize_static(source, result, _Reader(samples), **SCHEMES[scheme])
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def outputs(model: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def dump_of(model: onnx.ModelProto, feeds: Feeds) -> Feeds:
    """The inputs, and every tensor that ONNX Runtime computes from them."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    varying = dict.fromkeys(feeds)
    for node in model.graph.node:
        varying |= dict.fromkeys(node.output if varying.keys() & set(node.input) else ())
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in varying if name not in feeds)
    return feeds | dict(zip((x.name for x in opened.graph.output), outputs(opened, feeds)))


def error(got: list[np.ndarray], want: list[np.ndarray]) -> float:
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(got, want))


def samples_for(model: onnx.ModelProto, rng: np.random.Generator, count: int) -> list[Feeds]:
    def drawn(info: onnx.ValueInfoProto) -> np.ndarray:
        shape = [size.dim_value for size in info.type.tensor_type.shape.dim]
        is_float = info.type.tensor_type.elem_type == TensorProto.FLOAT
        return rng.standard_normal(shape, np.float32) if is_float else rng.integers(0, 1000, shape)

    return [{info.name: drawn(info) for info in model.graph.input} for _ in range(count)]


def with_weights(path: Path, rng: np.random.Generator) -> onnx.ModelProto:
    """A model whose weights file is absent, with random weights that keep its activations in range."""
    model = onnx.load(path, load_external_data=False)
    readers = {
        name: (node.op_type, place) for node in model.graph.node for place, name in enumerate(node.input)
    }
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            shape, (op, place) = tuple(tensor.dims), readers.get(tensor.name, ("", 0))
            values = rng.standard_normal(shape) / 8
            if op in ("Conv", "Gemm", "MatMul") and place == 1:
                values *= 9 / np.sqrt(shape[0] if op == "MatMul" else np.prod(shape[1:]))
            elif ("Normalization" in op and place in (1, 4)) or op == "Mul":
                values = 1 + np.clip(values, -0.5, 0.5)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return model


class Network:
    """Builds a float model node by node."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self.rng, self.nodes, self.constants, self.shapes = rng, [], [], {"x": shape}

    def constant(self, values: object, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, scale: float = 0.2, mean: float = 0.0) -> str:
        return self.constant(mean + scale * self.rng.standard_normal(shape))

    def node(self, op: str, *inputs: str, shape: tuple[int, ...] | None = None, **attributes: object) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        self.shapes[f"{name}_out"] = shape or self.shapes[inputs[0]]
        return f"{name}_out"

    def conv(self, x: str, filters: int, size: int = 3, depthwise: bool = False) -> str:
        _, channels, *plane = self.shapes[x]
        filters, depth = (channels, 1) if depthwise else (filters, channels)
        w = self.weights(filters, depth, size, size, scale=1.4 / np.sqrt(depth * size * size))
        place = {"pads": [size // 2] * 4, "group": channels // depth}
        return self.node("Conv", x, w, self.weights(filters), shape=(1, filters, *plane), **place)

    def dense(self, x: str, width: int) -> str:
        *rows, depth = self.shapes[x]
        if len(rows) == 1:
            w = self.weights(width, depth, scale=depth**-0.5)
            return self.node("Gemm", x, w, self.weights(width), shape=(*rows, width), transB=1)
        product = self.node("MatMul", x, self.weights(depth, width, scale=depth**-0.5), shape=(*rows, width))
        return self.node("Add", product, self.weights(width))

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def pooled(self, x: str) -> str:
        channels = self.shapes[x][1]
        return self.node("Flatten", self.node("GlobalAveragePool", x), shape=(1, channels))

    def model(self, y: str) -> onnx.ModelProto:
        ends = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, self.shapes[x])] for x in ("x", y))
        graph = helper.make_graph(self.nodes, "network", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def small_cnn(seed: int = 0) -> onnx.ModelProto:
    """With a residual, a depthwise convolution, ReLU6 and a gate."""
    net = Network(np.random.default_rng(seed), (1, 3, 16, 16))
    x = net.node("Relu", net.conv("x", 16))
    x = net.node("Relu", net.node("Add", net.conv(net.relu6(net.conv(x, 16, depthwise=True)), 16, 1), x))
    x = net.conv(x, 32)
    return net.model(net.dense(net.pooled(net.node("Mul", x, net.node("Sigmoid", x))), 40))


def drawn_model(rng: np.random.Generator) -> onnx.ModelProto:
    """One to six layers, on pictures or on rows."""

    def size(most: int) -> int:
        return int(rng.integers(2, most))

    shape = [(1, size(12), size(14) + 2, size(14) + 2), (size(9), size(50)), (1, size(12), size(40))][
        rng.integers(3)
    ]
    net, x = Network(rng, shape), "x"
    for _ in range(rng.integers(1, 7)):
        layers = list(_layers(net, x, size))
        x = layers[rng.integers(len(layers))]()
    return net.model(x)


def _layers(net: Network, x: str, size) -> Iterator:
    shape, node = net.shapes[x], net.node
    for op in ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "HardSigmoid", "Gelu", "Softmax"):
        yield lambda op=op: node(op, x)
    yield lambda: net.relu6(node("Mul", x, net.constant(3)))
    yield lambda: node("Mul", x, node("Sigmoid", x))
    yield lambda: node("Add", x, net.weights(shape[-1]))
    yield lambda: node("Mul", x, net.weights(shape[-1], mean=1))
    for other in [name for name, each in net.shapes.items() if each == shape][-2:]:
        yield lambda other=other: node("Add", x, other)
        yield lambda other=other: node("Concat", x, other, axis=1, shape=(shape[0], 2 * shape[1], *shape[2:]))
    if len(shape) < 4:
        yield from [lambda: net.dense(x, size(40)), lambda: net.relu6(net.dense(x, size(40)))] * 3
        yield lambda: node("LayerNormalization", x, net.weights(shape[-1], mean=1), net.weights(shape[-1]))
        return
    for after in (str, net.relu6, lambda y: node("Relu", y)):
        yield lambda after=after: after(net.conv(x, size(20), size(5) // 2 * 2 - 1))
        yield lambda after=after: after(net.conv(x, 0, depthwise=True))
    statistics = ((1, 0.2), (0, 0.2), (0, 0.2), (1, 0.1))
    yield lambda: node(
        "BatchNormalization", x, *(net.weights(shape[1], mean=m, scale=s) for m, s in statistics)
    )
    for op in ("MaxPool", "AveragePool"):
        yield lambda op=op: node(op, x, kernel_shape=[3, 3], pads=[1] * 4)
    yield lambda: net.pooled(x)


def changed(model: onnx.ModelProto, name: str, change) -> onnx.ModelProto:
    """A copy with one initialiser changed."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    (tensor,) = (each for each in copy.graph.initializer if each.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values)).astype(values.dtype), name))
    return copy


def mutated(model: onnx.ModelProto, rng: np.random.Generator) -> tuple[str, onnx.ModelProto]:
    """With one scale multiplied by up to 256 either way, or one zero point moved anywhere."""
    names = [x.name for x in model.graph.initializer if x.name.endswith(("scale", "zero_point"))]
    name = names[rng.integers(len(names))]
    if name.endswith("scale"):
        factor = 2 ** (rng.uniform(0.1, 8) * rng.choice([-1, 1]))
        return f"{name} times {factor:.3g}", changed(model, name, lambda x: x * factor)

    def moved(x: np.ndarray) -> np.ndarray:
        return np.full(x.shape, rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, endpoint=True))

    return f"{name} moved", changed(model, name, moved)
