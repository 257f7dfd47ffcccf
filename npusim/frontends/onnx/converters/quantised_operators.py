"""Integer convolutions, and the ops of ONNX Runtime's QOperator format, which take and give codes."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters import activations, norms, reductions, windows
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.converters.linear_quantisation import matmul_integer, product_scale, requantised
from npusim.frontends.onnx.converters.windows import Window
from npusim.frontends.onnx.registry import converts
from npusim.ir import DType, Value, require
from npusim.ops.folding import is_zero
from npusim.ops.idioms import times
from npusim.ops.layout import along, as_scalar, joined, transposed


def _decoded(b: NodeBuilder, x: Value, scale: Value, zero: Value | None) -> Value:
    return b.dequantize_linear(x, *(as_scalar(b, parameter) for parameter in (scale, zero) if parameter))


def _encoded(b: NodeBuilder, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return b.quantize_linear(x, as_scalar(b, scale), as_scalar(b, zero or b.scalar(0, dtype)))


def _in_layout(b: NodeBuilder, x: Value, channels_last: bool, apply: Callable[[Value], Value]) -> Value:
    """Applies an op that wants channels first."""
    if not channels_last:
        return apply(x)
    y = apply(transposed(b, x, (0, x.rank - 1, *range(1, x.rank - 1))))
    return transposed(b, y, (0, *range(2, x.rank), 1))


@converts("ConvInteger")
def conv_integer(
    b: NodeBuilder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **window: Unpack[Window],
) -> Value:
    """One to three spatial axes."""
    zeros = [as_scalar(b, x_zero or b.scalar(0, x.dtype))]
    # A zero point of the weights costs a second convolution.
    if w_zero is not None and not is_zero(w_zero):
        zeros.append(w_zero)
    return b.conv_integer(x, w, *zeros, **windows.conv_attributes(x, w, group, window))


@converts("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    channels_last: bool = False,
    **window: Unpack[Window],
) -> Value:
    """One to three spatial axes."""
    require(
        w_scale.type.size in (1, w.shape[0]), f"the scale {w_scale.type} does not fit the weights {w.type}"
    )

    def apply(codes: Value) -> Value:
        sums = windows.with_bias(b, conv_integer(b, codes, w, x_zero, w_zero, group=group, **window), bias)
        sums_scale = product_scale(b, as_scalar(b, x_scale), along(b, w_scale, 1, x.rank))
        return requantised(b, sums, sums_scale, as_scalar(b, scale), as_scalar(b, zero))

    return _in_layout(b, b.coded(x, x_scale, x_zero), channels_last, apply)


@converts("com.microsoft.QGemm")
def qgemm(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    b.coded(x, x_scale, x_zero)
    x, w = (transposed(b, matrix, (1, 0) if swap else (0, 1)) for matrix, swap in ((x, transA), (w, transB)))
    sums = plus(b, matmul_integer(b, x, w, as_scalar(b, x_zero), w_zero), bias)
    sums_scale = product_scale(b, times(b, as_scalar(b, x_scale), alpha), w_scale)
    if scale is None:
        return b.rescale(sums, sums_scale)
    return requantised(b, sums, sums_scale, as_scalar(b, scale), as_scalar(b, zero or b.scalar(0, x.dtype)))


def _binary(
    kind: str,
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    result = b.op(kind, _decoded(b, x, x_scale, x_zero), _decoded(b, y, y_scale, y_zero))
    return _encoded(b, result, scale, zero, x.dtype)


converts("com.microsoft.QLinearAdd")(partial(_binary, "add"))
converts("com.microsoft.QLinearMul")(partial(_binary, "mul"))


@converts("com.microsoft.QLinearWhere")
def qlinear_where(
    b: NodeBuilder,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = b.select(condition, _decoded(b, x, x_scale, x_zero), _decoded(b, y, y_scale, y_zero))
    return _encoded(b, chosen, scale, zero, x.dtype)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(b: NodeBuilder, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [_decoded(b, *triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return joined(b, [_encoded(b, part, scale, zero, zero.dtype) for part in parts], axis)


@converts("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(
    b: NodeBuilder, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return _encoded(b, b.sigmoid(_decoded(b, x, x_scale, x_zero)), scale, zero, x.dtype)


@converts("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _encoded(b, b.leaky_relu(_decoded(b, x, x_scale, x_zero), slope=alpha), scale, zero, x.dtype)


@converts("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    y = activations.normalising(b, b.softmax, _decoded(b, x, x_scale, x_zero), axis, opset)
    return _encoded(b, y, scale, zero, x.dtype)


@converts("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: bool = False,
) -> Value:
    y = _in_layout(
        b, _decoded(b, x, x_scale, x_zero), channels_last, partial(reductions.global_average_pool, b)
    )
    return _encoded(b, y, scale, zero, x.dtype)


@converts("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    b: NodeBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: bool = False,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[Window],
) -> Value:
    pool = partial(
        windows.average_pool, b, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window
    )
    return _encoded(
        b, _in_layout(b, _decoded(b, x, x_scale, x_zero), channels_last, pool), scale, zero, x.dtype
    )


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(b: NodeBuilder, x: Value, *, ceil_mode: bool = False, **window: Unpack[Window]) -> Value:
    return _in_layout(b, x, True, lambda codes: windows.max_pool(b, codes, ceil_mode=ceil_mode, **window)[0])


@converts("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    b: NodeBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    batch, length = ids.shape
    total = _decoded(b, b.gather(words, ids), word_scale, word_zero)
    total = plus(
        b, total, _decoded(b, b.gather(positions, b.iota(size=length)), position_scale, position_zero)
    )
    if segments and segment_ids and segment_scale:
        total = plus(b, total, _decoded(b, b.gather(segments, segment_ids), segment_scale, segment_zero))
    gamma, beta = _decoded(b, gamma, gamma_scale, gamma_zero), _decoded(b, beta, beta_scale, beta_zero)
    return [b.layer_norm(total, gamma, beta, epsilon=epsilon), norms.mask_lengths(b, mask, batch)]
