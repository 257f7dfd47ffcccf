"""Activation functions that have attributes."""

from collections.abc import Callable
from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import Value
from npusim.ops.elements import places
from npusim.ops.idioms import reshaped
from npusim.ops.layout import as_matrix, axis_of


def normalising(b: NodeBuilder, apply: Callable[..., Value], x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13 these ops work on all axes from `axis` on, taken together."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, max(x.rank, 1))
    if opset >= 13 or axis >= x.rank - 1:
        return apply(x, axis=axis)
    return reshaped(b, apply(as_matrix(b, x, axis), axis=1), x.shape)


@converts("Softmax")
def softmax(b: NodeBuilder, x: Value, *, axis: int | None = None) -> Value:
    return normalising(b, b.softmax, x, axis, b.opset)


@converts("LogSoftmax")
def log_softmax(b: NodeBuilder, x: Value, *, axis: int | None = None) -> Value:
    return normalising(b, b.log_softmax, x, axis, b.opset)


@converts("Hardmax")
def hardmax(b: NodeBuilder, x: Value, *, axis: int | None = None) -> Value:
    def marked(x: Value, axis: int) -> Value:
        return b.cast(b.eq(b.arg_reduce(x, kind="max", axis=axis), places(b, x.shape, axis)), to=x.dtype)

    return normalising(b, marked, x, axis, b.opset)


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
    return b.silu(x) if alpha == 1 else b.swish(x, alpha=alpha)


@converts("com.microsoft.QuickGelu")
def quick_gelu(b: NodeBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@converts("LeakyRelu")
def leaky_relu(b: NodeBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.leaky_relu(x, slope=alpha)


@converts("Elu")
def elu(b: NodeBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.elu(x, alpha=alpha)


@converts("Selu")
def selu(
    b: NodeBuilder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return b.elu(x, alpha=alpha, gamma=gamma)


@converts("Celu")
def celu(b: NodeBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.celu(x, alpha=alpha)


@converts("HardSigmoid")
def hard_sigmoid(b: NodeBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.hard_sigmoid(x, alpha=alpha, beta=beta)
