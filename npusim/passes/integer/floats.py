"""Brings a network to the form in which it is quantised: f32, in ops that have an integer form."""

from npusim.ir import BF16, F16, F32, Builder, Graph, Op, Value, decomposition, definition
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import primitives
from npusim.ops.attention import attention_scores, per_head
from npusim.ops.idioms import reduced
from npusim.passes.base import Context
from npusim.passes.integer.batch_norm import BATCH_NORM
from npusim.passes.integer.fixed_point import moves_elements
from npusim.passes.integer.linear import sums_elements
from npusim.passes.precision.retype import chosen_dtypes, fixed_operands, retyped
from npusim.passes.simplify import TIDYING, drop_neutral

_WIDER = {F16: F32, BF16: F32}
_HIDDEN = -1e30  # finite, so that a row with no visible key is not NaN during calibration


def _has_halves(op: Op) -> bool:
    return op.kind not in ("cast", "fused") and not _WIDER.keys().isdisjoint(
        chosen_dtypes(op, fixed_operands(op))
    )


@rule(op(None).where(_has_halves))
def widen_halves(b: Builder, m: Match) -> list[Value]:
    """A model in a half type is calibrated and scaled in f32."""
    return retyped(b, m.root, _WIDER, fixed_operands(m.root))


@rule(op("cast", op("cast", "x", shared=True).where(lambda op: op.result.dtype in _WIDER), to=F32))
def drop_rounding(b: Builder, m: Match) -> Value:
    """Codes take the place of the half type between two ops."""
    return b.convert(m["x"], F32)


@rule(op("attention", raw=False, resume=False))
def open_attention(b: Builder, m: Match) -> Value:
    """Attention is two integer products around a softmax."""
    (q, k, v, *masks), attrs = m.root.operands, m.root.attrs
    shaping = {name: attrs[name] for name in ("scale", "causal", "window", "shift", "softcap")}
    with b.at(f"{m.root.name}.scores", m.root.sources):
        mask = b.max(b.convert(masks[0], F32), _HIDDEN) if masks else None
        scores = attention_scores(b, q, k, mask, **shaping, hidden=_HIDDEN)
    weights = b.emit("softmax", [scores], {}, name=f"{m.root.name}.softmax").result
    return b.convert(per_head(b, weights, b.convert(v, F32)), m.root.result.dtype)


_SHIFTED = op("sub", "x", op("reduce", "x", kind="max", raw=False).named("max"))


@rule(op("softmax", _SHIFTED).given(lambda m: m.op("max").attrs["axis"] == m.root.attrs["axis"]))
def drop_shift(b: Builder, m: Match) -> Value:
    """A softmax takes off the maximum itself, and what a mask hides before it needs no codes."""
    return b.emit("softmax", [m["x"]], m.root.attrs).result


@rule(op("log_softmax", "x"))
def open_log_softmax(b: Builder, m: Match) -> Value:
    """Its plain form, since the care that keeps floats exact makes tables jump."""
    axes = [m.root.attrs["axis"]]
    below = b.sub(m["x"], reduced(b, m["x"], "max", axes))
    return b.sub(below, b.log(reduced(b, b.exp(below), "sum", axes)))


def _finds_places(op: Op) -> bool:
    """Whether an op turns floats into indices. Codes for its steps would pair a place with another's weight."""
    casts = (step for step in primitives([op]) if step.kind == "cast")
    return any(cast.operands[0].type.is_float and cast.result.dtype.is_integer for cast in casts)


def _opens(op: Op) -> bool:
    declared = definition(op.kind)
    has_integer_form = declared.norm or op.kind == "softmax" or sums_elements(op)
    if not declared.inlinable or has_integer_form or op.host or (op.kind != "fused" and moves_elements(op)):
        return False
    takes_floats = any(x.type.is_float and x.recipe is None for x in op.operands)
    return op.kind == "fused" or (takes_floats and op.results[0].type.is_float and not _finds_places(op))


@rule(op(None).where(_opens))
def open_composite(b: Builder, m: Match) -> tuple[Value, ...]:
    """The steps of any other composite become tables, sums and moves."""
    return b.inline(decomposition(m.root), m.root.operands)


OPENING = (widen_halves, drop_rounding, open_attention, drop_shift, open_log_softmax, open_composite)


def opened(graph: Graph, context: Context) -> Graph:
    return context.rewrite(graph, (*TIDYING, *OPENING, drop_neutral, *BATCH_NORM), share=True)
