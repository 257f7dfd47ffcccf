"""Each op, but for the products that have a suite, alone in a model, on a small and a large drawn shape."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import npusim
from benchmarks.contest import Ratio, Row
from benchmarks.peers import Peers, against_onnx_runtime
from npusim.ir import Array

Case = tuple[str, str, Sequence[Array], Sequence[Any], dict[str, Any]]
"""A name, the ONNX op, its inputs, the constant inputs after them, and its attributes."""

UNARY = [
    "Abs",
    "Neg",
    "Relu",
    "LeakyRelu",
    "Elu",
    "Sigmoid",
    "HardSigmoid",
    "Softplus",
    "Gelu",
    "Tanh",
    "Erf",
]
UNARY += ["Exp", "Sin", "Floor", "Round", "Reciprocal", "Softmax", "LogSoftmax", "Transpose"]
OUTPUTS = {"TopK": 2, "DynamicQuantizeLinear": 3}


def cases(rng: np.random.Generator, large: bool) -> Iterator[Case]:
    rows, columns = map(int, rng.integers(500, 1500, 2) if large else rng.integers(8, 64, 2))
    channels, side = map(
        int, (8 * rng.integers(4, 12), rng.integers(56, 112)) if large else rng.integers(4, 16, 2)
    )
    x, y = rng.standard_normal((2, rows, columns), np.float32)
    image = rng.standard_normal((1, channels, side, side), np.float32)
    per_channel, row = list(rng.uniform(0.5, 2, (4, channels)).astype(np.float32)), y[0]
    scale, zero = np.float32(0.02), np.uint8(128)

    yield from ((op, op, [x], [], {}) for op in UNARY)
    yield from ((op, op, [np.abs(x)], [], {}) for op in ("Log", "Sqrt"))
    yield from ((op, op, [x, y], [], {}) for op in ("Add", "Mul", "Div", "Max", "Less"))
    yield "Add of a row", "Add", [x], [row], {}
    yield "Mul by channel", "Mul", [image], [per_channel[0][:, None, None]], {}
    yield "Add of int64", "Add", [(x * 100).astype(np.int64)] * 2, [], {}
    yield "Pow", "Pow", [np.abs(x), y], [], {}
    yield "Pow by 2", "Pow", [x], [np.float32(2)], {}
    yield "Clip", "Clip", [x], [np.float32(0), np.float32(1)], {}
    yield "Where", "Where", [x > 0, x, y], [], {}
    yield "Cast to fp16", "Cast", [x], [], {"to": TensorProto.FLOAT16}
    yield "QuantizeLinear", "QuantizeLinear", [x], [scale, zero], {}
    yield "DequantizeLinear", "DequantizeLinear", [rng.integers(0, 256, x.shape, np.uint8)], [scale, zero], {}
    yield "DynamicQuantizeLinear", "DynamicQuantizeLinear", [x], [], {}
    yield "Softmax of columns", "Softmax", [x], [], {"axis": 0}
    yield "LayerNormalization", "LayerNormalization", [x], [row, row], {}
    yield "RMSNormalization", "RMSNormalization", [x], [row], {}
    yield "BatchNormalization", "BatchNormalization", [image], per_channel, {}
    yield "InstanceNormalization", "InstanceNormalization", [image], per_channel[:2], {}
    for axis, name in enumerate(("columns", "rows")):
        yield from (
            (f"{op} of {name}", op, [x], [[axis]], {}) for op in ("ReduceSum", "ReduceMean", "ReduceMax")
        )
        yield f"CumSum of {name}", "CumSum", [x], [axis], {}
        yield f"Gather of {name}", "Gather", [x, rng.integers(0, min(x.shape), rows)], [], {"axis": 1 - axis}
    yield "ArgMax", "ArgMax", [x], [], {"axis": 1}
    yield "TopK", "TopK", [x], [[5]], {}
    yield "GatherElements", "GatherElements", [x, rng.integers(0, columns, x.shape)], [], {"axis": 1}
    yield "ScatterND", "ScatterND", [x, rng.permutation(rows)[: rows // 2, None], y[: rows // 2]], [], {}
    yield "Transpose of an image", "Transpose", [image], [], {"perm": (0, 2, 3, 1)}
    yield "Concat", "Concat", [x, y], [], {"axis": 1}
    yield "Slice", "Slice", [x], [[1, 2], [rows - 1, columns - 2]], {}
    yield "Pad", "Pad", [image], [[0, 0, 1, 1, 0, 0, 1, 1]], {}
    yield "Expand", "Expand", [row], [x.shape], {}
    yield "Tile", "Tile", [x], [[1, 2]], {}
    yield "Trilu", "Trilu", [x], [], {}
    for op in ("MaxPool", "AveragePool"):
        yield op, op, [image], [], {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)}
    yield "GlobalAveragePool", "GlobalAveragePool", [image], [], {}
    for mode in ("nearest", "linear"):
        yield f"Resize, {mode}", "Resize", [image], [None, np.array([1, 1, 2, 2], np.float32)], {"mode": mode}
    yield from corners(rng, x, image)
    yield from signals(rng, x, image)
    yield from integers(rng, x, image)


def corners(rng: np.random.Generator, x: Array, image: Array) -> Iterator[Case]:
    """Short rows, few channels, narrow types and thin products, which leave vector lanes empty most easily."""
    (rows, columns), channels, side = x.shape, image.shape[1], 4 * image.shape[2]
    narrow = rng.standard_normal((x.size // 8, rng.integers(3, 12)), np.float32)
    photo = rng.standard_normal((1, 3, side, side), np.float32)
    codes, weights = rng.integers(0, 256, x.shape, np.uint8), rng.integers(-64, 64, x.shape, np.int8)
    padded = {"pads": (1, 1, 1, 1)}

    yield "ReduceMax of short rows", "ReduceMax", [narrow], [[1]], {}
    yield from ((f"{op} of short rows", op, [narrow], [], {"axis": 1}) for op in ("Softmax", "ArgMax"))
    yield "Concat of short rows", "Concat", [narrow, narrow], [], {"axis": 1}
    yield "Tile of short rows", "Tile", [narrow], [[1, 4]], {}
    yield "ArgMax of a few columns", "ArgMax", [narrow], [], {"axis": 0}
    yield "CumSum, reversed", "CumSum", [x], [0], {"reverse": 1, "exclusive": 1}
    yield "TopK of a tenth", "TopK", [x], [[columns // 10 + 1]], {}
    places = rng.integers(0, columns, x.shape)
    yield "ScatterElements", "ScatterElements", [x, places, x], [], {"axis": 1, "reduction": "add"}
    yield "Add of bytes", "Add", [codes, codes], [], {}
    yield "Clip of bytes", "Clip", [codes], [np.uint8(9), np.uint8(200)], {}
    yield "Transpose of bytes", "Transpose", [codes], [], {}
    yield from ((f"Pow of int64 by {power}", "Pow", [places], [power], {}) for power in (2, 5))
    yield "Div of int32", "Div", [places.astype(np.int32)], [np.int32(7)], {}
    whole = places[: min(rows, 300), :300].astype(np.int32)
    yield "MatMul of int32", "MatMul", [whole, whole.T.copy()], [], {}
    yield "Mod of floats", "Mod", [x], [np.float32(0.3)], {"fmod": 1}
    yield "Transpose to planes", "Transpose", [image], [], {"perm": (0, 3, 1, 2)}
    yield "SpaceToDepth", "SpaceToDepth", [photo], [], {"blocksize": 2}
    yield "Pad by reflection", "Pad", [image], [[0, 0, 2, 2, 0, 0, 2, 2]], {"mode": "reflect"}
    yield "Resize, linear, down", "Resize", [image], [None, np.float32([1, 1, 0.6, 0.6])], {"mode": "linear"}
    yield "MaxPool of 3 channels", "MaxPool", [photo], [], {"kernel_shape": (3, 3), **padded}
    for name, pixels, each in (
        ("4 channels a group", image[:, : channels // 4 * 4], 4),
        ("3 planes", photo, 1),
    ):
        filters = rng.standard_normal((pixels.shape[1], each, 3, 3), np.float32)
        yield f"Conv of {name}", "Conv", [pixels], [filters], {"group": len(filters) // each, **padded}
    filters = rng.standard_normal((channels, 32, 3, 3), np.float32)
    yield "ConvTranspose", "ConvTranspose", [image], [filters], {"strides": (2, 2), **padded}
    for op, left, right in (("MatMul", x, x), ("MatMulInteger", codes, weights)):
        yield f"{op} by a vector", op, [left, right[:1].reshape(columns, 1)], [], {}
        yield f"{op} of a vector", op, [left[:, :1].reshape(1, rows).copy(), right], [], {}


def signals(rng: np.random.Generator, x: Array, image: Array) -> Iterator[Case]:
    """The ops of speech and detection models, and the rarer functions."""
    (rows, columns), (_, channels, side, _) = x.shape, image.shape

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    functions = ("Atan", "Sinh", "Asinh", "Softsign", "Mish", "HardSwish", "Selu", "Celu", "LpNormalization")
    yield from ((op, op, [x], [], {}) for op in functions)
    yield from ((op, op, [np.tanh(x) * 0.99], [], {}) for op in ("Tan", "Asin", "Atanh"))
    yield "ReduceLogSumExp", "ReduceLogSumExp", [x], [[1]], {}
    yield "OneHot", "OneHot", [rng.integers(0, columns, rows)], [columns, np.float32([0, 1])], {}
    yield "LpPool", "LpPool", [image], [], {"kernel_shape": (3, 3), "strides": (2, 2)}
    yield "GridSample", "GridSample", [image, np.tanh(normal(1, side, side, 2))], [], {}
    starts = rng.uniform(0, side / 2, (rows // 8, 2)).astype(np.float32)
    boxes = [np.hstack([starts, starts + side // 2]), np.zeros(len(starts), np.int64)]
    yield (
        "RoiAlign",
        "RoiAlign",
        [image, *boxes],
        [],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 2},
    )
    yield "Col2Im", "Col2Im", [normal(1, channels * 9, (side - 2) ** 2)], [[side, side], [3, 3]], {}
    frame = 1 << columns.bit_length() - 2
    yield "DFT", "DFT", [normal(rows, frame, 1)], [None, 1], {"onesided": 1}
    yield (
        "STFT",
        "STFT",
        [normal(1, rows * frame // 4, 1)],
        [frame // 4, np.hanning(frame).astype(np.float32)],
        {},
    )
    for op, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
        size = columns // 4
        weights = list(normal(2, 1, gates * size, size) * size**-0.5)
        yield op, op, [normal(rows // 8, 1, size)], weights, {"hidden_size": size}


def integers(rng: np.random.Generator, x: Array, image: Array) -> Iterator[Case]:
    codes, words = rng.integers(0, 256, x.shape, np.uint8), rng.integers(0, 2**30, x.shape, np.int32)
    yield "BitShift", "BitShift", [codes], [np.uint8(3)], {"direction": "RIGHT"}
    yield "BitwiseAnd", "BitwiseAnd", [words, words[::-1].copy()], [], {}
    pixels, scale, zero = rng.integers(0, 256, image.shape, np.uint8), np.float32(0.02), np.uint8(128)
    for op, left, shape in (
        ("QLinearMatMul", codes, (x.shape[1], 96)),
        ("QLinearConv", pixels, (48, image.shape[1], 3, 3)),
    ):
        weights = [rng.integers(-64, 64, shape, np.int8), np.float32(0.003), np.int8(0)]
        yield op, op, [left], [scale, zero, *weights, np.float32(0.11), zero], {}


def make_model(
    op: str, inputs: dict[str, Array], constants: Sequence[Any], attributes: dict[str, Any]
) -> Any:
    names = ["" if constant is None else f"c{index}" for index, constant in enumerate(constants)]
    outputs = [f"y{index}" for index in range(OUTPUTS.get(op, 1))]
    graph = helper.make_graph(
        [helper.make_node(op, [*inputs, *names], outputs, **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            numpy_helper.from_array(np.array(constant), name)
            for name, constant in zip(names, constants)
            if name
        ],
    )
    model = helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21 if op == "RoiAlign" else 23)]
    )
    return onnx.shape_inference.infer_shapes(model)


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    with peers.start() as peer:
        for size in ("small", "large"):
            ratios = {}
            for name, op, arrays, constants, attributes in cases(rng, size == "large"):
                if only in (work := f"{name}, {size}"):
                    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
                    model = make_model(op, inputs, constants, attributes)
                    program = npusim.compile(npusim.load(model))
                    # A value that is nearly a tie may get either code.
                    allowed = 1 / 200 if "QuantizeLinear" in op or "QLinear" in op else 1e-4
                    row = against_onnx_runtime(
                        peer, work, model.SerializeToString(), program, inputs, threads, 0.7, allowed
                    )
                    ratios[name] = row.ratio
                    yield row
            if ratios:
                worst = f"worst: {min(ratios, key=ratios.__getitem__)}"
                yield Row(
                    f"{len(ratios)} ops, {size}",
                    threads,
                    "ONNX Runtime",
                    Ratio.over(list(ratios.values())),
                    1,
                    worst,
                )
