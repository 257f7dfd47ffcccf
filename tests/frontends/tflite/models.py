"""Writes TFLite models, and compares what npusim makes of them with LiteRT's reference kernels."""

from dataclasses import dataclass, field
from itertools import count

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import npusim
from npusim.ops import evaluate

# Where a table's name does not follow from that of its op.
OPTIONS = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
_TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions)} | {
    f"{op.replace('_', '').lower()}options": f"{table}Options"
    for table, ops in OPTIONS.items()
    for op in ops.split()
}
RELU, RELU_N1_TO_1, RELU6, TANH = range(1, 5)
SAME, VALID = range(2)


@dataclass(eq=False)
class Tensor:
    """An input, unless it has data, is a variable or is given by an op."""

    dtype: str = "float32"
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: object = None
    values: object = None  # what an input is fed, in place of random values
    name: str | None = None
    more: dict = field(default_factory=dict)  # other fields of the schema's tensor

    def like(self, shape=()):
        return Tensor(self.dtype, shape, self.scale, self.zero)


def drawn(dtype, shape, rng):
    if dtype in ("bool", "float32", "float16"):
        return (rng.random(shape) < 0.5 if dtype == "bool" else rng.normal(size=shape)).astype(dtype)
    low, high = {"int4": (-8, 7), "int32": (-50, 50), "int64": (-50, 50)}.get(dtype) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    return rng.integers(low, high, shape, "int8" if dtype == "int4" else dtype, endpoint=True)


def constant(values, dtype="int32", **more):
    values = np.asarray(values, "int8" if dtype == "int4" else dtype)
    return Tensor(dtype, values.shape, data=values, **more)


class Model:
    """One subgraph. The first one also writes the file, with those that it `calls`."""

    def __init__(self, seed=0):
        self.rng, self.ops, self.called = np.random.default_rng(seed), [], []
        self.inputs = self.outputs = None

    def weights(self, dtype, shape, **more):
        values = drawn(dtype, shape, self.rng)
        return constant(np.maximum(values, -127) if dtype == "int8" else values, dtype, **more)

    def codes(self, dtype, shape=(), span=8.0):
        """A tensor whose range is about `span` wide, with a drawn scale and zero point if it has codes."""
        if dtype not in ("int8", "uint8", "int16"):
            return Tensor(dtype, shape)
        scale = span * self.rng.uniform(0.6, 1.4) / (np.iinfo(dtype).max - np.iinfo(dtype).min)
        return Tensor(
            dtype, shape, scale, 0 if dtype == "int16" else np.iinfo(dtype).min + self.rng.integers(64, 192)
        )

    def op(self, kind, inputs, outputs, intermediates=(), **options):
        """Anything but a tensor or None becomes an int32 constant."""
        inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
        self.ops.append(
            (kind, inputs, outputs if isinstance(outputs, list) else [outputs], intermediates, options)
        )
        return outputs

    def calls(self, subgraph):
        self.called.append(subgraph)
        return len(self.called)

    def ports(self):
        made = [x for op in self.ops for x in op[2]]
        read = dict.fromkeys(x for op in self.ops for x in op[1] if x)
        free = [x for x in read if x.data is None and x not in made and not x.more.get("isVariable")]
        return (free if self.inputs is None else self.inputs), (
            [x for x in made if x not in read] if self.outputs is None else self.outputs
        )

    def unpacked(self):
        model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
        model.subgraphs = [subgraph._subgraph(model) for subgraph in (self, *self.called)]
        return model

    def _subgraph(self, model):
        graph, numbers = schema.SubGraphT(tensors=[], operators=[]), {None: -1}

        def indices(tensors):
            for x in tensors:
                if x not in numbers:
                    numbers[x] = len(graph.tensors)
                    graph.tensors.append(_tensor(x, f"t{numbers[x]}", model.buffers))
            return [numbers[x] for x in tensors]

        for kind, inputs, outputs, intermediates, options in self.ops:
            number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
            version = 2 if kind == "BROADCAST_TO" else 1
            model.operatorCodes.append(
                schema.OperatorCodeT(min(number, 127), kind if kind.istitle() else None, version, number)
            )
            operator = schema.OperatorT(len(model.operatorCodes) - 1, indices(inputs), indices(outputs))
            operator.intermediates = indices(intermediates)
            if kind == "STABLEHLO_COMPOSITE":
                operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
                operator.builtinOptions2 = schema.StableHLOCompositeOptionsT(**options)
            elif table := _TABLES.get(f"{kind.replace('_', '').lower()}options"):
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                operator.builtinOptions = getattr(schema, f"{table}T")(**options)
            graph.operators.append(operator)
        graph.inputs, graph.outputs = map(indices, self.ports())
        return graph

    def feeds(self):
        return [
            drawn(x.dtype, x.shape, self.rng) if x.values is None else np.asarray(x.values, x.dtype)
            for x in self.ports()[0]
        ]


# The dtypes of the activations, the weights and the bias, and whether each channel has a scale.
SCHEMES = {
    "float": ("float32", "float32", "float32", False),
    "int8": ("int8", "int8", "int32", True),
    "int8 per tensor": ("int8", "int8", "int32", False),
    "int4": ("int8", "int4", "int32", True),
    "uint8": ("uint8", "uint8", "int32", False),
    "int16": ("int16", "int8", "int64", True),
    "int16 with narrow sums": ("int16", "int8", "int32", True),
    "dynamic": ("float32", "int8", "float32", True),
    "dynamic per tensor": ("float32", "int8", "float32", False),
    "dynamic int4": ("float32", "int4", "float32", True),
}


def layer(m, scheme, x, w_shape, axis=0):
    """An input, weights, a bias and an output, whose ranges suit each other. `x` is the input or its shape."""
    dtype, weights, bias, per_channel = SCHEMES[scheme]
    x, count = x if isinstance(x, Tensor) else m.codes(dtype, x), w_shape[axis]
    if weights == "float32":
        return x, m.weights(weights, w_shape), m.weights(bias, (count,)), m.codes(dtype)
    step = (count / np.prod(w_shape)) ** 0.5 / (4 if weights == "int4" else 64)
    scale = np.float32(step * m.rng.uniform(0.5, 1.5, count if per_channel else 1))
    w = m.weights(weights, w_shape, scale=scale, zero=119 * (weights == "uint8"), axis=axis)
    if dtype == "float32":
        return x, w, m.weights(bias, (count,)), m.codes(dtype)
    unit = np.float32(x.scale) * scale
    return x, w, constant(m.rng.normal(size=count) / unit, bias, scale=unit), m.codes(dtype, span=16)


def _tensor(x, name, buffers):
    type = getattr(schema.TensorType, x.dtype.upper())
    tensor = schema.TensorT(
        list(x.shape), type, name=name if x.name is None else x.name, hasRank=True, **x.more
    )
    if x.scale is not None:
        scales = np.atleast_1d(x.scale).astype(np.float32)
        zeros = np.broadcast_to(x.zero, scales.shape).astype(np.int64)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zeros, quantizedDimension=x.axis
        )
    if x.data is not None:
        octets = np.frombuffer(x.data.tobytes(), np.uint8)
        if x.dtype == "int4":
            octets = np.append(octets, np.uint8(0))[: len(octets) + len(octets) % 2]
            octets = octets[::2] & 15 | octets[1::2] << 4
        tensor.buffer = len(buffers)
        buffers.append(schema.BufferT(data=octets))
    return tensor


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish((model.unpacked() if isinstance(model, Model) else model).Pack(builder), b"TFL3")
    return bytes(builder.Output())


_numbers = count()


def saved(model, folder):
    path = folder / f"model{next(_numbers)}.tflite"
    path.write_bytes(model if isinstance(model, bytes) else packed(model))
    return path


def litert(path):
    """A function from inputs to outputs, which keeps the model's variables between calls."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()

    def run(feeds):
        for details, values in zip(interpreter.get_input_details(), feeds, strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return run


def assert_same(ours, theirs):
    """Integers must have the same bits."""
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * size)
        else:
            np.testing.assert_array_equal(actual, expected)


def evaluated(graph, feeds):
    """By the NumPy reference, which needs no kernel compiled."""
    outputs = evaluate(graph, dict(zip(graph.inputs, feeds, strict=True)), rounded=True)
    return [np.asarray(outputs[name]).astype(value.dtype.numpy) for name, value in graph.outputs.items()]


def check(model, folder):
    """Compares one run, and gives the graph."""
    path, feeds = saved(model, folder), model.feeds()
    expected = litert(path)(feeds)
    graph = npusim.load(path)
    assert_same(evaluated(graph, feeds), expected)
    return graph
