"""Ops that reduce, normalise, accumulate or sort along axes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from npusim.frontends.flatbuffer import Bool, Float32, Int32
from npusim.frontends.tflite import fixed_point
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.scaling import (
    centred,
    constants,
    factors,
    narrowed,
    ratio,
    requantised,
    requantised_by,
)
from npusim.frontends.tflite.schema import Activation, Fused
from npusim.frontends.tflite.tensors import BYTES, FLOATS, INDICES, NUMBERS, Tensor
from npusim.ir import BOOL, I8, I32, I64, U8, Value, require
from npusim.limits import MAX_LOOP_STEPS
from npusim.ops.idioms import reduced, sliced
from npusim.ops.layout import axis_of, cropped, flipped, running_sum, squeezed
from npusim.quant.fixed_point import MAX_SHIFT

# Reduces each of the axes to size 1.
Reducer = Callable[[OperatorBuilder, Tensor, Sequence[int]], Value]


def _centred_sum(b: OperatorBuilder, x: Tensor, axes: Sequence[int]) -> Value:
    total = reduced(b, b.convert(x.value, I32), "sum", axes)
    return b.sub(total, x.zero * prod(x.shape[axis] for axis in axes)) if x.zero else total


def _sum(b: OperatorBuilder, x: Tensor, axes: Sequence[int]) -> Value:
    if not x.holds_codes:
        return reduced(b, x.value, "sum", axes)
    return requantised(b, _centred_sum(b, x, axes), ratio(b.out, x), b.out)


def _mean(b: OperatorBuilder, x: Tensor, axes: Sequence[int]) -> Value:
    count = prod(x.shape[axis] for axis in axes)
    if x.dtype.is_float:
        return b.mean(x.value, axes=axes) if axes else x.value
    if x.dtype in INDICES:
        return b.convert(b.div(reduced(b, b.convert(x.value, I64), "sum", axes), count), x.dtype)
    multiplier, shift = map(int, factors(ratio(b.out, x)))
    extra = min(count.bit_length() - 1, 32, MAX_SHIFT - shift)
    divided = constants(b, (multiplier << extra) // count, shift + extra)
    return requantised_by(b, _centred_sum(b, x, axes), *divided, b.out, "double")


def _product(b: OperatorBuilder, x: Tensor, axes: Sequence[int]) -> Value:
    """Codes are rescaled after each factor, so their product is unrolled."""
    if not x.holds_codes:
        return reduced(b, x.value, "prod", axes)
    counts = [x.shape[axis] for axis in axes]
    require(0 < prod(counts) <= MAX_LOOP_STEPS, f"it takes 1 to {MAX_LOOP_STEPS:,} factors of codes")
    real = float(x.scale) / float(b.out.scale) ** (1 / prod(counts))
    multiplier, shift = factors(real)
    wide, terms = b.cast(centred(b, x), to=I64), []
    for places in np.ndindex(*counts):
        box = {axis: range(place, place + 1) for axis, place in zip(axes, places)}
        terms.append(cropped(b, wide, [box.get(axis, range(size)) for axis, size in enumerate(x.shape)]))
    total, each = terms[0], constants(b, narrowed(multiplier), shift - 16)
    for term in terms[1:]:
        total = b.cast(b.apply_scale(b.mul(total, term), *each), to=I64)
    return requantised(b, total, real, b.out)


def _plain(kind: str) -> Reducer:
    def reducer(b: OperatorBuilder, x: Tensor, axes: Sequence[int]) -> Value:
        return b.convert(
            reduced(b, b.convert(x.value, U8 if x.dtype is BOOL else x.dtype), kind, axes), x.dtype
        )

    return reducer


def _reduce(reducer: Reducer, b: OperatorBuilder, x: Tensor, axes: Ints, *, keep_dims: Bool) -> Value:
    counted = sorted({axis_of(axis, x.rank) for axis in axes}) if x.rank else []
    result = reducer(b, x, counted)
    return result if keep_dims else squeezed(b, result, counted)


for op, reducer, dtypes in (
    ("SUM", _sum, NUMBERS),
    ("MEAN", _mean, NUMBERS),
    ("REDUCE_PROD", _product, NUMBERS),
    ("REDUCE_MAX", _plain("max"), NUMBERS),
    ("REDUCE_MIN", _plain("min"), NUMBERS),
    ("REDUCE_ANY", _plain("max"), (BOOL,)),
    ("REDUCE_ALL", _plain("min"), (BOOL,)),
):
    converts(op, takes=dtypes, options=27)(partial(_reduce, reducer))


def _arg(kind: str, b: OperatorBuilder, x: Tensor, axis: int) -> Value:
    numbers = b.convert(x.value, U8 if x.dtype is BOOL else x.dtype)
    return squeezed(b, b.arg_reduce(numbers, kind=kind, axis=axis, to=b.out.dtype), [axis])


converts("ARG_MAX")(partial(_arg, "max"))
converts("ARG_MIN")(partial(_arg, "min"))


@converts("CUMSUM", takes=(*FLOATS, *INDICES), options=102)
def cumsum(b: OperatorBuilder, x: Tensor, axis: int, *, exclusive: Bool, reverse: Bool) -> Value:
    return running_sum(b, x.value, axis, exclusive, reverse)


@converts("TOPK_V2", takes=NUMBERS)
def top_k(b: OperatorBuilder, x: Tensor, k: int) -> list[Value]:
    ordered = b.emit("sort", [x.value], {"descending": True}).results
    return [
        b.convert(sliced(b, result, -1, 0, k), out.dtype) for result, out in zip(ordered, b.outs, strict=True)
    ]


@converts("L2_NORMALIZATION", takes=(*FLOATS, *BYTES), options=12)
def l2_normalization(b: OperatorBuilder, x: Tensor, *, fused_activation_function: Fused) -> Value:
    require(fused_activation_function is Activation.NONE, "it cannot fuse an activation")
    values = x.value if x.dtype.is_float else centred(b, x)
    squares = b.reduce(b.mul(values, values), kind="sum", axis=-1)
    if x.dtype.is_float:
        return b.div(values, b.max(b.sqrt(squares), 1e-6))
    require(b.out.scale == 1 / 128, "its output must span -1 to 1")
    multiplier, shift = fixed_point.inverse_root(b, squares)
    if x.dtype is I8:
        return requantised_by(b, values, multiplier, b.cast(b.sub(shift, 7), to=I8), b.out, "double")
    return requantised_by(b, b.mul(values, 128), multiplier, b.cast(shift, to=I8), b.out, "double")


@converts("LOCAL_RESPONSE_NORMALIZATION", takes=FLOATS, options=13)
def local_response_normalization(
    b: OperatorBuilder, x: Tensor, *, radius: Int32, bias: Float32, alpha: Float32, beta: Float32
) -> Value:
    """As in the reference kernel, a window leaves out the channel that lies `radius` after its centre."""
    window = {"size": 2 * radius, "scale": alpha, "bias": bias, "power": beta}
    return flipped(b, b.local_response_norm(flipped(b, x.value, -1), axis=-1, **window), -1)
