"""ONNX's quantisation: integer tensors, with scales and zero points as tensors of their own."""

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float, plus
from npusim.frontends.onnx.converters.products import with_vectors
from npusim.frontends.onnx.narrow import Narrow, grouped
from npusim.frontends.onnx.registry import converts
from npusim.ir import F32, U8, DType, Value, require
from npusim.ops.groupwise import Grouped
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import along, as_scalar, axis_of, broadcast


def _spread(b: NodeBuilder, parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.type.size == 1:
        return as_scalar(b, parameter)
    axis, misfit = axis_of(axis, x.rank), f"the scale or zero point {parameter.type} does not fit {x.type}"
    size = x.shape[axis]
    if not block_size:
        require(parameter.shape == (size,), f"{misfit} along axis {axis}")
        return along(b, parameter, axis, x.rank)
    before, blocks, after = x.shape[:axis], -(-size // block_size), x.shape[axis + 1 :]
    require(parameter.shape == (*before, blocks, *after), f"{misfit} in blocks of {block_size}")
    block_size = min(block_size, size)
    repeated = broadcast(
        b, reshaped(b, parameter, (*before, blocks, 1, *after)), (*before, blocks, block_size, *after)
    )
    return sliced(b, reshaped(b, repeated, (*before, blocks * block_size, *after)), axis, 0, size)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", ignores=["saturate"])
def quantize_linear(
    b: NodeBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
) -> Value:
    """Divides in float32 unless `precision` is set."""
    zero = zero or b.scalar(0, output_dtype or U8)
    require(
        output_dtype in (None, zero.dtype),
        f"output_dtype is {output_dtype}, but the zero point is {zero.dtype}",
    )
    scale, zero = (_spread(b, parameter, x, axis, block_size) for parameter in (scale, zero))
    if precision not in (None, F32):
        assert precision is not None
        x, scale = b.div(b.convert(x, precision), b.convert(scale, precision)), b.scalar(1, F32)
    return b.quantize_linear(x, scale if scale.type.is_float else as_float(b, scale), zero)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    b: NodeBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    """A constant in blocks of an even size becomes a groupwise tensor, and so does a matrix of small floats."""
    to = output_dtype or scale.dtype
    operands = [scale] if zero is None else [scale, zero]
    parameters = [_spread(b, parameter, x, axis, block_size) for parameter in operands]
    # Groups run along the blocks, or else along the axis that has no scales of its own.
    last = axis_of(axis, x.rank) if block_size else 1 if scale.type.size == 1 else 1 - axis_of(axis, x.rank)
    perm, packed = (*(other for other in range(x.rank) if other != last), last), None
    recipes = [value.recipe for value in (x, *operands) if value.recipe]
    alike = not block_size or all(value.rank == x.rank for value in operands)
    if len(recipes) > len(operands) and alike:
        if isinstance(x.recipe, Narrow) and (block_size or x.rank == 2):
            packed = grouped(x.recipe, recipes[1], zero.recipe if zero else None, perm, block_size)
        elif block_size and block_size % 2 == 0 and x.dtype.bits <= 8:
            packed = Grouped(block_size, *(recipe.transpose(perm) for recipe in recipes))
    if packed:
        values = b.dequantize(b.constant(packed, x.name), to=to)
        return (
            values if last == x.rank - 1 else b.transpose(values, perm=[perm.index(i) for i in range(x.rank)])
        )
    if isinstance(x.recipe, Narrow):
        steps = b.sub(x, parameters[1]) if zero else x
        return b.convert(b.mul(steps, as_float(b, parameters[0])), to)
    if to is not scale.dtype:
        parameters[0] = as_float(b, parameters[0])
    return b.convert(b.dequantize_linear(x, *parameters), to)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: NodeBuilder, x: Value) -> tuple[Value, ...]:
    """A tensor of zeros gets the scale 1."""
    return b.emit("dynamic_quantize_linear", [x], {}).results


def per_row(b: NodeBuilder, parameter: Value) -> Value:
    """A scale or zero point of a product's left operand. A vector has an entry for each row."""
    if parameter.type.size == 1:
        return as_scalar(b, parameter)
    return along(b, parameter, 0, 2) if parameter.rank == 1 else parameter


def per_column(b: NodeBuilder, parameter: Value) -> Value:
    return as_scalar(b, parameter) if parameter.type.size == 1 else parameter


@converts("MatMulInteger")
def matmul_integer(
    b: NodeBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    zeros = per_row(b, x_zero or b.scalar(0, x.dtype)), per_column(b, w_zero or b.scalar(0, w.dtype))
    return with_vectors(b, x, w, lambda left, right: b.matmul_integer(left, right, *zeros))


def product_scale(b: NodeBuilder, x_scale: Value, w_scale: Value) -> Value:
    return b.mul(as_float(b, per_row(b, x_scale)), as_float(b, per_column(b, w_scale)))


def requantised(b: NodeBuilder, sums: Value, sums_scale: Value, scale: Value, zero: Value) -> Value:
    """An i32 accumulator as codes of another scale."""
    require(zero.dtype.is_integer, "expected an integer zero point")
    steps = b.round(b.rescale(sums, b.div(sums_scale, as_float(b, scale))))
    return b.coded(b.cast(b.add(steps, as_float(b, zero)), to=zero.dtype), scale, zero)


@converts("QLinearMatMul")
def qlinear_matmul(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    def multiply(left: Value, right: Value) -> Value:
        sums = matmul_integer(b, left, right, x_zero, w_zero)
        return requantised(b, sums, product_scale(b, x_scale, w_scale), per_row(b, scale), per_row(b, zero))

    return with_vectors(b, b.coded(x, x_scale, x_zero), w, multiply)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: NodeBuilder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    def multiply(left: Value, right: Value) -> Value:
        sums = matmul_integer(b, left, right, x_zero, w_zero)
        # ONNX Runtime broadcasts these scales as Mul would, since it fuses this op from one.
        return b.rescale(sums, per_column(b, x_scale), per_column(b, w_scale), to=w_scale.dtype)

    return plus(b, with_vectors(b, x, w, multiply), bias)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: NodeBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(b, x)
    return matmul_integer_to_float(b, codes, w, scale, w_scale, zero, w_zero, bias)
