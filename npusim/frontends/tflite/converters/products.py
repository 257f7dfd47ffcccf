"""Matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Annotated

import numpy as np

from npusim.frontends.flatbuffer import INT8, Bool, Int8
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.float64 import requantised_in_float64
from npusim.frontends.tflite.hybrid import is_hybrid, quantised, weight_codes
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import activated, curved, ratio, requantised
from npusim.frontends.tflite.schema import TENSOR_TYPES, Fused
from npusim.frontends.tflite.tensors import CODES, FLOATS, Declared, Tensor
from npusim.ir import F32, I8, I16, I32, Array, Value, require
from npusim.ops.idioms import reshaped
from npusim.ops.layout import flexibly_reshaped, table


class WeightsFormat(IntEnum):
    DEFAULT = 0


def zero_points(b: OperatorBuilder, x: Tensor, w: Tensor) -> list[Value]:
    """For `conv_integer`, which takes none for symmetric weights."""
    require(len(w.scales) <= 1 or not w.zero, "weights with a scale for each channel must be symmetric")
    return [b.scalar(x.zero, x.dtype), *([b.scalar(w.zero, w.dtype)] if w.zero else [])]


def plus_bias(b: OperatorBuilder, sums: Value, bias: Tensor | None) -> Value:
    if bias is None:
        return sums
    require(bias.value.type.size == sums.shape[-1], f"its bias needs {sums.shape[-1]} entries")
    fits = bias.dtype.is_float == sums.dtype.is_float and bias.dtype.bits <= sums.dtype.bits
    require(fits, f"a bias of {bias.dtype} cannot join sums of {sums.dtype}")
    return b.add(sums, b.convert(reshaped(b, bias.value, sums.shape[-1:]), sums.dtype))


def accumulated(b: OperatorBuilder, sums: Value, bias: Tensor | None, bias_type: int) -> Value:
    """Integer sums with their bias. Those of 16-bit codes are as wide as the bias."""
    narrow = bias.dtype is I32 if bias else bias_type == TENSOR_TYPES.index("INT32")
    return plus_bias(b, b.convert(sums, I32) if narrow else sums, bias)


def channel_ratios(x: Tensor, scales: Array, out: Declared) -> Array:
    """From sums to the output's codes, in float64."""
    return np.asarray(float(x.scale) * scales.astype(np.float64) / float(out.scale))


def _swapped(b: OperatorBuilder, x: Value) -> Value:
    return b.transpose(x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _times_rows(b: OperatorBuilder, x: Value, w: Value, zeros: Sequence[Value] = ()) -> Value:
    """`x @ w'`. On an image whose channels are held first, it is a convolution of one tap."""
    if w.rank == 2 and x.rank <= 5 and b.holds_channels_first(x) and not any(zero.rank for zero in zeros):
        ones = [1] * (x.rank - 2)
        operands = b.channels_first(x), reshaped(b, w, (*w.shape, *ones)), *zeros
        place = {"strides": ones, "dilations": ones, "pads": [0, 0] * len(ones)}
        return b.channels_last(b.op("conv_integer" if zeros else "conv", *operands, **place))
    if x.rank == w.rank == 2:
        x, w = b.in_held_order(x, w)
    if not zeros:
        return b.matmul(x, w, transpose_b=True)
    return b.matmul_integer(x, _swapped(b, w), zeros[0], zeros[1] if zeros[1:] else b.scalar(0, w.dtype))


def integer_sums(b: OperatorBuilder, x: Tensor, w: Tensor) -> Value:
    """`x @ w'`, each less its zero point."""
    return _times_rows(b, x.value, w.value, zero_points(b, x, w))


def float_sums(b: OperatorBuilder, x: Value, w: Tensor, asymmetric: bool) -> Value:
    """`x @ w'`. Each row of `x` is quantised if the weights are."""
    if w.dtype.is_float:
        return _times_rows(b, x, b.convert(w.value, x.dtype))
    weights, scales = weight_codes(b, w), table(b, np.squeeze(w.channel_scales(w.rank - 2)), F32)
    if x.rank == w.rank == 2:
        x, weights = b.in_held_order(x, weights)
    codes, scale, zero = quantised(b, x, x, [x.rank - 1], asymmetric)
    return b.rescale(_times_rows(b, codes, weights, [zero]), scale, scales)


@converts("FULLY_CONNECTED", takes=(*FLOATS, *CODES), options=8)
def fully_connected(
    b: OperatorBuilder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    fused_activation_function: Fused,
    weights_format: Annotated[WeightsFormat, INT8],
    keep_num_dims: Bool,
    asymmetric_quantize_inputs: Bool,
    quantized_bias_type: Int8,
) -> Value:
    units, depth = weights.shape
    require(not keep_num_dims or x.shape[-1] == depth, f"the rows of its input need {depth} elements")
    rows = x.value if x.rank > 1 and x.shape[-1] == depth else flexibly_reshaped(b, x.value, (-1, depth))
    if x.dtype.is_float:
        sums = float_sums(b, rows, weights, asymmetric_quantize_inputs)
        y = curved(b, plus_bias(b, sums, bias), fused_activation_function)
    else:
        sums = accumulated(b, integer_sums(b, x.with_value(rows), weights), bias, quantized_bias_type)
        codes = requantised_in_float64(b, sums, channel_ratios(x, weights.channel_scales(0), b.out), b.out)
        y = activated(b, codes, fused_activation_function)
    return flexibly_reshaped(b, y, (*x.shape[:-1], units) if keep_num_dims else (-1, units))


@converts("BATCH_MATMUL", takes=(*FLOATS, I8, I16), options=101)
def batch_matmul(
    b: OperatorBuilder, x: Tensor, y: Tensor, *, adj_x: Bool, adj_y: Bool, asymmetric_quantize_inputs: Bool
) -> Value:
    left = _swapped(b, x.value) if adj_x else x.value
    if is_hybrid(x, y):
        rows = y if adj_y else replace(y, value=_swapped(b, y.value), axis=2 * y.rank - 3 - y.axis)
        return float_sums(b, left, rows, asymmetric_quantize_inputs)
    if x.dtype.is_float:
        return b.matmul(left, y.value, transpose_b=adj_y)
    right = _swapped(b, y.value) if adj_y else y.value
    if b.out.dtype is I32:
        return b.matmul(left, right)
    sums = b.matmul_integer(left, right, b.scalar(x.zero, x.dtype), b.scalar(y.zero, y.dtype))
    return requantised(b, sums, ratio(b.out, x, y), b.out)
