"""The logistic function and tanh of 16-bit codes. Both interpolate one table of the logistic function."""

from math import log2

import numpy as np

from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import apply_scale
from npusim.frontends.tflite.scaling import power_of_two
from npusim.frontends.tflite.tables import looked_up
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import I16, I32, U8, Array, Value, require

_LAST = 255


def _entries() -> Array:
    """At steps of 1/24 from 0, in 16 bits. Each takes half the error of the midpoint after it."""
    here, middle, after = (65536 / (1 + np.exp(-(np.arange(_LAST) + at) / 24)) for at in (0, 0.5, 1))
    return np.append(np.rint(here + (middle - (here + after) / 2) / 2), 65535)


def _upper_half(
    b: OperatorBuilder, x: Tensor, fraction: int, limit: int, exact: range
) -> tuple[Value, Value]:
    """Where `x` is negative, and the table at its magnitude, with `fraction` more bits. An input scale of two to
    a power in `exact` is taken as just that."""
    require(b.out.dtype is I16 and power_of_two(float(b.out.scale)) == -15, "its output must span -1 to 1")
    power = power_of_two(float(x.scale))
    real = 3 * 4096 * (2.0**power if power is not None and power in exact else float(x.scale))
    shift = min(max(int(np.floor(log2(32767 / real))), 0), 31)
    place = apply_scale(b, x.value, int(real * 2**shift), shift)
    size, entries = b.abs(place), _entries()
    segment = b.cast(b.min(b.shift_right(size, fraction), _LAST), to=U8)
    base = looked_up(b, segment, np.append(entries[:-1], limit) * 2**fraction, I32)
    slope = looked_up(b, segment, np.append(np.diff(entries), 0), I32)
    return b.lt(place, 0), b.add(base, b.mul(slope, b.op("and", size, 2**fraction - 1)))


def logistic16(b: OperatorBuilder, x: Tensor) -> Value:
    negative, fine = _upper_half(b, x, 9, 65534, range(-12, -11))
    upper = apply_scale(b, fine, 1, 10)
    return b.cast(b.select(negative, b.sub(1 << 15, upper), upper), to=I16)


def tanh16(b: OperatorBuilder, x: Tensor) -> Value:
    negative, fine = _upper_half(b, x, 8, 65535, range(-12, -10))
    upper = b.sub(apply_scale(b, fine, 1, 8), 1 << 15)
    return b.cast(b.select(negative, b.neg(upper), upper), to=I16)
