"""Dynamic-range products: float activations are quantised as they come, and meet integer weights."""

from collections.abc import Sequence
from typing import NamedTuple

from npusim.frontends.tflite.fixed_point import clipped
from npusim.frontends.tflite.scaling import rounded_to_i32
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import F32, I4, I8, U8, Builder, Value, require
from npusim.ops.idioms import reduced


class Dynamic(NamedTuple):
    """The scale and the zero point keep the reduced axes, with size 1."""

    codes: Value
    scale: Value
    zero: Value


def is_hybrid(x: Tensor, w: Tensor) -> bool:
    return x.dtype.is_float and w.dtype.is_integer


def weight_codes(b: Builder, w: Tensor) -> Value:
    """Early converters declared signed weights as u8."""
    require(w.dtype in (I4, I8, U8), f"float activations cannot meet {w.dtype} weights")
    return b.cast(w.value, to=I8) if w.dtype is U8 else w.value


def quantised(b: Builder, x: Value, ranged: Value, axes: Sequence[int], asymmetric: bool) -> Dynamic:
    """Over the range of `ranged` along `axes`, which holds the same values there in any order."""
    require(x.dtype is F32, f"integer weights cannot meet {x.dtype} activations")
    if asymmetric:
        low, high = (b.op(kind, reduced(b, ranged, kind, axes), 0) for kind in ("min", "max"))
        scale = b.select(b.eq(low, high), 1, b.div(b.sub(high, low), 255))
        zero = clipped(b, rounded_to_i32(b, b.sub(-128, b.div(low, scale))), *I8.range)
        codes = b.add(rounded_to_i32(b, b.mul(x, b.div(1, scale))), zero)
        return Dynamic(b.cast(clipped(b, codes, *I8.range), to=I8), scale, b.cast(zero, to=I8))
    extreme = reduced(b, b.abs(ranged), "max", axes)
    extreme = b.select(b.eq(extreme, 0), 127, extreme)
    codes = clipped(b, rounded_to_i32(b, b.mul(x, b.div(127, extreme))), -127, 127)
    return Dynamic(b.cast(codes, to=I8), b.div(extreme, 127), b.scalar(0, I8))
