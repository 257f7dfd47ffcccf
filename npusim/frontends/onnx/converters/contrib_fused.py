"""Convolutions and products into which ONNX Runtime has fused an activation."""

from typing import Literal, Unpack

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.converters.products import gemm
from npusim.frontends.onnx.converters.windows import Window, conv
from npusim.frontends.onnx.registry import CONVERTERS, Floats, converts
from npusim.ir import Value, require

Activation = Literal[
    "", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip", "Elu", "Selu", "Softplus"
]

# The attributes of an activation, in the order of FusedConv's activation_params.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


def _activated(b: NodeBuilder, x: Value, activation: Activation, parameters: dict[str, float]) -> Value:
    if not activation:
        return x
    converter = CONVERTERS["", activation]
    require(
        set(parameters) <= set(converter.attributes), f"{activation} does not take {', '.join(parameters)}"
    )
    y: Value = converter.function(b, x, **parameters)
    return y


@converts("com.microsoft.FusedConv")
def fused_conv(
    b: NodeBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    group: int = 1,
    **window: Unpack[Window],
) -> Value:
    y = plus(b, conv(b, x, w, bias, group=group, **window), residual)
    return _activated(
        b, y, activation, dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=True))
    )


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    b: NodeBuilder,
    x: Value,
    w: Value,
    addend: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(b, x, w, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(b, y, activation, {name: value for name, value in given.items() if value is not None})
