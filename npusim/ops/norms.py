"""Composites that reduce along axes. Half types widen to `acc` once and narrow once."""

from math import inf

from npusim.ir import F32, Axes, Axis, Builder, DType, Value, require
from npusim.ops.declare import composite, composite_with
from npusim.ops.idioms import averaged, log1p, reduced, widened


@composite_with(widens=True)
def mean(b: Builder, x: Value, *, axes: Axes, acc: DType = F32) -> Value:
    """The mean over `axes`, each kept as size 1."""
    return b.convert(averaged(b, widened(b, x, acc), axes, acc), x.dtype)


def _below_maximum(b: Builder, x: Value, axis: int, acc: DType) -> Value:
    wide = widened(b, x, acc)
    return b.sub(wide, reduced(b, wide, "max", [axis]))


@composite_with(widens=True)
def softmax(b: Builder, x: Value, *, axis: Axis = -1, acc: DType = F32) -> Value:
    """`exp(x)` over its sum along `axis`. A row that is all -inf gives NaN."""
    weights = b.exp(_below_maximum(b, x, axis, acc))
    return b.convert(b.mul(weights, b.div(1, reduced(b, weights, "sum", [axis], acc))), x.dtype)


@composite_with(widens=True)
def log_softmax(b: Builder, x: Value, *, axis: Axis = -1, acc: DType = F32) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _below_maximum(b, x, axis, acc)
    # The maximum adds exactly 1 to the sum. Left out, it cannot round the small terms away.
    top = b.eq(shifted, 0)
    others = reduced(b, b.select(top, 0, b.exp(shifted)), "sum", [axis], acc)
    ties = b.sub(reduced(b, b.cast(top, to=shifted.dtype), "sum", [axis], acc), 1)
    return b.convert(b.sub(shifted, log1p(b, b.add(others, ties))), x.dtype)


def _normalised(
    b: Builder, x: Value, gamma: Value | None, beta: Value | None, axes: Axes, epsilon: float, acc: DType
) -> Value:
    """`x` over its root mean square, then scaled and shifted."""
    spread = b.sqrt(b.add(averaged(b, b.mul(x, x), axes, acc), epsilon))
    y = b.mul(x, b.div(1, spread))
    for kind, parameter in (("mul", gamma), ("add", beta)):
        if parameter is not None:
            require(parameter.type.is_float, "expected a float gamma and beta")
            y = b.op(kind, y, b.convert(parameter, x.dtype))
    require(y.shape == x.shape, "gamma and beta must broadcast to the shape of x")
    return y


@composite_with(norm=True, widens=True, wide=("gamma", "beta"))
def layer_norm(
    b: Builder,
    x: Value,
    gamma: Value | None = None,
    beta: Value | None = None,
    *,
    axes: Axes = (-1,),
    epsilon: float = 1e-5,
    acc: DType = F32,
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta` over `axes`. `gamma` and `beta` broadcast
    against `x` and may have another float type."""
    wide = widened(b, x, acc)
    centred = b.sub(wide, averaged(b, wide, axes, acc))
    return b.convert(_normalised(b, centred, gamma, beta, axes, epsilon, acc), x.dtype)


@composite_with(norm=True, widens=True, wide=("gamma",))
def rms_norm(
    b: Builder,
    x: Value,
    gamma: Value | None = None,
    *,
    axes: Axes = (-1,),
    epsilon: float = 1e-5,
    acc: DType = F32,
) -> Value:
    """`x / sqrt(mean(x * x) + epsilon) * gamma` over `axes`."""
    return b.convert(_normalised(b, widened(b, x, acc), gamma, None, axes, epsilon, acc), x.dtype)


@composite_with(expands="always")
def batch_norm(
    b: Builder, x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta` as one factor and one shift, in f32. The parameters
    broadcast against `x`."""
    factor = b.div(widened(b, gamma), b.sqrt(b.add(widened(b, variance), epsilon)))
    shift = b.sub(widened(b, beta), b.mul(widened(b, mean), factor))
    y = b.add(b.mul(widened(b, x), factor), shift)
    require(y.shape == x.shape, "the parameters must broadcast to the shape of x")
    return b.convert(y, x.dtype)


@composite
def log_sum_exp(b: Builder, x: Value, *, axes: Axes) -> Value:
    """`log(sum(exp(x)))` over `axes`, each kept as size 1, without overflow."""
    wide = widened(b, x)
    peak = reduced(b, wide, "max", axes)
    level = b.select(b.eq(b.abs(peak), inf), 0, peak)
    return b.convert(b.add(b.log(reduced(b, b.exp(b.sub(wide, level)), "sum", axes)), level), x.dtype)


@composite
def lp_normalize(b: Builder, x: Value, *, axis: Axis = -1, p: int = 2) -> Value:
    """`x` over its 1-norm or 2-norm along `axis`, or 0 where that norm is."""
    require(p in (1, 2), "p must be 1 or 2")
    wide = widened(b, x)
    total = reduced(b, b.abs(wide) if p == 1 else b.mul(wide, wide), "sum", [axis])
    return b.convert(b.select(b.eq(total, 0), 0, b.div(wide, total if p == 1 else b.sqrt(total))), x.dtype)
