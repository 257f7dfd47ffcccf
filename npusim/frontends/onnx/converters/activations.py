"""Activation functions. Those that are not one op of the IR compute in f32 and round once."""

from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus, times
from npusim.frontends.onnx.registry import converts
from npusim.ir import Value, require
from npusim.ops.idioms import log1p, reshaped, widened
from npusim.ops.layout import as_matrix, axis_of


def normalising(b: NodeBuilder, kind: str, x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13 these ops work on all axes from `axis` on, taken together."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, max(x.rank, 1))
    if opset >= 13 or axis >= x.rank - 1:
        return b.op(kind, x, axis=axis)
    return reshaped(b, b.op(kind, as_matrix(b, x, axis), axis=1), x.shape)


@converts("Softmax")
def softmax(b: NodeBuilder, x: Value, *, axis: int | None = None) -> Value:
    return normalising(b, "softmax", x, axis, b.opset)


@converts("LogSoftmax")
def log_softmax(b: NodeBuilder, x: Value, *, axis: int | None = None) -> Value:
    return normalising(b, "log_softmax", x, axis, b.opset)


@converts("Gelu", "com.microsoft.Gelu")
def gelu(b: NodeBuilder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return b.gelu(x, approximate=approximate == "tanh")


@converts("com.microsoft.BiasGelu")
def bias_gelu(b: NodeBuilder, x: Value, bias: Value) -> Value:
    return b.gelu(plus(b, x, bias))


@converts("com.microsoft.FastGelu")
def fast_gelu(b: NodeBuilder, x: Value, bias: Value | None = None) -> Value:
    return b.gelu(plus(b, x, bias), approximate=True)


@converts("Swish")
def swish(b: NodeBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return b.silu(x)
    wide = widened(b, x)
    return b.convert(b.mul(wide, b.sigmoid(b.mul(wide, alpha))), x.dtype)


@converts("com.microsoft.QuickGelu")
def quick_gelu(b: NodeBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@converts("LeakyRelu")
def leaky_relu(b: NodeBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.leaky_relu(x, slope=alpha)


@converts("PRelu")
def prelu(b: NodeBuilder, x: Value, slope: Value) -> Value:
    scaled = b.mul(x, slope)
    require(scaled.shape == x.shape, f"the slope {slope.type} does not broadcast to {x.type}")
    return b.select(b.lt(x, 0), scaled, x)


def _exp_minus_one(b: NodeBuilder, x: Value) -> Value:
    """For `x <= 0`. Written with tanh, it keeps its precision near 0, where `exp(x) - 1` cancels."""
    half = b.tanh(b.mul(x, 0.5))
    return b.div(b.add(half, half), b.sub(1, half))


@converts("Elu")
def elu(b: NodeBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return selu(b, x, alpha=alpha, gamma=1.0)


@converts("Selu")
def selu(
    b: NodeBuilder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    wide = widened(b, x)
    below = times(b, _exp_minus_one(b, b.min(wide, 0)), alpha)
    return b.convert(times(b, b.select(b.lt(wide, 0), below, wide), gamma), x.dtype)


@converts("Celu")
def celu(b: NodeBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    wide = widened(b, x)
    scaled = b.div(b.min(wide, 0), alpha)
    below = _exp_minus_one(b, scaled) if alpha > 0 else b.sub(b.exp(scaled), 1)
    return b.convert(b.select(b.lt(wide, 0), times(b, below, alpha), wide), x.dtype)


@converts("HardSigmoid")
def hard_sigmoid(b: NodeBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.convert(b.min(b.max(b.add(b.mul(widened(b, x), alpha), beta), 0), 1), x.dtype)


@converts("HardSwish")
def hard_swish(b: NodeBuilder, x: Value) -> Value:
    wide = widened(b, x)
    return b.convert(b.mul(wide, hard_sigmoid(b, wide, alpha=1 / 6)), x.dtype)


@converts("Softplus")
def softplus(b: NodeBuilder, x: Value) -> Value:
    wide = widened(b, x)
    # Unlike log(1 + exp(x)), this cannot overflow.
    return b.convert(b.add(b.max(wide, 0), log1p(b, b.exp(b.neg(b.abs(wide))))), x.dtype)


@converts("Mish")
def mish(b: NodeBuilder, x: Value) -> Value:
    wide = widened(b, x)
    return b.convert(b.mul(wide, b.tanh(softplus(b, wide))), x.dtype)
