"""Ops that change an element type or a quantisation."""

import numpy as np

from npusim.frontends.flatbuffer import Bool, Float32, Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import coded, recoded, rounded, rounded_to_i32
from npusim.frontends.tflite.tensors import CODES, FLOATS, Declared, Tensor
from npusim.ir import F32, I32, Array, DType, Value, require
from npusim.ops.layout import along, table


def _parameter(b: OperatorBuilder, of: Declared, values: Array, dtype: DType, x: Tensor) -> Value:
    """Scales or zero points, shaped to broadcast against `x`."""
    require(of.is_quantised, f"{of.name!r} has no scale")
    if len(set(values)) == 1:
        return table(b, values[0], dtype)
    require(
        x.shape[of.axis] == len(values), f"{of.name!r} needs a scale for each entry of its axis {of.axis}"
    )
    return along(b, table(b, values, dtype), of.axis, x.rank)


@converts("QUANTIZE", takes=(*FLOATS, *CODES, I32))
def quantize(b: OperatorBuilder, x: Tensor) -> Value:
    out = b.out
    if x.dtype.is_integer:
        return recoded(b, x, out)
    # Unlike quantize_linear, it rounds ties away from zero.
    steps = rounded_to_i32(b, b.div(b.convert(x.value, F32), _parameter(b, out, out.scales, F32, x)))
    if len(set(out.zeros)) == 1:
        return coded(b, steps, out)
    zero = _parameter(b, out, out.zeros, I32, x)
    low, high = (b.sub(bound, zero) for bound in out.dtype.range)
    return b.cast(b.add(b.clip(steps, low, high), zero), to=out.dtype)


@converts("DEQUANTIZE")
def dequantize(b: OperatorBuilder, x: Tensor) -> Value:
    if x.dtype.is_float:
        return b.constant(x.value.recipe.cast(F32), x.name) if x.value.recipe else b.convert(x.value, F32)
    scale, zero = _parameter(b, x, x.scales, F32, x), _parameter(b, x, x.zeros, x.dtype, x)
    return b.dequantize_linear(x.value, scale, zero)


@converts("CAST")
def cast(b: OperatorBuilder, x: Tensor) -> Value:
    return b.convert(x.value, b.out.dtype)


@converts("DENSIFY")
def densify(b: OperatorBuilder, x: Tensor) -> Value:
    return x.value


@converts("FAKE_QUANT", takes=(F32,), options=58)
def fake_quant(
    b: OperatorBuilder, x: Tensor, *, min: Float32, max: Float32, num_bits: Int32, narrow_range: Bool
) -> Value:
    require(not narrow_range, "a narrow range is not supported")
    require(1 <= num_bits <= 16 and min < max, "it needs 1 to 16 bits, and a range that is not empty")
    top = 2**num_bits - 1
    scale = (np.float32(max) - np.float32(min)) / top
    zero = np.clip(rounded(-np.float32(min) / scale), 0, top)
    low, high = float(-zero * scale), float((top - zero) * scale)
    steps = rounded_to_i32(b, b.div(b.sub(b.clip(x.value, low, high), low), float(scale)))
    return b.add(b.mul(b.cast(steps, to=F32), float(scale)), low)
