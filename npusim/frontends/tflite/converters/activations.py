"""Elementwise ops of one input."""

from functools import partial
from math import erfc, inf, pi, sqrt
from typing import Any

import numpy as np

from npusim.frontends.flatbuffer import Bool, Float32
from npusim.frontends.tflite import fixed_point
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import apply_scale, doubled, halved, product
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import (
    centred,
    coded,
    factors,
    limited,
    narrowed,
    ratio,
    recoded,
    requantised,
    scaled,
)
from npusim.frontends.tflite.sigmoid16 import logistic16, tanh16
from npusim.frontends.tflite.tables import Curve, in_float32, pointwise, tabulated
from npusim.frontends.tflite.tensors import BYTES, CODES, FLOATS, INDICES, NUMBERS, Tensor
from npusim.ir import BOOL, F32, I8, I16, I32, Array, Builder, Value, require

_exp, _tanh, _erfc = in_float32(np.exp), in_float32(np.tanh), in_float32(np.vectorize(erfc))


def _plain(kind: str, b: OperatorBuilder, x: Tensor) -> Value:
    return b.op(kind, x.value)


for op in ("FLOOR", "CEIL", "ROUND", "SIN", "COS"):
    converts(op, takes=FLOATS)(partial(_plain, op.lower()))
converts("SIGN", takes=(*FLOATS, *INDICES))(partial(_plain, "sign"))
converts("NEG", takes=NUMBERS)(partial(_plain, "neg"))
converts("LOGICAL_NOT", takes=(BOOL,))(partial(_plain, "not"))


@converts("SQUARE", takes=FLOATS)
def square(b: OperatorBuilder, x: Tensor) -> Value:
    return b.mul(x.value, x.value)


def _curve(kind: str, curve: Curve, b: OperatorBuilder, x: Tensor) -> Value:
    return b.op(kind, x.value) if x.dtype.is_float else tabulated(b, x, b.out, curve)


converts("EXP", takes=(*FLOATS, I8, I16))(partial(_curve, "exp", _exp))
converts("ELU", takes=(*FLOATS, I8))(
    partial(_curve, "elu", in_float32(lambda x: np.where(x < 0, np.expm1(x), x)))
)


@converts("SQRT", takes=(*FLOATS, I8, I16))
def sqrt_(b: OperatorBuilder, x: Tensor) -> Value:
    """A code below that of 0 gives the code of 0, where LiteRT stops."""
    out = b.out

    def of_codes(b: Builder, x: Tensor) -> Value:
        root = b.sqrt(b.rescale(centred(b, x), b.scalar(float(x.scale), F32)))
        return coded(b, b.cast(b.div(root, float(out.scale)), to=I32), out)

    return b.sqrt(x.value) if x.dtype.is_float else pointwise(b, x, out, of_codes)


@converts("LOG", takes=(*FLOATS, I8, I16))
def log(b: OperatorBuilder, x: Tensor) -> Value:
    def curve(real: Array) -> Any:
        return np.where(real > 0, in_float32(np.log)(real), (x.dtype.range[0] - b.out.zero) * b.out.scale)

    return _curve("log", curve, b, x)


@converts("LOGISTIC", takes=(*FLOATS, *CODES))
def logistic(b: OperatorBuilder, x: Tensor) -> Value:
    return logistic16(b, x) if x.dtype is I16 else _curve("sigmoid", lambda real: 1 / (1 + _exp(-real)), b, x)


@converts("TANH", takes=(*FLOATS, *CODES))
def tanh(b: OperatorBuilder, x: Tensor) -> Value:
    return tanh16(b, x) if x.dtype is I16 else _curve("tanh", _tanh, b, x)


@converts("GELU", takes=(*FLOATS, *CODES), options=116)
def gelu(b: OperatorBuilder, x: Tensor, *, approximate: Bool) -> Value:
    def curve(real: Array) -> Array:
        if approximate:
            return np.asarray(0.5 * real * (1 + _tanh(sqrt(2 / pi) * (real + 0.044715 * real * real * real))))
        return np.asarray(0.5 * real * _erfc(real * -sqrt(0.5)))

    return b.gelu(x.value, approximate=approximate) if x.dtype.is_float else tabulated(b, x, b.out, curve)


def _relu(low: float, high: float, b: OperatorBuilder, x: Tensor) -> Value:
    y = x.value if x.dtype.is_float else recoded(b, x, b.out)
    return limited(b, y, b.out, low, high)


for op, bounds in {"RELU": (0, inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}.items():
    converts(op, takes=(*FLOATS, *CODES))(partial(_relu, *bounds))


@converts("LEAKY_RELU", takes=(*FLOATS, *CODES), options=75)
def leaky_relu(b: OperatorBuilder, x: Tensor, *, alpha: Float32) -> Value:
    out = b.out

    def of_codes(b: Builder, x: Tensor) -> Value:
        steps = centred(b, x)
        below, above = (
            scaled(b, steps, float(x.scale) * alpha / float(out.scale)),
            scaled(b, steps, ratio(out, x)),
        )
        return coded(b, b.select(b.lt(steps, 0), below, above), out)

    return b.leaky_relu(x.value, slope=alpha) if x.dtype.is_float else pointwise(b, x, out, of_codes)


@converts("ABS", takes=NUMBERS)
def abs_(b: OperatorBuilder, x: Tensor) -> Value:
    if not x.holds_codes:
        return b.abs(x.value)
    return requantised(b, b.abs(centred(b, x)), ratio(b.out, x), b.out)


@converts("RSQRT", takes=(*FLOATS, I8, I16))
def rsqrt(b: OperatorBuilder, x: Tensor) -> Value:
    """A code below that of 0 gives the greatest code, where LiteRT stops."""
    out = b.out

    def of_bytes(b: Builder, x: Tensor) -> Value:
        steps = centred(b, x)
        multiplier, shift = fixed_point.inverse_root(b, steps)
        fine = apply_scale(b, b.scalar(1, I32), multiplier, b.sub(shift, 20))
        codes = requantised(b, fine, 2.0**-20 / float(np.sqrt(x.scale) * out.scale), out)
        return b.select(b.le(steps, 0), I8.range[1], codes)

    if x.dtype.is_float:
        return b.div(1, b.sqrt(x.value))
    if x.dtype is I8:
        return pointwise(b, x, out, of_bytes)
    return tabulated(b, x, out, lambda real: np.where(real > 0, 1 / np.sqrt(real), I16.range[1] * out.scale))


@converts("HARD_SWISH", takes=(*FLOATS, *BYTES))
def hard_swish(b: OperatorBuilder, x: Tensor) -> Value:
    out = b.out

    def of_bytes(b: Builder, x: Tensor) -> Value:
        fine, unit = b.mul(centred(b, x), 128), x.scale / 128
        (gain, shift), (slope, slope_shift) = factors(unit / out.scale), factors(unit / np.float32(3 / 32768))
        require(shift >= 31, "its output's scale is too small for its input's")
        up = 31 - int(slope_shift)
        # The gate goes from -1 to 1 as the input goes from -3 to 3.
        gate = product(b, doubled(b, fine, max(up - 1, 0), 16), int(narrowed(slope)), 16)
        gate = doubled(b, gate, 1, 16) if up > 0 else halved(b, gate, -up)
        gated = b.mul(b.shift_right(b.add(gate, 1 << 15), 1), product(b, fine, int(narrowed(gain)), 16))
        return coded(b, halved(b, b.div(gated, 1 << 15), int(shift) - 31), out)

    if not x.dtype.is_float:
        return pointwise(b, x, out, of_bytes)
    if b.scales:  # a 16-bit model has this op in floats, where another rounding would change later codes
        return b.div(b.mul(x.value, b.clip(b.add(x.value, 3), 0, 6)), 6)
    return b.hard_swish(x.value)
