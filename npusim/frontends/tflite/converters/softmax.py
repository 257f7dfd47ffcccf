"""Softmax and its logarithm, along the last axis."""

from functools import lru_cache

import numpy as np

from npusim.frontends.flatbuffer import Float32
from npusim.frontends.tflite import fixed_point
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import apply_scale, halved, saturated
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import coded, scaled
from npusim.frontends.tflite.tables import computed, interpolated, looked_up, sampled
from npusim.frontends.tflite.tensors import BYTES, CODES, FLOATS, Tensor
from npusim.ir import I8, I16, I32, U8, Array, Value, require
from npusim.ops.idioms import times
from npusim.quant.fixed_point import MAX_SHIFT, multiplier_and_shift

_EXPONENT_BITS, _SUM_BITS = 5, 12  # the integer bits of the exponents, and of the sum of their powers
_LEAST = I32.range[0]


@lru_cache(maxsize=64)
def _tables(scale: float) -> tuple[Array, Array]:
    """For each distance below a row's greatest code: its exponent, and the power. Far ones count as 0."""
    real = min(scale * 2 ** (31 - _EXPONENT_BITS), I32.range[1])
    require(real > 1, "its input's scale is too small")
    multiplier, shift = (int(part) for part in multiplier_and_shift(real / 4))
    up, distances = 33 - shift, np.arange(256)
    near = distances <= (2**_EXPONENT_BITS - 1) << 31 - _EXPONENT_BITS >> up
    raised = np.where(near, -distances << up, 0).astype(np.int32)
    exponents = computed(lambda b, x: fixed_point.product(b, x, multiplier), raised).astype(np.int32)
    powers = computed(lambda b, x: fixed_point.exp_of_negative(b, x, _EXPONENT_BITS), exponents)
    return np.where(near, exponents, _LEAST), np.where(near, powers, 0)


def _below_greatest(b: OperatorBuilder, x: Tensor) -> Value:
    return b.sub(b.cast(b.reduce(x.value, kind="max", axis=-1), to=I32), b.cast(x.value, to=I32))


def _powers(b: OperatorBuilder, distances: Value, scale: float) -> tuple[Value, Value]:
    """With the sum of each row."""
    powers = looked_up(b, distances, _tables(scale)[1], I32)
    return powers, b.reduce(apply_scale(b, powers, 1, _SUM_BITS), kind="sum", axis=-1)


def _softmax8(b: OperatorBuilder, x: Tensor, beta: float) -> Value:
    out = b.out.dtype
    powers, total = _powers(b, b.cast(_below_greatest(b, x), to=U8), beta * float(x.scale))
    zeros, inverse = fixed_point.reciprocal(b, total)
    shift = b.sub(2 * 31 + _SUM_BITS - out.bits, zeros)
    inverse = b.select(b.le(shift, MAX_SHIFT), inverse, 0)  # in a long flat row, every share rounds to 0
    return b.requantize(powers, inverse, b.cast(shift, to=I8), b.scalar(out.range[0], out), rounding="double")


def _softmax16(b: OperatorBuilder, x: Tensor, beta: float) -> Value:
    low, high = I16.range
    span = np.float64(high - low)
    exponents = scaled(b, b.neg(_below_greatest(b, x)), float(x.scale) * beta / (10 / span))
    codes = b.cast(saturated(b, b.add(exponents, high), 16), to=I16)
    powers = interpolated(b, codes, sampled(np.exp, 10 / span, high, 2 / span))
    total = b.reduce(powers, kind="sum", axis=-1)
    zeros = b.clz(total)
    leading = apply_scale(b, b.shift_left(total, b.sub(zeros, 1)), 1, 14)
    codes = b.cast(saturated(b, b.add(leading, 3 * low), 16), to=I16)
    inverse = interpolated(b, codes, sampled(lambda rest: 1 / (1 + rest), 1 / span, low, 2 / span))
    return coded(b, apply_scale(b, powers, inverse, b.sub(31, zeros)), b.out)


@converts("SOFTMAX", takes=(*FLOATS, *CODES), options=9)
def softmax(b: OperatorBuilder, x: Tensor, *, beta: Float32) -> Value:
    if x.dtype.is_float:
        return b.softmax(times(b, x.value, beta))
    require(b.out.dtype in (x.dtype, I16), f"its output cannot be {b.out.dtype}")
    return _softmax16(b, x, beta) if x.dtype is I16 else _softmax8(b, x, beta)


@converts("LOG_SOFTMAX", takes=(*FLOATS, *BYTES))
def log_softmax(b: OperatorBuilder, x: Tensor) -> Value:
    if x.dtype.is_float:
        return b.log_softmax(x.value)
    require((float(b.out.scale), b.out.zero) == (1 / 16, x.dtype.range[1]), "its output must span -16 to 0")
    distances = b.cast(_below_greatest(b, x), to=U8)
    logarithm = fixed_point.logarithm(b, _powers(b, distances, float(x.scale))[1], _SUM_BITS)
    # An exponent below -16 gives the least code anyway, and the difference must not wrap.
    exponents = looked_up(b, distances, np.maximum(_tables(float(x.scale))[0], _LEAST // 2), I32)
    return coded(b, halved(b, b.sub(exponents, logarithm), 31 - _EXPONENT_BITS - 4), b.out)
