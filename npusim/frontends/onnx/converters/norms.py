"""Normalisation. Statistics are always taken in f32, whatever `stash_type` allows."""

from math import prod
from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import F32, I32, DType, Value, require
from npusim.ops.idioms import reshaped, widened
from npusim.ops.layout import along, axis_of, broadcast


def _from(axis: int, x: Value) -> range:
    return range(axis_of(axis, x.rank), x.rank)


def _inverse_rms(b: NodeBuilder, x: Value, axes: range, epsilon: float) -> Value:
    return b.div(1, b.sqrt(b.add(b.mean(b.mul(x, x), axes=axes), epsilon)))


@converts("LayerNormalization")
def layer_norm(
    b: NodeBuilder,
    x: Value,
    gamma: Value,
    beta: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType | None = None,
) -> list[Value]:
    axes = _from(axis, x)
    results = [b.layer_norm(*filter(None, (x, gamma, beta)), axes=axes, epsilon=epsilon)]
    if b.wants(1) or b.wants(2):
        wide = widened(b, x)
        mean = b.mean(wide, axes=axes)
        statistics = mean, _inverse_rms(b, b.sub(wide, mean), axes, epsilon)
        results += [b.convert(value, stash_type or F32) for value in statistics]
    return results


@converts("RMSNormalization", "SimplifiedLayerNormalization", ignores=["stash_type"])
def rms_norm(b: NodeBuilder, x: Value, gamma: Value, *, axis: int = -1, epsilon: float = 1e-5) -> list[Value]:
    axes = _from(axis, x)
    y = b.convert(b.rms_norm(x, gamma, axes=axes, epsilon=epsilon), gamma.dtype)
    return [y, _inverse_rms(b, widened(b, x), axes, epsilon)] if b.wants(1) else [y]


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    b: NodeBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    """Without the statistics that training uses."""
    total = plus(b, plus(b, x, bias), skip)
    return [b.layer_norm(*filter(None, (total, gamma, beta)), epsilon=epsilon), None, None, total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: NodeBuilder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    """Without the statistics that training uses."""
    total = plus(b, plus(b, x, bias), skip)
    return [b.rms_norm(total, gamma, epsilon=epsilon), None, None, total]


def mask_lengths(b: NodeBuilder, mask: Value | None, batch: int) -> Value:
    if mask is None:
        return broadcast(b, b.scalar(0, I32), (batch,))
    return reshaped(b, b.reduce(b.cast(b.eq(mask, 1), to=I32), kind="sum", axis=1), (batch,))


@converts("com.microsoft.EmbedLayerNormalization", ignores=["mask_index_type"])
def embed_layer_norm(
    b: NodeBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    batch, length = ids.shape
    total = plus(b, b.gather(words, ids), b.gather(positions, position_ids or b.iota(size=length)))
    if segments and segment_ids:
        total = plus(b, total, b.gather(segments, segment_ids))
    return [b.layer_norm(total, gamma, beta, epsilon=epsilon), mask_lengths(b, mask, batch), total]


@converts("BatchNormalization", ignores=["momentum"])
def batch_norm(
    b: NodeBuilder,
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    spatial: bool = True,
    training_mode: Literal[0] = 0,
) -> Value:
    """Inference only."""
    expected = (x.shape[1:2] or (1,)) if spatial else x.shape[1:]
    require(
        all(parameter.shape == expected for parameter in (gamma, beta, mean, variance)),
        f"scale, bias, mean and variance must have the shape {list(expected)}",
    )
    parameters = [gamma, beta, mean, variance]
    if spatial and x.rank > 2:
        parameters = [along(b, parameter, 1, x.rank) for parameter in parameters]
    return b.batch_norm(x, *parameters, epsilon=epsilon)


def _in_groups(b: NodeBuilder, x: Value, gamma: Value, beta: Value, groups: int, epsilon: float) -> Value:
    """Normalises each group of channels. `gamma` and `beta` have an entry for each channel or each group."""
    batch, channels, *space = x.shape
    require(groups > 0 and channels % groups == 0, f"{channels} channels do not divide into {groups} groups")
    require(
        gamma.shape == beta.shape and gamma.shape in ((channels,), (groups,)), "scale and bias do not fit"
    )
    size = channels // groups
    if gamma.shape == (groups,):
        rows = reshaped(b, x, (batch, groups, size * prod(space)))
        return reshaped(
            b, b.layer_norm(rows, along(b, gamma, 1, 3), along(b, beta, 1, 3), epsilon=epsilon), x.shape
        )
    parameters = [reshaped(b, parameter, (groups, size, 1)) for parameter in (gamma, beta)]
    blocks = reshaped(b, x, (batch, groups, size, prod(space)))
    return reshaped(b, b.layer_norm(blocks, *parameters, axes=(2, 3), epsilon=epsilon), x.shape)


@converts("InstanceNormalization")
def instance_norm(b: NodeBuilder, x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    return _in_groups(b, x, gamma, beta, x.shape[1], epsilon)


@converts("GroupNormalization", ignores=["stash_type"])
def group_norm(
    b: NodeBuilder, x: Value, gamma: Value, beta: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    return _in_groups(b, x, gamma, beta, num_groups, epsilon)


@converts("LpNormalization")
def lp_normalization(b: NodeBuilder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return b.lp_normalize(x, axis=axis, p=p)


@converts("LRN")
def local_response_norm(
    b: NodeBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return b.local_response_norm(x, size=size, scale=alpha / size, bias=bias, power=beta)
