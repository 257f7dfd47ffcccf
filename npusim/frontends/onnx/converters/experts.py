"""ONNX Runtime's mixtures of experts."""

from collections.abc import Callable
from math import inf
from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.block_quantisation import INT8_ACTIVATIONS, packed_matrix
from npusim.frontends.onnx.registry import converts
from npusim.ir import Value, require
from npusim.ops.experts import clamped_swiglu, expert_linear, top_k, weighted_sum, with_slots
from npusim.ops.groupwise import piled
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.matmul import activation_format

Activation = Literal["relu", "gelu", "silu", "swiglu", "identity"]
Linear = tuple[Value, Value | None]  # every expert's weights, and their biases


def _mixture(
    b: NodeBuilder,
    x: Value,
    routing: tuple[Value, Value],
    linears: list[Linear],
    activation: Activation,
    fusion: int,
    gated: Callable[[Value, Value], Value],
    int8: bool = False,
) -> Value:
    """The third of the `linears`, if there is one, multiplies what the activation makes of the first."""
    weights, chosen = routing

    def project(rows: Value, linear: Linear) -> Value:
        rows = b.quantize(rows, format=activation_format(linear[0].type.format.group)) if int8 else rows
        return expert_linear(b, rows, linear[0], chosen, linear[1], x.dtype)

    rows = with_slots(b, x)
    inner, *up = (project(rows, linear) for linear in linears[::2])
    if activation == "swiglu":
        require(bool(up) != bool(fusion), "swiglu needs either swiglu_fusion or a third set of weights")
        size = inner.shape[-1] // 2
        halves = [(0, size, 2), (1, size, 2)] if fusion == 1 else [(0, size, 1), (size, size, 1)]
        inner = gated(inner, *up) if up else gated(*(sliced(b, inner, -1, *half) for half in halves))
    else:
        if activation != "identity":
            inner = b.gelu(inner, approximate=True) if activation == "gelu" else b.op(activation, inner)
        inner = b.mul(inner, *up) if up else inner
    return weighted_sum(b, project(inner, linears[1]), b.convert(weights, x.dtype))


def _routing(b: NodeBuilder, x: Value, logits: Value, k: int, normalise: bool) -> tuple[Value, Value]:
    logits = reshaped(b, logits, (*x.shape[:-1], logits.shape[-1]))
    best, chosen = top_k(b, logits if normalise else b.softmax(logits), k)
    return b.softmax(best) if normalise else best, chosen


@converts("com.microsoft.MoE")
def mixture_of_experts(
    b: NodeBuilder,
    x: Value,
    logits: Value,
    fc1: Value,
    bias1: Value | None,
    fc2: Value,
    bias2: Value | None = None,
    fc3: Value | None = None,
    bias3: Value | None = None,
    *,
    k: int = 1,
    activation_type: Activation = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: bool = False,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Value:
    """Weights are `[experts, outputs, inputs]`."""
    linears: list[Linear] = [(w, bias) for w, bias in ((fc1, bias1), (fc2, bias2), (fc3, bias3)) if w]
    return _mixture(
        b, x, _routing(b, x, logits, k, normalize_routing_weights), linears, activation_type, swiglu_fusion,
        lambda gate, up: clamped_swiglu(b, gate, up, activation_alpha, activation_beta, swiglu_limit),
    )  # fmt: skip


@converts("com.microsoft.QMoE")
def quantised_mixture_of_experts(
    b: NodeBuilder,
    x: Value,
    logits: Value,
    fc1: Value,
    scales1: Value,
    bias1: Value | None,
    fc2: Value,
    scales2: Value,
    bias2: Value | None = None,
    fc3: Value | None = None,
    scales3: Value | None = None,
    bias3: Value | None = None,
    zeros1: Value | None = None,
    zeros2: Value | None = None,
    zeros3: Value | None = None,
    *,
    k: int = 1,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc2_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc3_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    block_size: int = 0,
    quant_type: Literal["int"] = "int",
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weights_prepacked: Literal[-1, 0] = -1,
    activation_type: Activation = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: bool = False,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Value:
    """Integer codes in the CPU's layout, with zero points only in blocks."""

    def stack(codes: Value, scales: Value | None, zeros: Value | None, own_bits: int) -> Value:
        require(scales and codes.rank == 3, "each set of weights needs three axes, and its scales")
        assert scales
        (experts, n, octets), bits = codes.shape, own_bits or expert_weight_bits
        require(block_size or not zeros, "zero points are supported only with a block_size")
        length = octets * 8 // bits
        flat = b.recipe(
            packed_matrix(b, (experts * n, length), bits, block_size or None, codes, scales, zeros), "codes"
        )
        parts = [flat.crop((range(first, first + n), range(length))) for first in range(0, experts * n, n)]
        return b.constant(piled(parts), codes.name)

    given = (fc1, scales1, zeros1, bias1), (fc2, scales2, zeros2, bias2), (fc3, scales3, zeros3, bias3)
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    linears = [
        (stack(w, scales, zeros, bits), bias) for (w, scales, zeros, bias), bits in zip(given, widths) if w
    ]
    return _mixture(
        b, x, _routing(b, x, logits, k, normalize_routing_weights), linears, activation_type, swiglu_fusion,
        lambda gate, up: clamped_swiglu(b, gate, up, activation_alpha, activation_beta, swiglu_limit),
        int8=accuracy_level == INT8_ACTIVATIONS,
    )  # fmt: skip
