"""The standard Attention and RotaryEmbedding, and the steps that every attention op shares."""

from functools import partial, reduce
from math import inf
from typing import Literal

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float, plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import BOOL, I64, DType, Value, require
from npusim.ops.elements import places
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import along, broadcast, joined, padded


def split_heads(b: NodeBuilder, x: Value, heads: int | None) -> Value:
    """`[batch, tokens, hidden]` as `[batch, heads, tokens, size]`. A tensor of that rank stays as it is."""
    if x.rank == 4:
        return x
    require(x.rank == 3, f"expected a tensor of rank 3 or 4, not {x.type}")
    require(
        heads and x.shape[2] % heads == 0, f"the last axis of {x.type} does not divide into {heads} heads"
    )
    assert heads
    return b.transpose(b.reshape(x, shape=(*x.shape[:2], heads, x.shape[2] // heads)), perm=(0, 2, 1, 3))


def merge_heads(b: NodeBuilder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.transpose(x, perm=(0, 2, 1, 3)), shape=(batch, tokens, heads * size))


def after_past(b: NodeBuilder, past: Value | None, new: Value) -> Value:
    return new if past is None else joined(b, [past, new], 2)


def per_batch(b: NodeBuilder, vector: Value) -> Value:
    """One integer for each batch entry, shaped to broadcast against scores."""
    return along(b, b.convert(vector, I64), 0, 4)


def visible_keys(b: NodeBuilder, queries: int, keys: int, first: Value, left: int, right: int) -> list[Value]:
    """Conditions for a key to lie at most `left` before and `right` after its query; -1 means any distance.

    The first query stands at the key `first`.
    """
    ahead = b.sub(b.iota(size=keys, to=I64), b.add(places(b, (queries, keys), 0), first))
    return ([b.le(-left, ahead)] if left >= 0 else []) + ([b.le(ahead, right)] if right >= 0 else [])


def additive_mask(b: NodeBuilder, bias: Value | None, conditions: list[Value], dtype: DType) -> Value | None:
    """`bias` where all conditions hold, and -inf elsewhere."""
    if not conditions:
        return bias
    return b.select(reduce(partial(b.op, "and"), conditions), bias or b.scalar(0, dtype), -inf)


def attend(
    b: NodeBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    scale: float | None,
    *,
    first: int = 0,
    causal: bool = False,
    window: int = 0,
    softcap: float = 0.0,
) -> Value:
    """Attention in which the first query stands at the key `first`."""
    return b.attention(
        *filter(None, (q, k, v, mask)),
        scale=max(q.shape[3], 1) ** -0.5 if scale is None else scale,
        causal=causal,
        window=window,
        shift=first - (k.shape[2] - q.shape[2]) if causal or window else 0,
        softcap=softcap,
    )


def _scores(
    b: NodeBuilder, q: Value, k: Value, mask: Value | None, scale: float | None, softcap: float, stage: int
) -> Value:
    """What attention has computed after scaling (0), capping (1), masking (2) or the softmax (3)."""
    batch, groups, *rest = k.shape
    shared = broadcast(
        b, reshaped(b, k, (batch, groups, 1, *rest)), (batch, groups, q.shape[1] // groups, *rest)
    )
    keys = as_float(b, reshaped(b, shared, (batch, q.shape[1], *rest)))
    scores = b.mul(
        b.matmul(as_float(b, q), keys, transpose_b=True),
        max(q.shape[3], 1) ** -0.5 if scale is None else scale,
    )
    if stage >= 1 and softcap:
        scores = b.mul(b.tanh(b.div(scores, softcap)), softcap)
    if stage >= 2:
        scores = plus(b, scores, mask and as_float(b, mask))
    if stage == 3:
        scores = b.select(b.eq(b.reduce(scores, kind="max", axis=-1), -inf), 0, b.softmax(scores))
    return b.convert(scores, q.dtype)


@converts("Attention", ignores=["softmax_precision"])
def attention(
    b: NodeBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
) -> list[Value | None]:
    """Computes in float32, whatever `softmax_precision` says."""
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(not (past_key and lengths), "nonpad_kv_seqlen cannot be given with a past")
    q, softcap = split_heads(b, query, q_num_heads), max(softcap, 0)
    k = after_past(b, past_key, split_heads(b, key, kv_num_heads))
    v = after_past(b, past_value, split_heads(b, value, kv_num_heads))
    queries, keys, past = q.shape[2], k.shape[2], past_key.shape[2] if past_key else 0

    bias, conditions = None, []
    if mask is not None:
        missing = keys - mask.shape[-1] if mask.rank else 0
        require(missing >= 0, f"the mask {mask.type} is longer than the {keys} keys")
        if mask.dtype is BOOL:
            conditions.append(padded(b, mask, -1, 0, missing) if missing else mask)
        else:
            bias = mask if mask.type.is_float else as_float(b, mask)
            bias = padded(b, bias, -1, 0, missing, -inf) if missing else bias
    first = b.scalar(past, I64)
    if lengths is not None:
        first = b.sub(per_batch(b, lengths), queries)
        conditions.append(b.lt(b.iota(size=keys, to=I64), per_batch(b, lengths)))

    # Bounds that are the same for the whole batch are attributes, which a kernel can use to skip keys.
    left, right = left_window_size, 0 if is_causal else right_window_size
    by_attribute = lengths is None and right <= 0 and not b.wants(3)
    if not by_attribute and max(left, right) >= 0:
        conditions += visible_keys(b, queries, keys, first, left, right)
    mask = additive_mask(b, bias, conditions, q.dtype)
    causal, window = (right == 0, max(left + 1, 0)) if by_attribute else (False, 0)
    y = attend(b, q, k, v, mask, scale, first=past, causal=causal, window=window, softcap=softcap)
    scores = _scores(b, q, k, mask, scale, softcap, qk_matmul_output_mode) if b.wants(3) else None
    return [merge_heads(b, y) if query.rank == 3 else y, k, v, scores]


def rotated(
    b: NodeBuilder, x: Value, cos: Value, sin: Value, positions: Value | None, interleaved: bool
) -> Value:
    """Rotates `[batch, heads, tokens, size]`. The tables have a row for each position, or else for each token."""
    if positions is not None:
        require(cos.rank == 2, f"expected tables with a row for each position, not {cos.type}")
        cos, sin = b.gather(cos, positions), b.gather(sin, positions)
    if cos.rank == 3:
        cos, sin = (reshaped(b, table, (table.shape[0], 1, *table.shape[1:])) for table in (cos, sin))
    return b.rope(x, cos, sin, interleaved=interleaved)


@converts("RotaryEmbedding")
def rotary_embedding(
    b: NodeBuilder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(b, x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    require(cos.shape[-1] >= pairs, f"the tables need {pairs} columns, but are {cos.type}")
    if cos.shape[-1] > pairs:
        cos, sin = (sliced(b, table, -1, 0, pairs) for table in (cos, sin))
    y = rotated(b, heads, cos, sin, positions, interleaved)
    return merge_heads(b, y) if x.rank == 3 else y
