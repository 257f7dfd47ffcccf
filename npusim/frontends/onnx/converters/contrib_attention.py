"""ONNX Runtime's attention ops."""

from typing import Literal, TypedDict, Unpack

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.attention import (
    additive_mask,
    after_past,
    attend,
    merge_heads,
    per_batch,
    rotary_embedding,
    rotated,
    split_heads,
    visible_keys,
)
from npusim.frontends.onnx.converters.common import as_scalar, broadcast, joined, padded, plus, split
from npusim.frontends.onnx.converters.indexing import scatter_nd
from npusim.frontends.onnx.converters.linear_quantisation import matmul_integer_to_float
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import I64, Value, require
from npusim.ops.elements import places
from npusim.ops.idioms import reshaped, sliced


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


@converts("com.microsoft.Attention")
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


def _cache(b: NodeBuilder, past: Value | None, new: Value, first: Value | int, capacity: int) -> Value:
    """The first entries of the past, then the new ones, then zeros."""
    if isinstance(first, int):
        require(first <= (past.shape[2] if past else 0), f"the past must hold {first} tokens")
        present = after_past(b, sliced(b, past, 2, 0, first) if past and first else None, new)
        return padded(b, present, 2, 0, capacity - present.shape[2])
    require(past, "it needs a past, since total_sequence_length exceeds its own tokens")
    assert past
    held = padded(b, past, 2, 0, capacity - past.shape[2])
    kept = b.select(b.lt(places(b, held.shape, 2), first), held, 0)
    tokens = (*new.shape[:3], 1)
    coordinates = [places(b, tokens, 0), places(b, tokens, 1), b.add(places(b, tokens, 2), first)]
    return scatter_nd(b, kept, joined(b, [broadcast(b, part, tokens) for part in coordinates], 3), new)


def _first_position(b: NodeBuilder, last: Value, tokens: int, total: int) -> Value | int:
    """Where the new tokens start: a number if that is known and the same for the whole batch."""
    if tokens == total:  # a first prompt, in which padding follows the valid tokens
        return 0
    if (known := last.small()) is not None and known.min() == known.max():
        return int(known.max()) + 1 - tokens
    return b.add(per_batch(b, last), 1 - tokens)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    b: NodeBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: int,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    causal: Literal[1] = 1,
    smooth_softmax: Literal[-1, 0] = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
) -> list[Value]:
    """Causal, with a float cache. No head sinks, and no norms or padded chunks inside the op."""
    if key is None or value is None:
        packed = split_heads(b, query, num_heads + 2 * kv_num_heads)
        q, k, v = split(b, packed, 1, (num_heads, kv_num_heads, kv_num_heads))
    else:
        q, k, v = split_heads(b, query, num_heads), *(split_heads(b, x, kv_num_heads) for x in (key, value))
    batch, tokens = q.shape[0], q.shape[2]
    require(k.shape[2] == tokens <= total_sequence_length, "queries, keys and total_sequence_length disagree")
    require(local_window_size != 0, "local_window_size must be positive, or -1")
    first = _first_position(b, seqlens_k, tokens, total_sequence_length)
    if do_rotary:
        require(cos and sin, "do_rotary needs cos_cache and sin_cache")
        assert cos and sin
        if positions is None or tokens == total_sequence_length:
            # In a first prompt, only the first entry of position_ids counts.
            start = (
                as_scalar(b, sliced(b, reshaped(b, positions, (positions.type.size,)), 0, 0, 1))
                if positions
                else first
            )
            start = reshaped(b, start, (batch, 1)) if isinstance(start, Value) and start.rank else start
            positions = b.add(b.iota(size=tokens, to=I64), start)
        q, k = (rotated(b, x, cos, sin, positions, rotary_interleaved) for x in (q, k))

    capacity = max(total_sequence_length, past_key.shape[2] if past_key else 0)
    present = [_cache(b, past, new, first, capacity) for past, new in ((past_key, k), (past_value, v))]
    keys = first + tokens if isinstance(first, int) else total_sequence_length
    k, v = (x if keys == capacity else sliced(b, x, 2, 0, keys) for x in present)
    bias = bias and padded(b, bias, 3, 0, min(keys - bias.shape[3], 0))
    window = max(local_window_size, 0)
    if isinstance(first, int):
        y = attend(b, q, k, v, bias, scale or None, first=first, causal=True, window=window, softcap=softcap)
    else:
        mask = additive_mask(b, bias, visible_keys(b, tokens, keys, first, window - 1, 0), q.dtype)
        y = attend(b, q, k, v, mask, scale or None, softcap=softcap)
    return [merge_heads(b, y), *present]
