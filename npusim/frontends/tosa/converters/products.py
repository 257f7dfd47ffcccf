"""Convolutions and matrix products. `local_bound` only tightens the error that TOSA allows, so nothing reads it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from npusim.frontends.flatbuffer import Bool, Int32s
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_rank, number, zero_point
from npusim.frontends.tosa.registry import CODES, FLOATS, Ints, converts
from npusim.frontends.tosa.windows import Accumulator, accumulator, placed
from npusim.ir import BF16, F16, F32, I4, I8, I16, I32, I64, Value, require
from npusim.ops.idioms import reshaped

Sums = Callable[..., Value]  # takes the zero points of integers, or the attributes for floats

_MULTIPLIED = (*CODES, *FLOATS)
_SUMS = {I8: (I32,), I16: (I64,), F16: (F16, F32), BF16: (BF16, F32), F32: (F32,)}


def _zero_points(b: OperatorBuilder, x: Value, w: Value, x_zp: Value, w_zp: Value) -> list[Value]:
    """As `conv_integer` takes them: none if both are 0, and that of `w` only if it is not."""
    x_zero, w_zero = zero_point(b, x_zp, x.dtype), zero_point(b, w_zp, w.dtype)
    return [x_zero or b.scalar(0, x.dtype), w_zero] if w_zero else [x_zero] if x_zero else []


def _swapped(b: OperatorBuilder, x: Value) -> Value:
    return b.transpose(x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _times_rows(b: OperatorBuilder, x: Value, w: Value, *zeros: Value, **floats: Any) -> Value:
    """`x @ w'`."""
    if not zeros:
        return b.matmul(x, w, transpose_b=True, **floats)
    return b.matmul_integer(x, _swapped(b, w), zeros[0], zeros[1] if zeros[1:] else b.scalar(0, w.dtype))


def _layer(
    b: OperatorBuilder,
    convolve: Sums,
    x: Value,
    w: Value,
    bias: Value,
    x_zp: Value,
    w_zp: Value,
    acc_type: Accumulator,
) -> Value:
    """Sums with their bias. Floats round to their own type only after it."""
    acc = accumulator(acc_type, *_SUMS[x.dtype])
    weights, to = ((x.dtype,), x.dtype) if x.type.is_float else ((I4, I8) if x.dtype is I8 else (I8,), acc)
    require(w.dtype in weights, f"the weights of {x.dtype} must be {' or '.join(weights)}, not {w.dtype}")
    floats = {"acc": F16 if acc is F16 else F32, "to": F32} if to in (F16, BF16) else {}
    sums = convolve(*_zero_points(b, x, w, x_zp, w_zp), **floats)
    fits = bias.dtype is to and bias.shape in ((1,), sums.shape[-1:])
    require(fits, f"its bias must be 1 or {sums.shape[-1]} of {to}, not {bias.type}")
    return b.convert(b.add(sums, b.convert(bias, sums.dtype)), to)


def _convolved(
    b: OperatorBuilder, x: Value, filters: Value, place: dict[str, Any], *zeros: Value, **floats: Any
) -> Value:
    image, pads = b.unpadded(x, number(b, zeros[0], "zero point") if zeros else 0, place["pads"])
    operands = b.channels_first(image), filters, *zeros
    return b.channels_last(
        b.op("conv_integer" if zeros else "conv", *operands, **place | {"pads": pads}, **floats)
    )


def _dense(b: OperatorBuilder, x: Value, w: Value, *zeros: Value, **floats: Any) -> Value:
    rows, weights = (reshaped(b, y, (prod(y.shape[:-1]), y.shape[-1])) for y in (x, w))
    sums = _times_rows(b, *b.in_held_order(rows, weights), *zeros, **floats)
    return reshaped(b, sums, (*x.shape[:-1], w.shape[0]))


def _full(b: OperatorBuilder, x: Value, weight: Value, pad: Ints, stride: Ints, dilation: Ints) -> Sums:
    """With one tap over a single row or column, as TOSA writes a dense layer, it is a matrix product."""
    place = placed(x, weight.shape[1:-1], pad, stride, dilation)
    is_pointwise = max(*weight.shape[1:-1], *stride) == 1 and not any(pad)
    if is_pointwise and prod(x.shape[1:-1]) == max(x.shape[1:-1]) and not b.holds_channels_first(x):
        return partial(_dense, b, x, weight)
    return partial(_convolved, b, x, b.channels_first(weight), place)


def _depthwise(b: OperatorBuilder, x: Value, weight: Value, *steps: Ints) -> Sums:
    height, width, channels, multiplier = weight.shape
    filters = b.transpose(reshaped(b, weight, (height, width, channels * multiplier, 1)), perm=(2, 3, 0, 1))
    return partial(_convolved, b, x, filters, placed(x, (height, width), *steps) | {"groups": channels})


def _convolution(op: str, rank: int, arrange: Callable[..., Sums]) -> None:
    def convert(
        b: OperatorBuilder,
        x: Value,
        weight: Value,
        bias: Value,
        input_zp: Value,
        weight_zp: Value,
        *,
        pad: Int32s,
        stride: Int32s,
        dilation: Int32s,
        local_bound: Bool,
        acc_type: Accumulator,
    ) -> Value:
        check_rank(x, rank)
        check_rank(weight, rank, "weight")
        convolve = arrange(b, x, weight, pad, stride, dilation)
        return _layer(b, convolve, x, weight, bias, input_zp, weight_zp, acc_type)

    convert.__doc__ = arrange.__doc__
    converts(op, takes=_MULTIPLIED)(convert)


_convolution("CONV2D", 4, _full)
_convolution("CONV3D", 5, _full)
_convolution("DEPTHWISE_CONV2D", 4, _depthwise)


@converts("TRANSPOSE_CONV2D", takes=_MULTIPLIED)
def transpose_conv2d(
    b: OperatorBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    input_zp: Value,
    weight_zp: Value,
    *,
    out_pad: Int32s,
    stride: Int32s,
    local_bound: Bool,
    acc_type: Accumulator,
) -> Value:
    """Floats are summed in f32, whatever `acc_type` says."""
    check_rank(x, 4)
    check_rank(weight, 4, "weight")
    top, bottom, left, right = out_pad
    require(
        min(top, bottom) > -weight.shape[1] and min(left, right) > -weight.shape[2],
        "its out_pad must remove less than its kernel",
    )

    def convolve(*zeros: Value, **floats: Any) -> Value:
        operands = b.channels_first(x), b.transpose(weight, perm=(3, 0, 1, 2)), *zeros
        pads: Ints = (-top, -left, -bottom, -right)
        return b.channels_last(b.conv_transpose(*operands, strides=stride, pads=pads, dilations=(1, 1)))

    return _layer(b, convolve, x, weight, bias, input_zp, weight_zp, acc_type)


@converts("MATMUL_T", takes=_MULTIPLIED, draft=True)
def matmul_t(b: OperatorBuilder, x: Value, w: Value, a_zp: Value, b_zp: Value) -> Value:
    require(x.dtype is w.dtype, f"it cannot multiply {x.dtype} by {w.dtype}")
    to, zeros = b.gives(*_SUMS[x.dtype]), _zero_points(b, x, w, a_zp, b_zp)
    if w.rank > 2 and prod(w.shape[:-2]) == 1 and w.rank <= x.rank:  # passes know a matrix as weights
        w = reshaped(b, w, w.shape[-2:])
    return _times_rows(b, x, w, *zeros, **({"to": to} if to.is_float and to is not x.dtype else {}))


@converts("MATMUL", takes=_MULTIPLIED)
def matmul(b: OperatorBuilder, x: Value, w: Value, a_zp: Value, b_zp: Value) -> Value:
    return matmul_t(b, x, _swapped(b, w), a_zp, b_zp)
