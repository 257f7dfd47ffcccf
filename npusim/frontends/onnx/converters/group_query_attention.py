"""ONNX Runtime's GroupQueryAttention, which also rotates its inputs and keeps their cache."""

from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.attention import (
    additive_mask,
    after_past,
    attend,
    merge_heads,
    per_batch,
    rotated,
    split_heads,
    visible_keys,
)
from npusim.frontends.onnx.converters.indexing import scatter_nd
from npusim.frontends.onnx.registry import converts
from npusim.ir import I64, Value, require
from npusim.ops.elements import places
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import broadcast, joined, padded, split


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


def _positions(b: NodeBuilder, tokens: int, first: Value | int) -> Value:
    start = reshaped(b, first, (first.type.size, 1)) if isinstance(first, Value) else first
    return b.add(b.iota(size=tokens, to=I64), start)


def _resident(seen: int, capacity: int, window: int) -> int:
    """How many of the latest tokens a windowed cache holds. When it is full it drops all but a window."""
    dropped = capacity - window + 1
    return seen if seen <= capacity else capacity - (capacity - seen) % dropped


# The epsilons belong to norms whose weights are refused as inputs.
@converts(
    "com.microsoft.GroupQueryAttention", ignores=["q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"]
)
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
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    sliding_window_cache: bool = False,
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
    total, held, window = (
        total_sequence_length,
        past_key.shape[2] if past_key else 0,
        max(local_window_size, 0),
    )
    evicts = sliding_window_cache and total > held
    require(
        not evicts or (batch == 1 and bias is None and 0 < window <= held),
        "a windowed cache that overflows needs a batch of 1, no bias, and room for a window",
    )
    first = total - tokens if evicts else _first_position(b, seqlens_k, tokens, total)
    if do_rotary:
        require(cos and sin, "do_rotary needs cos_cache and sin_cache")
        assert cos and sin
        if positions is None:
            positions = _positions(b, tokens, first)
        elif tokens == total:  # in a first prompt only the first entry counts
            positions = _positions(
                b, tokens, sliced(b, reshaped(b, positions, (positions.type.size,)), 0, 0, 1)
            )
        q, k = (rotated(b, x, cos, sin, positions, rotary_interleaved) for x in (q, k))

    capacity = max(total, held)
    if evicts:  # from here on, places count from the oldest token in the cache
        first = _resident(total - tokens, held, window)
        capacity = first + tokens
    present = [_cache(b, past, new, first, capacity) for past, new in ((past_key, k), (past_value, v))]
    keys = first + tokens if isinstance(first, int) else total
    k, v = (x if keys == capacity else sliced(b, x, 2, 0, keys) for x in present)
    bias = bias and padded(b, bias, 3, 0, min(keys - bias.shape[3], 0))
    if isinstance(first, int):
        y = attend(b, q, k, v, bias, scale or None, first=first, causal=True, window=window, softcap=softcap)
    else:
        mask = additive_mask(b, bias, visible_keys(b, tokens, keys, first, window - 1, 0), q.dtype)
        y = attend(b, q, k, v, mask, scale or None, softcap=softcap)
    if evicts:
        kept = _resident(total, held, window)
        present = [padded(b, x, 2, kept - capacity, held - kept) for x in present]
    return [merge_heads(b, y), *present]
