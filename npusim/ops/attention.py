"""Attention and rotary position embedding."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from npusim.ir import F32, Builder, DType, Op, Shape, TensorType, Value, require
from npusim.ops.bounds import Arithmetic
from npusim.ops.bounds.interval import Enclosure, as_bound
from npusim.ops.bounds.walk import decomposed
from npusim.ops.declare import composite, composite_with
from npusim.ops.idioms import size_of, sliced, widened
from npusim.ops.rules import broadcast_shapes, check_start, split_start
from npusim.ops.tiling.rules import TiledAxes, TilingRule, Window, aligned, derived
from npusim.ops.tiling.tiles import Placement


@composite
def rope(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotates pairs of the last axis: the two halves, or neighbours if `interleaved`. `cos` and `sin` have one
    entry for each pair and broadcast against the other axes. Elements past the pairs stay as they are."""
    require(x.rank and cos.rank and cos.shape == sin.shape, "expected cos and sin of one shape, with an axis")
    pairs, width = cos.shape[-1], x.shape[-1]
    require(2 * pairs <= width, f"{pairs} pairs do not fit a last axis of {width}")
    require(broadcast_shapes(x.shape[:-1], cos.shape[:-1]) == x.shape[:-1], "cos and sin must broadcast to x")
    wide, cos, sin = (widened(b, operand) for operand in (x, cos, sin))
    first = sliced(b, wide, -1, 0, pairs, 2 if interleaved else 1)
    second = sliced(b, wide, -1, 1, pairs, 2) if interleaved else sliced(b, wide, -1, pairs, pairs)
    parts = [b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(second, cos), b.mul(first, sin))]
    if interleaved:
        columns = [b.reshape(part, shape=(*part.shape, 1)) for part in parts]
        parts = [b.reshape(b.concat(*columns, axis=-1), shape=(*x.shape[:-1], 2 * pairs))]
    if 2 * pairs < width:
        parts.append(sliced(b, wide, -1, 2 * pairs, width - 2 * pairs))
    return b.convert(b.concat(*parts, axis=-1) if len(parts) > 1 else parts[0], x.dtype)


def _attention_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    (q, k), rest, (batch, heads, rows) = op.operands[:2], op.operands[3:], result[:3]
    shared, resumed = derived(heads, per=q.shape[1] // k.shape[1]), op.attrs["resume"]
    queries, keys = (batch, heads if shared else None, rows, None), (batch, shared, summed, None)
    masks = [aligned(mask, (*queries[:3], summed)) for mask in rest[: len(rest) - resumed]]
    return [queries, keys, keys, *masks, *[queries] * resumed]


def _tile_shift(op: Op, tile: Placement) -> dict[str, int]:
    return {"shift": op.attrs["shift"] + tile.beyond(op.operands[1], 2) - tile.beyond(op.result, 2)}


def _attention_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Sequence[Enclosure]:
    if not arithmetic.typed:
        return decomposed(op, operands, arithmetic)
    keys, acc = op.operands[1].shape[2], op.attrs["acc"]
    blocks = -(-keys // (op.attrs["key_block"] or keys or 1))
    arithmetic = replace(arithmetic, rescales=blocks + op.attrs["resume"])
    bound = as_bound(decomposed(op, operands, arithmetic)[0])
    if blocks < 2 or acc is F32:
        return [bound]
    # Until a later block raises the maximum, any weight may be 1, so a sum can overflow on the way.
    sizes = np.maximum.reduce([np.abs(end) for end in as_bound(operands[2]).ends]).sum(axis=2, keepdims=True)
    lost = sizes.max(axis=3, keepdims=True, initial=0) * (1 + arithmetic.growth(keys, acc)) > acc.range[1]
    return [bound.unless(np.repeat(lost, op.result.shape[1] // lost.shape[1], axis=1))]


def _attention_macs(op: Op, shapes: Sequence[Shape]) -> int:
    """Hidden keys count for nothing."""
    (batch, heads, queries, depth), (_, _, keys, size), window = shapes[1], shapes[3], op.attrs["window"]

    def before(offset: int) -> int:
        """The pairs of a query and a key that stands before that query's place plus `offset`."""
        first: int = keys - queries + op.attrs["shift"] + offset
        low, high = (min(max(bound, 0), keys) for bound in (first, first + queries))
        return (high - low) * (low + high - 1) // 2 + keys * min(max(first + queries - keys, 0), queries)

    pairs = (before(1) if op.attrs["causal"] else queries * keys) - (before(1 - window) if window else 0)
    return batch * heads * pairs * (depth + size)


@composite_with(
    bound=_attention_bound,
    tiling=TilingRule(
        _attention_axes,
        _tile_shift,
        summed=lambda op: (op.operands[1].shape[2], op.attrs["key_block"]) if op.attrs["key_block"] else None,
        names=lambda rank: ["b", "h", "m", "d"],
    ),
    macs=_attention_macs,
    wide=("mask",),
)
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    start: Value | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int = 0,
    shift: int = 0,
    softcap: float = 0.0,
    mask_floor: float | None = None,
    key_block: int = 0,
    acc: DType = F32,
    raw: bool = False,
    resume: bool = False,
) -> Value:
    """`softmax(q @ k' * scale + mask) @ v` in f32, for `q` of `[B, H, T, D]` and `k` and `v` of `[B, G, S, D]`,
    which may be of any float type or quantised. Each run of `H / G` heads shares a key head. Query `i` stands at
    key `i + S - T + shift`: if `causal` it sees no later key, and with a `window` none that many or more before.
    `softcap` squashes scores with `tanh` before the mask. A mask entry at or below `mask_floor` replaces its score,
    whatever that is. A row that sees no key gives zeros. Sums round to `acc` at each step, and are renormalised
    every `key_block` keys (0: once). The accumulator is each row's weighted sum, maximum and total."""
    mask, start = split_start([x for x in (mask, start) if x is not None], resume)
    require(q.rank == k.rank == v.rank == 4, "expected operands of [batch, heads, tokens, size]")
    require(k.shape[:3] == v.shape[:3] and k.shape[0] == q.shape[0], "batch, key heads or keys differ")
    require(k.shape[1] and q.shape[1] % k.shape[1] == 0, "the heads must be a multiple of the key heads")
    require(all(x.type.is_float or x.type.quantised for x in (k, v)), "expected float or quantised k and v")
    require(min(window, key_block, softcap) >= 0, "window, key_block and softcap cannot be negative")
    size = v.shape[3]
    check_start(start.type if start else None, resume, TensorType((*q.shape[:3], size + 2), F32))

    scores = attention_scores(b, q, k, mask, scale, causal, window, shift, softcap, mask_floor, acc)
    peak = b.reduce(scores, kind="max", axis=-1)
    if start is not None:
        peak = b.max(peak, sliced(b, start, -1, size, 1))
    level = b.select(b.eq(peak, -inf), 0, peak)
    weights = b.exp(b.sub(scores, level))
    total, earlier = b.reduce(weights, kind="sum", axis=-1, acc=acc), []
    if start is not None:
        decay = b.exp(b.sub(sliced(b, start, -1, size, 1), level))
        earlier = [b.mul(sliced(b, start, -1, 0, size), decay)]
        total = b.add(total, b.mul(sliced(b, start, -1, size + 1, 1), decay))
        total = b.reduce(total, kind="sum", axis=-1, acc=acc)  # which rounds it
    summed = per_head(b, weights, b.convert(v, F32), *earlier, acc=acc, resume=resume)
    if raw:
        return b.concat(summed, peak, total, axis=-1)
    return b.convert(b.div(summed, b.select(b.eq(total, 0), 1, total)), q.dtype)


def attention_scores(
    b: Builder,
    q: Value,
    k: Value,
    mask: Value | None,
    scale: float,
    causal: bool,
    window: int,
    shift: int,
    softcap: float,
    mask_floor: float | None = None,
    acc: DType = F32,
    hidden: float = -inf,
) -> Value:
    """What `attention` takes the softmax of."""
    scores = b.mul(per_head(b, widened(b, q), b.convert(k, F32), transpose_b=True, acc=acc), scale)
    if softcap:
        scores = b.mul(b.tanh(b.div(scores, softcap)), softcap)
    if mask is not None:
        require(
            broadcast_shapes(scores.shape, mask.shape) == scores.shape,
            "the mask must broadcast to the scores",
        )
        mask = widened(b, mask)
        scores = b.add(scores, mask)
        if mask_floor is not None:
            scores = b.select(b.le(mask, mask_floor), mask, scores)
    if causal or window:
        scores = b.select(_visible(b, scores.shape, causal, window, shift), scores, hidden)
    return scores


def per_head(b: Builder, x: Value, shared: Value, *start: Value, **attrs: Any) -> Value:
    """Multiplies each head of `x` with the key or value head that it shares."""
    (batch, heads), groups = x.shape[:2], shared.shape[1]
    if heads == groups:
        return b.matmul(x, shared, *start, **attrs)
    rows, *sums = (b.reshape(y, shape=(batch, groups, heads // groups, *y.shape[2:])) for y in (x, *start))
    product = b.matmul(rows, b.reshape(shared, shape=(batch, groups, 1, *shared.shape[2:])), *sums, **attrs)
    return b.reshape(product, shape=(batch, heads, *product.shape[3:]))


def _visible(b: Builder, scores: Shape, causal: bool, window: int, shift: int) -> Value:
    """Which keys each query may see, as `[T, S]`."""
    queries, keys = scores[2:]
    first = b.add(b.sub(size_of(b, keys), size_of(b, queries)), shift)
    places = b.reshape(b.add(b.iota(size=queries), first), shape=(queries, 1))
    behind = b.sub(places, b.iota(size=keys))
    if not window:
        return b.le(0, behind)
    near = b.lt(behind, window)
    return b.op("and", near, b.le(0, behind)) if causal else near
