"""From codes to integers that can be summed, and from sums back to codes."""

from math import inf, log2, prod

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import apply_scale, clipped
from npusim.frontends.tflite.schema import Activation
from npusim.frontends.tflite.tensors import Declared, Tensor
from npusim.ir import I8, I32, I64, Array, Builder, Value, require
from npusim.ops.layout import table
from npusim.quant.fixed_point import multiplier_and_shift

_RANGES = {
    Activation.NONE: (-inf, inf),
    Activation.RELU: (0, inf),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def rounded(values: ArrayLike) -> Array:
    """With ties away from zero, as in C."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * (values - whole)))


def rounded_to_i32(b: Builder, x: Value) -> Value:
    """With ties away from zero. Adding a whole half would also carry the float just below a tie."""
    almost_half = b.scalar(float(np.nextafter(np.float32(0.5), np.float32(0))), x.dtype)
    return b.cast(b.add(x, b.select(b.lt(x, 0), b.neg(almost_half), almost_half)), to=I32)


def power_of_two(scale: float) -> int | None:
    """Its exponent, if a scale is as near to a power of two as the kernels ask."""
    return round(log2(scale)) if abs(log2(scale) - round(log2(scale))) < 1e-3 else None


def ratio(out: Declared, *inputs: Declared) -> float:
    """From a product of codes to those of `out`, in float64."""
    return prod(float(x.scale) for x in inputs) / float(out.scale)


def factors(real: ArrayLike) -> tuple[Array, Array]:
    """A multiplier of 31 bits and a right shift. A scale below 2**-32 is 0."""
    wide = np.asarray(real, np.float64)
    require(np.all(np.abs(wide) < 2**29), "its scales are too far apart for a multiplier and a shift")
    tiny = np.abs(wide) < 2**-32
    multiplier, shift = multiplier_and_shift(np.where(tiny, 0.5, np.abs(wide)))
    return np.where(tiny, 0, multiplier.astype(np.int64) * np.sign(wide).astype(np.int64)), shift.astype(
        np.int64
    )


def narrowed(multiplier: Array) -> Array:
    """To 15 bits."""
    return np.asarray(np.minimum((multiplier + (1 << 15)) >> 16, (1 << 15) - 1))


def constants(b: Builder, multiplier: ArrayLike, shift: ArrayLike) -> tuple[Value, Value]:
    """Scalars for one channel, and vectors along the last axis for several."""
    return table(b, np.squeeze(multiplier), I32), table(b, np.squeeze(shift), I8)


def scaled(b: Builder, x: Value, real: ArrayLike) -> Value:
    return apply_scale(b, x, *constants(b, *factors(real)), "double")


def centred(b: Builder, x: Tensor) -> Value:
    """Codes less their zero point, as i32."""
    wide = b.convert(x.value, I32)
    return b.sub(wide, x.zero) if x.zero else wide


def coded(b: Builder, x: Value, out: Declared) -> Value:
    """The inverse of `centred`, which saturates."""
    low, high = out.dtype.range
    inside = clipped(b, x, low - out.zero, high - out.zero)
    return b.convert(b.add(inside, out.zero) if out.zero else inside, out.dtype)


def requantised_by(
    b: Builder, x: Value, multiplier: Value, shift: Value, out: Declared, rounding: str
) -> Value:
    require(out.dtype.is_integer, f"its output must hold codes, not {out.dtype}")
    if out.dtype is I32:
        return coded(b, b.apply_scale(x, multiplier, shift, rounding=rounding), out)
    return b.requantize(x, multiplier, shift, b.scalar(out.zero, out.dtype), rounding=rounding)


def requantised(b: Builder, x: Value, real: ArrayLike, out: Declared) -> Value:
    """`x * real` as codes. A sum of 64 bits meets a multiplier of 15, and rounds once."""
    multiplier, shift = factors(real)
    if x.dtype is not I64:
        return requantised_by(b, x, *constants(b, multiplier, shift), out, "double")
    require(np.all(shift > 16), "its scales are too far apart for sums of 64 bits")
    return requantised_by(b, x, *constants(b, narrowed(multiplier), shift - 16), out, "single")


def recoded(b: Builder, x: Tensor, out: Declared) -> Value:
    """The same real numbers in other codes."""
    unchanged = x.dtype is out.dtype and x.is_coded_like(out)
    return x.value if unchanged else requantised(b, centred(b, x), ratio(out, x), out)


def limited(b: Builder, x: Value, out: Declared, low: float, high: float) -> Value:
    """Keeps the real numbers that `x` stands for between two bounds."""
    if out.holds_codes and (low, high) != (-inf, inf):
        low, high = (
            out.zero + float(rounded(np.float32(bound) / out.scale)) if abs(bound) < inf else bound
            for bound in (low, high)
        )
    if not x.type.is_float or high == inf:
        return b.relu(x) if x.type.is_float and low == 0 else clipped(b, x, low, high)
    return b.clip(x, low, high)


def activated(b: OperatorBuilder, x: Value, activation: Activation) -> Value:
    """With the activation that an operator fuses."""
    if activation not in _RANGES:
        raise NpusimError(f"its fused activation {activation.name} is not supported")
    return limited(b, x, b.out, *_RANGES[activation])


def curved(b: OperatorBuilder, x: Value, activation: Activation) -> Value:
    """With the activation of a recurrent op in floats."""
    return b.tanh(x) if activation is Activation.TANH else activated(b, x, activation)
