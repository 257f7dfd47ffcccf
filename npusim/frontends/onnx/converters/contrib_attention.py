"""ONNX Runtime's multi-head attention and rotary embedding."""

from typing import Literal, TypedDict, Unpack

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.attention import (
    after_past,
    attend,
    merge_heads,
    per_batch,
    rotary_embedding,
    split_heads,
)
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.converters.linear_quantisation import matmul_integer_to_float
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import I64, Value, require
from npusim.ops.idioms import reshaped
from npusim.ops.layout import as_scalar, joined, split


class Heads(TypedDict, total=False):
    num_heads: int
    scale: float
    unidirectional: bool
    mask_filter_value: float


def _kept_keys(b: NodeBuilder, mask: Value, batch: int, keys: int) -> Value:
    """A padding mask, in any of its forms, as booleans that broadcast against scores."""
    if mask.rank in (2, 3):
        return reshaped(b, b.lt(0, mask), (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    require(mask.shape in ((batch,), (2 * batch,)), f"a mask of type {mask.type} is not supported")
    ends, *starts = (per_batch(b, part) for part in split(b, mask, 0, [batch] * (mask.shape[0] // batch)))
    at = b.iota(size=keys, to=I64)
    return b.op("and", b.lt(at, ends), b.le(starts[0], at)) if starts else b.lt(at, ends)


def _multi_head(
    b: NodeBuilder,
    projections: list[Value],
    past: tuple[Value | None, Value | None],
    mask: Value | None,
    bias: Value | None,
    heads: Heads,
) -> list[Value]:
    """The output, and the keys and values with their past."""
    q, k, v = (split_heads(b, x, heads.get("num_heads")) for x in projections)
    k, v = after_past(b, past[0], k), after_past(b, past[1], v)
    if mask is not None:
        kept = _kept_keys(b, mask, q.shape[0], k.shape[2])
        penalty = b.select(
            kept, 0, b.scalar(max(heads.get("mask_filter_value", -1e4), q.dtype.range[0]), q.dtype)
        )
        bias = b.add(bias, penalty) if bias else penalty
    # With one query ONNX Runtime hides nothing, even where there is no past.
    causal = heads.get("unidirectional", False) and q.shape[2] > 1
    first = past[0].shape[2] if past[0] else 0
    require(
        not causal or first + q.shape[2] == k.shape[2], "unidirectional needs as many new keys as queries"
    )
    return [
        merge_heads(b, attend(b, q, k, v, bias, heads.get("scale") or None, first=first, causal=causal)),
        k,
        v,
    ]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: NodeBuilder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    **heads: Unpack[Heads],
) -> list[Value]:
    """With separate query, key and value, and a cache that grows."""
    projections = [query, key, value]
    if bias is not None:
        # Keys and values that come split into heads already hold their bias.
        sizes = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in projections]
        parts = split(b, bias, 0, sizes)
        projections = [plus(b, x, part) if x.rank == 3 else x for x, part in zip(projections, parts)]
    return _multi_head(b, projections, (past_key, past_value), mask, attention_bias, heads)


def _packed(
    b: NodeBuilder,
    qkv: Value,
    sizes: Ints,
    past: Value | None,
    mask: Value | None,
    bias: Value | None,
    heads: Heads,
) -> list[Value]:
    """Attention whose projections are one tensor, as are its past keys and values."""
    projections = split(b, qkv, 2, sizes or [qkv.shape[2] // 3] * 3)
    key, value = [reshaped(b, x, x.shape[1:]) for x in split(b, past, 0, (1, 1))] if past else (None, None)
    y, *present = _multi_head(b, projections, (key, value), mask, bias, heads)
    return [y, joined(b, [reshaped(b, x, (1, *x.shape)) for x in present], 0)] if b.wants(1) else [y]


@converts("com.microsoft.Attention", ignores=["rotary_embedding_dim"])
def packed_attention(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **heads: Unpack[Heads],
) -> list[Value]:
    """Without rotation, and with a cache that grows."""
    return _packed(
        b, plus(b, b.matmul(x, weights), bias), qkv_hidden_sizes, past, mask, attention_bias, heads
    )


@converts("com.microsoft.QAttention")
def quantised_attention(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **heads: Unpack[Heads],
) -> list[Value]:
    """Without rotation, and with a cache that grows."""
    qkv = matmul_integer_to_float(b, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _packed(b, qkv, (), past, mask, None, heads)


@converts("com.microsoft.RotaryEmbedding")
def contrib_rotary_embedding(
    b: NodeBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Value:
    require(scale == 1, "a scale other than 1 is not supported")
    if positions.type.size == 1:  # that of the first token
        positions = b.add(b.iota(size=x.shape[-2], to=positions.dtype), as_scalar(b, positions))
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return rotary_embedding(
        b,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
