"""Attention."""

from math import inf, prod
from typing import NamedTuple

from npusim.ir import F32, Builder, Op, Shape, Value
from npusim.ir.rewrite import Match, Operand, Pattern, either, number, op, rule, scalar
from npusim.ops.folding import is_filled
from npusim.ops.idioms import reshaped
from npusim.passes.kinds import last_two_swapped

_ABSORBING = -1e30  # any score added to such a fill leaves it as it is
_MAX_STEPS = 6


def _scaled(x: Operand, name: str) -> Pattern:
    return either(op("mul", x, scalar(f"{name}_factor")), op("div", x, scalar(f"{name}_divisor")), x)


_PRODUCT = op("matmul", _scaled("q", "q"), _scaled("k", "k"), raw=False, acc=F32).named("product")
_SCALED = _scaled(_PRODUCT, "scores")
_CAPPED = either(op("mul", op("tanh", _scaled(_SCALED, "tanh")), scalar("cap")), _SCALED)


def _masked(steps: int) -> Pattern:
    """The scores after up to so many steps, each of which adds to them, fills some in or regroups the heads."""
    if not steps:
        return _CAPPED
    before, fill = _masked(steps - 1), scalar(f"fill{steps}")
    step = either(
        op("add", before, f"added{steps}"),
        op("select", f"keep{steps}", before, fill),
        op("select", f"drop{steps}", fill, before),
        op("reshape", before),
    )
    return either(step.named(f"step{steps}"), _CAPPED)


_SOFTMAX = op("softmax", _masked(_MAX_STEPS), acc=F32).named("weights")
# Scaled dot-product attention is exported with a guard that turns the NaN of a fully masked row into 0.
_GUARDED = op("select", op("not", op("eq", _SOFTMAX, "weights")), 0, "weights")
_WEIGHTS = either(_GUARDED, op("reshape", _SOFTMAX), _SOFTMAX)


def _factors(m: Match) -> list[tuple[float, float]]:
    return [
        (m.number(f"{name}_factor", 1), m.number(f"{name}_divisor", 1))
        for name in ("q", "k", "scores", "tanh")
    ]


class _Step(NamedTuple):
    scores: Value  # after it
    kind: str  # added, keep or drop
    mask: Value
    fill: Value | None


def _mask_steps(m: Match) -> list[_Step]:
    return [
        _Step(m[f"step{index}"], kind, m[f"{kind}{index}"], m.get(f"fill{index}"))
        for index in range(1, _MAX_STEPS + 1)
        for kind in ("added", "keep", "drop")
        if f"{kind}{index}" in m
    ]


def _batch(m: Match) -> Shape:
    """Some exports fold the heads into the batch, and unfold them only to apply a mask."""
    return max((m["product"], *(step.scores for step in _mask_steps(m))), key=lambda x: x.rank).shape[:-2]


def _mask_shape(step: _Step, batch: Shape) -> Shape | None:
    """The shape in which a mask fits scores that are grouped as `batch`."""
    shape, own = step.mask.shape, step.scores.shape[:-2]
    if own == batch:
        return shape
    if prod(shape[:-2]) == 1:
        return shape[-2:]
    return (*batch, *shape[-2:]) if prod(shape[:-2]) == prod(own) else None


def _masks_fit(m: Match) -> str | None:
    product, batch = m["product"], _batch(m)
    scores = [m["weights"], *(m[name] for name in m.values if name.startswith("step"))]
    if any(x.type.size != product.type.size for x in scores):
        return "the mask broadcasts the scores to a larger shape"
    if len(batch) > 2 or any(x.shape[-2:] != product.shape[-2:] for x in scores):
        return "the scores are not [batch, heads, queries, keys]"
    for step in _mask_steps(m):
        if _mask_shape(step, batch) is None:
            return "its masks group the heads in different ways"
        if step.fill and (fill := number(step.fill) or 0) > _ABSORBING:
            return f"masked scores become {fill:g}, which no added mask does"
    return None


def _is_attention(m: Match) -> str | None:
    q, k, v, product = m["q"], m["k"], m["v"], m["product"]
    if m.op("weights").attrs["axis"] != m["weights"].rank - 1:
        return "the softmax is not along the keys"
    if any(x.recipe and x.rank == 2 for x in (k, v)):
        return "a product with a constant matrix is a linear layer, whose weights may be quantised"
    if not q.type.is_float or any(x.type.element != q.type.element for x in (k, v, product, m.root.result)):
        return "queries, keys, values and results are not of one float type"
    if reason := _masks_fit(m):
        return reason
    shared = _batch(m) == product.shape[:-2] and k.shape[:-2] == (*q.shape[:-3], 1) and q.rank == k.rank
    if (
        q.shape[:-2] != product.shape[:-2]
        or m.root.operands[0].shape != product.shape
        or k.shape[:-2] != v.shape[:-2]
        or not (shared or k.shape[:-2] == q.shape[:-2])
    ):
        return "queries, keys and values differ in their batch or heads"
    numbers = [abs(factor) for pair in _factors(m) for factor in pair]
    if not all(1e-9 < size < 1e9 for size in numbers) or not 0 < m.number("cap", 1) < inf:
        return "a scale is 0, or far from any that attention uses"
    return None if m["weights"].type.size and q.type.size else "it is empty"


def _per_head(b: Builder, x: Value, transposed: bool, batch: Shape) -> Value:
    """An operand as `[batch, heads, tokens, size]`."""
    if transposed:
        x = b.transpose(x, perm=last_two_swapped(x.rank))
    leading = batch if prod(x.shape[:-2]) == prod(batch) else x.shape[:-2]
    return reshaped(b, x, (*(1, 1, *leading)[-2:], *x.shape[-2:]))


def _masks(b: Builder, m: Match, batch: Shape) -> list[Value]:
    """All that is added to the scores or filled into them, as one mask if there is any."""
    total: Value | None = None
    for step in _mask_steps(m):
        mask = reshaped(b, step.mask, _mask_shape(step, batch) or ())
        if step.kind == "added":
            total = b.add(total, mask) if total else mask
        elif step.kind == "keep":
            total = b.select(mask, total or 0, step.fill)
        else:
            total = b.select(mask, step.fill, total or 0)
    return [total] if total else []


@rule(op("matmul", _WEIGHTS, "v", raw=False, acc=F32), _is_attention)
def attention(b: Builder, m: Match) -> Value:
    """`softmax(q @ k' * scale + mask) @ v`, wherever the scale is applied and however the mask is."""
    batch, cap = _batch(m), m.number("cap")
    q = _per_head(b, m["q"], False, batch)
    k = _per_head(b, m["k"], not m.op("product").attrs["transpose_b"], batch)
    v = _per_head(b, m["v"], m.root.attrs["transpose_b"], batch)
    scale = prod(factor / divisor for factor, divisor in _factors(m)) * (cap or 1)
    # A fill hides even a score of inf or NaN, which an added mask would let through.
    floor = _ABSORBING if any(step.fill for step in _mask_steps(m)) else None
    mixed = b.attention(q, k, v, *_masks(b, m, batch), scale=scale, softcap=cap, mask_floor=floor)
    return reshaped(b, mixed, m.root.result.shape)


@rule(op("attention", "q", "k", "v", "mask", resume=False).given(lambda m: is_filled(m["mask"], 0)))
def drop_zero_mask(b: Builder, m: Match) -> Value:
    """A mask that is known to be all zeros hides nothing."""
    return b.emit("attention", m.root.operands[:3], m.root.attrs).result


def _unrepeated(x: Value) -> Value | None:
    """The `[batch, groups, 1, keys, size]` tensor whose heads `x` repeats."""
    spread = x.producer.operands[0].producer if x.producer and x.producer.kind == "reshape" else None
    if spread is None or spread.kind != "broadcast" or spread.result.rank != 5:
        return None
    batch, groups, _, *rest = spread.result.shape
    fits = spread.operands[0].shape == (batch, groups, 1, *rest) and (x.shape[0], *x.shape[2:]) == (
        batch,
        *rest,
    )
    return spread.operands[0] if fits else None


def _repeats_heads(op: Op) -> bool:
    k, v = map(_unrepeated, op.operands[1:3])
    return k is not None and v is not None and k.shape[1] == v.shape[1]


@rule(op("attention").where(_repeats_heads))
def grouped_heads(b: Builder, m: Match) -> Value:
    """Attention shares key and value heads by itself, so they need not be repeated."""
    q, k, v, *rest = m.root.operands
    shared = [b.reshape(x, shape=(*x.shape[:2], *x.shape[3:])) for x in map(_unrepeated, (k, v)) if x]
    return b.attention(q, *shared, *rest, **m.root.attrs)
