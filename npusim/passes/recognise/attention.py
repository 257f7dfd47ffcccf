"""Attention."""

from functools import reduce
from math import inf, prod

from npusim.ir import F32, Builder, Op, Shape, Value
from npusim.ir.rewrite import Match, Operand, Pattern, either, op, rule, scalar
from npusim.ops.idioms import reshaped
from npusim.passes.kinds import last_two_swapped

_ABSORBING = -1e30  # any score added to such a fill leaves it as it is


def _scaled(x: Operand, name: str) -> Pattern:
    return either(op("mul", x, scalar(f"{name}_factor")), op("div", x, scalar(f"{name}_divisor")), x)


def _regrouped(x: Pattern) -> Pattern:
    """Some exports fold the heads into the batch, and unfold them only to add the mask."""
    return either(op("reshape", x), x)


_PRODUCT = op("matmul", _scaled("q", "q"), _scaled("k", "k"), raw=False, acc=F32).named("product")
_SCALED = _scaled(_PRODUCT, "scores")
_CAPPED = either(op("mul", op("tanh", _scaled(_SCALED, "tanh")), scalar("cap")), _SCALED)
_SCORES = _regrouped(_CAPPED).named("scores")
_FILLED = either(
    op("select", "keep", _SCORES, scalar("fill")), op("select", "drop", scalar("fill"), _SCORES), _SCORES
)
_BIASED = either(op("add", _FILLED, "bias"), _FILLED)
_MASKED = either(op("add", _BIASED, "mask"), _FILLED).named("masked")
_SOFTMAX = op("softmax", _regrouped(_MASKED), acc=F32).named("weights")
# Scaled dot-product attention is exported with a guard that turns the NaN of a fully masked row into 0.
_WEIGHTS = either(op("select", op("not", op("eq", _SOFTMAX, "weights")), 0, "weights"), _SOFTMAX)


def _factors(m: Match) -> list[tuple[float, float]]:
    return [
        (m.number(f"{name}_factor", 1), m.number(f"{name}_divisor", 1))
        for name in ("q", "k", "scores", "tanh")
    ]


def _is_attention(m: Match) -> str | None:
    q, k, v, product = m["q"], m["k"], m["v"], m["product"]
    if m.op("weights").attrs["axis"] != m["weights"].rank - 1:
        return "the softmax is not along the keys"
    if any(x.recipe and x.rank == 2 for x in (k, v)):
        return "a product with a constant matrix is a linear layer, whose weights may be quantised"
    if not q.type.is_float or any(x.type.element != q.type.element for x in (k, v, product, m.root.result)):
        return "queries, keys, values and results are not of one float type"
    if m["masked"].shape != m["scores"].shape or m["weights"].shape != product.shape:
        return "the mask broadcasts the scores to a larger shape"
    if m["scores"].shape[-2:] != product.shape[-2:] or max(product.rank, m["scores"].rank) > 4:
        return "the scores are not [batch, heads, queries, keys]"
    shared = m["scores"].shape == product.shape and k.shape[:-2] == (*q.shape[:-3], 1) and q.rank == k.rank
    if (
        q.shape[:-2] != product.shape[:-2]
        or k.shape[:-2] != v.shape[:-2]
        or not (shared or k.shape[:-2] == q.shape[:-2])
    ):
        return "queries, keys and values differ in their batch or heads"
    if m.number("fill", -inf) > _ABSORBING:
        return f"masked scores become {m.number('fill'):g}, which no added mask does"
    numbers = [abs(number) for pair in _factors(m) for number in pair]
    if not all(1e-9 < number < 1e9 for number in numbers) or not 0 < m.number("cap", 1) < inf:
        return "a scale is 0, or far from any that attention uses"
    return None if m["weights"].type.size and q.type.size else "it is empty"


def _per_head(b: Builder, x: Value, transposed: bool, batch: Shape) -> Value:
    """An operand as `[batch, heads, tokens, size]`."""
    if transposed:
        x = b.transpose(x, perm=last_two_swapped(x.rank))
    leading = batch if prod(x.shape[:-2]) == prod(batch) else x.shape[:-2]
    return reshaped(b, x, (*(1, 1, *leading)[-2:], *x.shape[-2:]))


def _masks(b: Builder, m: Match) -> list[Value]:
    """All that is added to the scores or filled into them, as one mask if there is any."""
    masks = [m[name] for name in ("bias", "mask") if name in m]
    if "keep" in m:
        masks.append(b.select(m["keep"], 0, m["fill"]))
    if "drop" in m:
        masks.append(b.select(m["drop"], m["fill"], 0))
    return [reduce(b.add, masks)] if masks else []


@rule(op("matmul", _WEIGHTS, "v", raw=False, acc=F32), _is_attention)
def attention(b: Builder, m: Match) -> Value:
    """`softmax(q @ k' * scale + mask) @ v`, wherever the scale is applied and however the mask is."""
    batch, cap = m["scores"].shape[:-2], m.number("cap")
    q = _per_head(b, m["q"], False, batch)
    k = _per_head(b, m["k"], not m.op("product").attrs["transpose_b"], batch)
    v = _per_head(b, m["v"], m.root.attrs["transpose_b"], batch)
    scale = prod(factor / divisor for factor, divisor in _factors(m)) * (cap or 1)
    return reshaped(b, b.attention(q, k, v, *_masks(b, m), scale=scale, softcap=cap), m.root.result.shape)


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


RULES = (attention, grouped_heads)
