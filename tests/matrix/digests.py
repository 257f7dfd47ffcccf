"""Prints a digest of what each matrix kernel gives for fixed operands of ragged shapes."""

import hashlib

import numpy as np

from npusim.ir import F32, U8, Builder
from npusim.kernels.isa import current_isa
from npusim.ops.matmul import activation_format
from npusim.quant import INT4, INT8, Format
from npusim.quant.encodings import ENCODINGS
from npusim.runtime import Executable
from tests.matrix.cases import draw, run

PRODUCTS = [
    ("f32", "f32"),
    ("bf16", "bf16"),
    ("u8", "i8"),
    ("i8", "i8"),
    ("u8", "u8"),
    ("f32", Format(INT4, False, 32, zero="point")),
    (activation_format(32), Format(INT4, group=32)),
    (activation_format(20), Format(INT4, group=20, scale="f32", zero="offset")),
    (activation_format(None), Format(INT8, False, zero="point")),
    ("f32", Format(ENCODINGS["nf4"], group=64)),
    ("f32", Format(ENCODINGS["mxfp8"])),
]


def requantised(rng, groups, window):
    """A layer whose tiles make the codes, and then an elementwise quantiser."""
    b, x = Builder(), draw(rng, (1, 53, 40, 40), "u8")
    w = b.constant(draw(rng, (53, 53 // groups, 3, 3), "i8") >> 2)
    sums = b.conv(b.input("x", x.shape, U8), w, groups=groups, **window)
    scales = b.constant(rng.uniform(1e-4, 1e-3, (53, 1, 1)).astype(np.float32))
    codes = b.quantize_linear(b.rescale(sums, scales), b.scalar(0.37, F32), b.scalar(99, U8))
    y = b.quantize_linear(b.dequantize_linear(codes, scales), b.scalar(7e-4, F32), b.scalar(3, U8))
    return Executable(b.build({"y": y})).run({"x": x})["y"]


def results():
    rng, window = np.random.default_rng(0), {"strides": (1, 2), "pads": (1, 0, 1, 2), "dilations": (1, 1)}
    for left, right in PRODUCTS:
        a, b = draw(rng, (13, 329), left), draw(rng, (150, 329), right)
        for rows in (13, 11, 1):
            yield (
                f"matmul {rows} {left} {right}",
                run("matmul", a[:rows, :], b, constant=(1,), transpose_b=True),
            )
    small = rng.normal(0, 20, (329, 150)).clip(-128, 127).astype(np.int8)
    yield "matmul with small weights", run("matmul", draw(rng, (13, 329), "u8"), small, constant=(1,))
    for dtype in ("f32", "i8"):
        yield f"matmul by rows {dtype}", run("matmul", draw(rng, (5, 77), dtype), draw(rng, (77, 83), dtype))
        for transposed in (False, True):
            vector, matrix = draw(rng, (1, 77), dtype), draw(rng, (77, 77), dtype)
            yield f"matvec {dtype} {transposed}", run("matmul", vector, matrix, transpose_b=transposed)
        planes, filters = draw(rng, (1, 6, 7, 45), dtype), draw(rng, (10, 3, 3, 3), dtype)
        yield f"conv over planes {dtype}", run("conv", planes, filters, groups=2, **window)
        x = draw(rng, (1, 21, 7, 9), dtype)
        yield f"conv {dtype}", run("conv", x, draw(rng, (70, 21, 3, 3), dtype), **window)
        yield f"depthwise {dtype}", run("conv", x, draw(rng, (21, 1, 3, 3), dtype), groups=21, **window)
        for size, step in ((3, 1), (5, 2)):
            place = {**window, "strides": (step, step)}
            yield (
                f"depthwise {size} {dtype}",
                run("conv", x, draw(rng, (21, 1, size, size), dtype), groups=21, **place),
            )
    for groups in (1, 53):
        yield f"requantised {groups}", requantised(rng, groups, window)
    for cache in ("f32", activation_format(16)):
        q, (k, v) = draw(rng, (1, 3, 31, 40)), (draw(rng, (1, 1, 83, 40), cache) for _ in "kv")
        yield f"attention {cache}", run("attention", q, k, v, scale=0.2, causal=True, key_block=50)
    yield "quantize", run("quantize", draw(rng, (3, 75), "f16"), format=activation_format(20)).dequantise()
    for name in ("int4", "fp8", "mxfp4"):
        format = activation_format(20, ENCODINGS[name])
        yield f"quantize {name}", run("quantize", draw(rng, (3, 75)), format=format).dequantise()
    table = draw(rng, (70, 75), Format(INT4, group=20))
    yield "dequantize", run("dequantize", table)
    yield "gather", run("gather", table, np.array([69, 3]), constant=(0,))


if __name__ == "__main__":
    print(current_isa().name)
    for name, result in results():
        print(name, hashlib.sha256(result.tobytes()).hexdigest())
