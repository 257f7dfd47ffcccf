"""Keeps a mask as strong in a half type as it was in f32.

Added to a score, -3e38 leaves nothing of it, so a row that is all masked is attended evenly. Saturated to -65504
it would leave the score's differences. Such an entry therefore replaces its score. And a cast must not round
it to -inf, as one to f16 or bf16 would.
"""

from collections import defaultdict
from functools import cache

import numpy as np

from npusim.ir import F16, F32, Builder, DType, Graph, Op, Value
from npusim.ir.recipes import Cast
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import is_elementwise, only_moves
from npusim.passes.base import Context
from npusim.passes.precision.retype import cast_from

_FLOOR: float = F16.range[0]
_ABSORBING = 2.0**24  # from here on an f32 holds no fraction of a score
_MASKING = 1000.0  # a constant this large is what gives a mask its strength


def _strength(constant: Value) -> float | None:
    """The largest finite magnitude that a small constant had before any cast."""
    recipe = constant.recipe.source if isinstance(constant.recipe, Cast) else constant.recipe
    held = Value(constant.type, constant.name, recipe=recipe).small()
    if held is None:
        return None
    sizes = np.abs(held.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _narrowing(mask: Value, presume: bool) -> dict[DType, list[Op]]:
    """The half types that a mask which absorbs scores passes through, each with the casts that take it there.

    With `presume`, an input or a large constant counts as absorbing, unless a small one gives the mask its strength.
    """
    strength, unknown, casts = 0.0, False, defaultdict[DType, list[Op]](list)
    pending, seen = [mask], {mask}
    while pending:
        x = pending.pop()
        found = casts[x.dtype] if x.dtype is not F32 else []
        if x.recipe and (size := _strength(x)) is not None:
            strength = max(strength, size)
        elif not (made := x.producer):
            unknown |= x.dtype is not F16 or isinstance(x.recipe, Cast)
        elif is_elementwise(made) or only_moves(made):
            floats = [y for y in made.operands if y.type.is_float]
            found += [made] if made.kind == "cast" and floats else []
            pending += [y for y in floats if y not in seen]
            seen.update(floats)
    return casts if strength >= _ABSORBING or (presume and unknown and strength < _MASKING) else {}


def _masked_sum(softmax: Op) -> tuple[Value, Value] | None:
    """The sum of scores and a narrowed mask that a softmax takes, and that mask."""
    total = cast_from(softmax.operands[0]) or softmax.operands[0]
    if not (total.producer and total.producer.kind == "add"):
        return None
    masks = [x for x in total.producer.operands if _narrowing(x, presume=False)]
    return (total, masks[0]) if len(masks) == 1 else None


_SOFTMAXES = op(("softmax", "log_softmax"))


@rule(op("attention").given(lambda m: m.root.name in m.context and m.root.attrs["mask_floor"] != _FLOOR))
def floor_mask(b: Builder, m: Match) -> Value:
    """Attention takes a saturated mask entry for the score."""
    return b.attention(*m.root.operands, **{**m.root.attrs, "mask_floor": _FLOOR})


@rule(_SOFTMAXES.given(lambda m: m.root.name in m.context and _masked_sum(m.root)))
def select_mask(b: Builder, m: Match) -> Value:
    """So does a softmax that is no part of an attention."""
    summed = _masked_sum(m.root)
    assert summed
    total, mask = summed
    masked = b.convert(b.select(b.le(mask, _FLOOR), mask, total), m.root.result.dtype)
    return b.op(m.root.kind, masked, **m.root.attrs)


@rule(op("cast", saturate=False).given(lambda m: m.root.name in m.context))
def saturate_mask(b: Builder, m: Match) -> Value:
    """A mask that is cast saturates, as a constant does."""
    return b.cast(*m.root.operands, to=m.root.result.dtype, saturate=True)


def keep_masked(graph: Graph, context: Context) -> Graph:
    """Follows a pass that narrows floats."""
    names, narrowing = set[str](), cache(_narrowing)  # layers share one mask
    for each in graph.ops:
        halves: dict[DType, list[Op]] = {}
        if each.kind == "attention" and len(each.operands) - each.attrs["resume"] > 3:
            floor = each.attrs["mask_floor"]
            halves = narrowing(each.operands[3], presume=True) if floor is None or floor <= _FLOOR else {}
        elif each.kind in (_SOFTMAXES.kinds or ()) and (summed := _masked_sum(each)):
            halves = narrowing(summed[1], presume=False)
        names.update(cast.name for casts in halves.values() for cast in casts)
        names.update([each.name] if F16 in halves else [])
    return context.rewrite(graph, (floor_mask, select_mask, saturate_mask), names) if names else graph
