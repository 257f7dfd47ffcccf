"""Convolutions and pools."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from npusim.frontends.flatbuffer import Int8, Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.converters.products import (
    accumulated,
    channel_ratios,
    plus_bias,
    zero_points,
)
from npusim.frontends.tflite.hybrid import is_hybrid, quantised, weight_codes
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.scaling import activated, requantised
from npusim.frontends.tflite.schema import Activation, Fused, Padding, PaddingOption
from npusim.frontends.tflite.tensors import CODES, FLOATS, Tensor
from npusim.ir import F32, U8, Array, Shape, Value, require
from npusim.ops.layout import as_scalar, joined, split, table

# Convolves images with weights, given any zero points. All are in the file's layouts.
Convolution = Callable[..., Value]


def _placed(
    sizes: Shape, window: Shape, strides: Shape, dilations: Shape, padding: Padding
) -> dict[str, Any]:
    """The attributes of `conv`. SAME padding puts an odd entry at the end."""
    require(min(*strides, *dilations) >= 1, "its strides and dilations must be positive")
    missing = [
        max((size - 1) // stride * stride + (taps - 1) * gap + 1 - size, 0) if padding is Padding.SAME else 0
        for size, taps, stride, gap in zip(sizes, window, strides, dilations, strict=True)
    ]
    pads = [*(count // 2 for count in missing), *(count - count // 2 for count in missing)]
    return {"strides": strides, "dilations": dilations, "pads": pads}


def _forward(
    b: OperatorBuilder,
    x: Tensor,
    filters: Callable[[Value], Value],
    window: Shape,
    groups: int,
    *place: Any,
) -> tuple[Tensor, Convolution]:
    """The image without the zeros that a PAD put around it, and the convolution that adds them itself."""
    attrs = _placed(x.shape[1:-1], window, *place)
    bare, attrs["pads"] = b.unpadded(x.value, x.zero, attrs["pads"])

    def convolve(image: Value, weights: Value, *zeros: Value) -> Value:
        operands = b.channels_first(image), filters(weights), *zeros
        return b.channels_last(b.op("conv_integer" if zeros else "conv", *operands, groups=groups, **attrs))

    return x.with_value(bare), convolve


def _backward(b: OperatorBuilder, shape: Ints, x: Tensor, window: Shape, *place: Any) -> Convolution:
    """The transpose of the convolution that takes images of `shape`."""
    attrs, count = _placed(shape[1:-1], window, *place), len(window)
    axes = zip(x.shape[1:-1], window, attrs["strides"], attrs["dilations"], attrs["pads"], shape[1:-1])
    attrs["pads"][count:] = [
        (size - 1) * stride + (taps - 1) * gap + 1 - before - wanted
        for size, taps, stride, gap, before, wanted in axes
    ]

    def convolve(image: Value, weights: Value, *zeros: Value) -> Value:
        filters = b.transpose(weights, perm=(3, 0, 1, 2))
        return b.channels_last(b.conv_transpose(b.channels_first(image), filters, *zeros, **attrs))

    return convolve


def _dynamic(
    b: OperatorBuilder, x: Tensor, w: Tensor, convolve: Convolution, asymmetric: bool
) -> tuple[Value, Value]:
    """Integer sums and the scale of each image. Padding holds the zero point, so such images go one by one."""
    codes, scale, zero = quantised(b, x.value, b.unordered(x.value), range(1, x.rank), asymmetric)
    counts = [1] * x.shape[0] if asymmetric else [x.shape[0]]
    images, zeros = (split(b, part, 0, counts) if len(counts) > 1 else [part] for part in (codes, zero))
    weights = weight_codes(b, w)
    return joined(
        b, [convolve(image, weights, as_scalar(b, at)) for image, at in zip(images, zeros)], 0
    ), scale


def _scales(b: OperatorBuilder, scales: Array) -> Value:
    return table(b, np.squeeze(scales), F32)


def _layer(
    b: OperatorBuilder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    convolve: Convolution,
    axis: int,
    activation: Activation,
    bias_type: int = 0,
    asymmetric: bool = True,
) -> Value:
    """A convolution with all that follows it. The weights have their output channels along `axis`."""
    if is_hybrid(x, w):
        sums, scale = _dynamic(b, x, w, convolve, asymmetric)
        y = plus_bias(b, b.rescale(sums, scale, _scales(b, w.channel_scales(axis))), bias)
    elif x.dtype.is_float:
        y = plus_bias(b, convolve(x.value, w.value), bias)
    else:
        require(w.dtype is U8 or not w.zero, "signed filters must be symmetric")
        sums = accumulated(b, convolve(x.value, w.value, *zero_points(b, x, w)), bias, bias_type)
        y = requantised(b, sums, channel_ratios(x, w.channel_scales(axis), b.out), b.out)
    return activated(b, y, activation)


@converts("CONV_2D", takes=(*FLOATS, *CODES), options=1)
def conv_2d(
    b: OperatorBuilder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    *,
    padding: PaddingOption,
    stride_w: Int32,
    stride_h: Int32,
    fused_activation_function: Fused,
    dilation_w_factor: Int32 = 1,
    dilation_h_factor: Int32 = 1,
    quantized_bias_type: Int8,
) -> Value:
    groups, place = (
        x.shape[-1] // filters.shape[3],
        ((stride_h, stride_w), (dilation_h_factor, dilation_w_factor)),
    )
    x, convolve = _forward(b, x, b.channels_first, filters.shape[1:3], groups, *place, padding)
    asymmetric = groups > 1 or len(set(filters.scales)) > 1
    if is_hybrid(x, filters) and asymmetric:  # this kernel alone applies the two scales in turn
        sums, scale = _dynamic(b, x, filters, convolve, asymmetric)
        y = b.mul(b.rescale(sums, _scales(b, filters.channel_scales(0))), scale)
        return activated(b, plus_bias(b, y, bias), fused_activation_function)
    return _layer(
        b, x, filters, bias, convolve, 0, fused_activation_function, quantized_bias_type, asymmetric
    )


@converts("DEPTHWISE_CONV_2D", takes=(*FLOATS, *CODES), options=2, skips=[3])
def depthwise_conv_2d(
    b: OperatorBuilder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    *,
    padding: PaddingOption,
    stride_w: Int32,
    stride_h: Int32,
    fused_activation_function: Fused,
    dilation_w_factor: Int32 = 1,
    dilation_h_factor: Int32 = 1,
) -> Value:
    place = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), padding
    x, convolve = _forward(
        b, x, partial(b.transpose, perm=(3, 0, 1, 2)), filters.shape[1:3], x.shape[3], *place
    )
    return _layer(b, x, filters, bias, convolve, 3, fused_activation_function)


@converts("TRANSPOSE_CONV", options=49)
def transpose_conv(
    b: OperatorBuilder,
    output_shape: Ints,
    filters: Tensor,
    x: Tensor,
    bias: Tensor | None,
    *,
    padding: PaddingOption,
    stride_w: Int32,
    stride_h: Int32,
    fused_activation_function: Fused,
    quantized_bias_type: Int8,
) -> Value:
    place = (stride_h, stride_w), (1, 1), padding
    convolve = _backward(b, output_shape, x, filters.shape[1:3], *place)
    return _layer(b, x, filters, bias, convolve, 0, fused_activation_function, quantized_bias_type)


@converts("CONV_3D", takes=FLOATS, options=106)
def conv_3d(
    b: OperatorBuilder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    *,
    padding: PaddingOption,
    stride_d: Int32,
    stride_w: Int32,
    stride_h: Int32,
    fused_activation_function: Fused,
    dilation_d_factor: Int32 = 1,
    dilation_w_factor: Int32 = 1,
    dilation_h_factor: Int32 = 1,
) -> Value:
    place = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor), padding
    x, convolve = _forward(b, x, partial(b.transpose, perm=(4, 3, 0, 1, 2)), filters.shape[:3], 1, *place)
    return activated(b, plus_bias(b, convolve(x.value, filters.value), bias), fused_activation_function)


def _pool(
    reduce: Callable[..., Value],
    b: OperatorBuilder,
    x: Tensor,
    *,
    padding: PaddingOption,
    stride_w: Int32,
    stride_h: Int32,
    filter_width: Int32,
    filter_height: Int32,
    fused_activation_function: Fused,
) -> Value:
    window = filter_height, filter_width
    attrs = _placed(x.shape[1:-1], window, (stride_h, stride_w), (1, 1), padding)
    pooled = reduce(b, b.channels_first(x.value), window=window, **attrs)
    return activated(b, b.channels_last(pooled), fused_activation_function)


def _average(b: OperatorBuilder, x: Value, **attrs: Any) -> Value:
    return b.average_pool(x, **attrs)


def _greatest(b: OperatorBuilder, x: Value, **attrs: Any) -> Value:
    return b.pool(x, kind="max", **attrs)


def _root_mean_square(b: OperatorBuilder, x: Value, **attrs: Any) -> Value:
    return b.sqrt(b.average_pool(b.mul(x, x), **attrs))


converts("AVERAGE_POOL_2D", takes=(*FLOATS, *CODES), options=5)(partial(_pool, _average))
converts("MAX_POOL_2D", takes=(*FLOATS, *CODES), options=5)(partial(_pool, _greatest))
converts("L2_POOL_2D", takes=FLOATS, options=5)(partial(_pool, _root_mean_square))
