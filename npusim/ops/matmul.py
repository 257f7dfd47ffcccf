"""Matrix products, and the conversions to and from the groupwise formats that they take."""

from typing import Any

import numpy as np

from npusim.ir import F16, F32, I8, I32, U8, Array, Data, DType, Op, TensorType, require
from npusim.ops.declare import primitive
from npusim.ops.rules import broadcast_shapes, check_start
from npusim.quant import Format, Quantised, quantise


def activation_format(group: int | None) -> Format:
    """The format that `quantize` makes: symmetric int8 with f32 scales."""
    return Format(8, group=group, scale="f32")


def _quantize_type(x: TensorType, *, format: Format) -> TensorType:
    require(x.is_float, "expected a float tensor")
    require(format == activation_format(format.group), "the format must be symmetric i8 with f32 scales")
    return x.with_element(format)


@primitive("quantize", "quantisation", _quantize_type)
def _quantize(op: Op, x: Array) -> Quantised:
    """Quantises at run time: each group's scale is its largest magnitude over 127, and ties round to even."""
    return quantise(x, op.attrs["format"])


def _dequantize_type(x: TensorType, *, to: DType = F32) -> TensorType:
    require(x.quantised and to.is_float, "it turns a quantised tensor into a float one")
    return x.with_element(to)


@primitive("dequantize", "quantisation", _dequantize_type)
def _dequantize(op: Op, x: Quantised) -> Array:
    """The values that a quantised tensor stands for."""
    return x.dequantise()


def product_types(a: TensorType, b: TensorType, acc: DType, to: DType | None) -> tuple[DType, DType]:
    """The dtypes of the raw accumulator and of the result, for a product of these operands."""
    require(acc in (F32, F16), "acc must be f32 or f16")
    if a.element in (I8, U8):
        require(
            b.element in (I8, U8) and to in (None, I32), "8-bit integers multiply each other and give i32"
        )
        return I32, I32
    require(to is None or to.is_float, "to must be a float type")
    if a.quantised:
        require(b.quantised, "quantised activations need quantised weights")
        group = b.format.group
        require(
            a.format == activation_format(group), "activations must be as quantize makes them, in b's groups"
        )
        return (F32 if group else I32), to or F32
    require(a.is_float, "expected float, i8, u8 or quantised operands")
    widens = a.element is F32 and b.is_float  # exact, so weights can stay as narrow as they are stored
    require(b.quantised or b.element is a.element or widens, "expected operands of one dtype; add a cast")
    return F32, to or a.dtype


def exact_product(a: Array, b: Array) -> Any:
    """`a @ b`. 8-bit products sum exactly in float64, where NumPy is far quicker than in integers."""
    if a.dtype.kind == "f":
        return a @ b
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)


def _matmul_type(
    a: TensorType,
    b: TensorType,
    start: TensorType | None = None,
    *,
    transpose_b: bool = False,
    acc: DType = F32,
    to: DType | None = None,
    raw: bool = False,
    resume: bool = False,
) -> TensorType:
    require(a.rank >= 2 and b.rank >= 2, "expected operands with at least two axes")
    require(not b.quantised or transpose_b, "quantised weights are [..., N, K], with transpose_b")
    k, n = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    require(a.shape[-1] == k, f"the rows of a have {a.shape[-1]!r} elements, but b expects {k!r}")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], n)
    accumulator, result = product_types(a, b, acc, to)
    check_start(start, resume, TensorType(shape, accumulator))
    if a.quantised and accumulator is I32 and b.format.zero == "offset":
        require(not (raw or resume), "the offset needs the sum of a whole row, so this product cannot be cut")
    return TensorType(shape, accumulator if raw else result)


@primitive("matmul", "matrix", _matmul_type)
def _matmul(op: Op, a: Data, b: Data, start: Array | None = None) -> Any:
    """`a @ b` over broadcast batch axes, with `b` as `[N, K]` if `transpose_b`. Floats are summed in order of
    k by fused multiply-adds that round to `acc`. Any mix of i8 and u8 gives i32. `b` may be a half type
    beside an f32 `a`. It may also be quantised, and then `a` may be too. The result has the dtype `to`, by
    default that of `a`, or f32 if `a` is quantised."""
    if isinstance(a, Quantised) and isinstance(b, Quantised) and b.format.group is None:
        return _per_channel(op, a, b, start)
    left, right = (x.dequantise() if isinstance(x, Quantised) else x for x in (a, b))
    product = exact_product(left, right.swapaxes(-1, -2) if op.attrs["transpose_b"] else right)
    return product if start is None else start + product


def _per_channel(op: Op, a: Quantised, b: Quantised, start: Array | None) -> Any:
    """With one scale a row the accumulator is an integer, and the scales apply after the last piece."""
    codes, weights, zeros = a.unpacked_codes(), b.unpacked_codes().astype(np.int16), b.unpacked_zeros()
    if zeros is not None and b.format.zero == "point":
        weights = weights - zeros
    dots = exact_product(codes, weights.mT) + (0 if start is None else start)
    if op.attrs["raw"]:
        return dots
    scaled = dots * b.scales.astype(np.float64).mT
    if zeros is not None and b.format.zero == "offset":
        scaled = scaled + codes.sum(axis=-1, keepdims=True) * zeros.astype(np.float64).mT
    return scaled * a.scales
