"""Functions of codes as lookup tables, filled as the reference kernels fill theirs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npusim.frontends.tflite.fixed_point import apply_scale
from npusim.frontends.tflite.scaling import rounded
from npusim.frontends.tflite.tensors import Declared, Tensor
from npusim.ir import I16, Array, Builder, DType, Value, require
from npusim.ops import evaluate

Curve = Callable[[Array], Any]
Pointwise = Callable[[Builder, Value], Value]

_STEPS = 512  # of an interpolated table


def all_codes(dtype: DType) -> Array:
    return np.arange(dtype.range[0], dtype.range[1] + 1).astype(dtype.numpy)


def computed(function: Pointwise, values: Array) -> Array:
    """What the ops that a function adds give for these values."""
    b = Builder()
    graph = b.build({"y": function(b, b.input("x", values.shape, DType.of(values.dtype)))})
    return np.asarray(evaluate(graph, {"x": values}, rounded=True)["y"])


def looked_up(b: Builder, x: Value, entries: Array, to: DType) -> Value:
    return b.op("table", x, entries=tuple(entries.astype(np.int64).tolist()), to=to)


def pointwise(b: Builder, x: Tensor, out: Declared, function: Callable[[Builder, Tensor], Value]) -> Value:
    """A function of one code. For 8 bits its ops run at import, and one table takes their place."""
    if x.dtype.bits > 8:
        return function(b, x)
    entries = computed(lambda inner, codes: function(inner, x.with_value(codes)), all_codes(x.dtype))
    return looked_up(b, x.value, entries, out.dtype)


def in_float32(function: Curve) -> Curve:
    """Correctly rounded, as C libraries nearly always are, and NumPy's float32 functions often are not."""
    return lambda x: np.asarray(function(x.astype(np.float64))).astype(x.dtype)


def sampled(curve: Curve, scale: Any, zero: int, out_scale: Any) -> Array:
    """The entries for 16-bit codes, in the precision of the scales. Each takes half the error of the midpoint
    after it."""
    low, high = I16.range
    first, last = scale * (low - zero), scale * (high - zero)
    step, per_unit = (last - first) / _STEPS, (high - low + 1) / (out_scale * high - out_scale * low)
    knots = first + np.arange(_STEPS + 1).astype(type(scale)) * step
    values, middles = curve(knots) * per_unit, curve(knots[:-1] + step / 2) * per_unit
    error = rounded((values[1:] + rounded(values[:-1])) / 2) - rounded(middles)
    end = rounded(curve(np.array([last])) * per_unit)
    entries = np.concatenate([rounded(values[:-1]) - rounded(error / 2), end])
    return np.asarray(np.clip(np.nan_to_num(entries, nan=high), low, high))


def interpolated(b: Builder, x: Value, entries: Array) -> Value:
    """As i32."""
    return apply_scale(b, looked_up(b, x, entries, DType.I32), 1, 7)


def tabulated(b: Builder, x: Tensor, out: Declared, curve: Curve) -> Value:
    """A real function of float32 values, applied to codes."""
    require(out.dtype is x.dtype, f"its output must hold {x.dtype} codes, as its input does")
    if x.dtype is I16:
        return b.cast(interpolated(b, x.value, sampled(curve, x.scale, x.zero, out.scale)), to=I16)
    values = curve(x.scale * (all_codes(x.dtype).astype(np.float32) - x.zero))
    codes = rounded(np.clip(values * (1 / out.scale), -512, 512)) + out.zero
    return looked_up(b, x.value, np.clip(np.nan_to_num(codes), *out.dtype.range), out.dtype)
