"""Folds a scale and a shift for each channel, which is what a batch norm is, into the op before it.

After integer sums the scale joins the one that they already get, so no code changes. Nothing folds through a
quantiser, or into a result that something else reads.
"""

from npusim.ir import F32, Builder, Op, Value
from npusim.ir.rewrite import Match, constant, either, op, rule
from npusim.ops.idioms import reshaped


def _is_plain_f32(conv: Op) -> bool:
    """Scaled weights would lose precision in a half type."""
    return (
        conv.operands[1].type.element is F32 is conv.attrs["acc"] is conv.result.dtype
        and not conv.attrs["raw"]
    )


def _per_channel(m: Match) -> str | None:
    """Why the constants are not one value for each channel of the result, if they are not."""
    shape = m["sums"].shape
    channel = 1 if "filters" in m else None
    for x in filter(None, map(m.get, ("bias", "factor", "shift"))):
        varying = [axis for axis, size in enumerate(x.shape, len(shape) - x.rank) if size != 1]
        channel = varying[0] if varying and channel is None else channel
        if m.root.result.shape != shape or varying not in ([], [channel]):
            return f"{x.type} is not one value for each channel"
    return None


_CONV = op("conv", "x", constant("filters")).where(_is_plain_f32).named("sums")
_SUMS = either(_CONV, op("rescale", to=F32).named("sums"))
_BIASED = op("add", _SUMS, constant("bias"))


@rule(op("mul", either(_SUMS, _BIASED), constant("factor")), _per_channel)
def fold_batch_norm_scale(b: Builder, m: Match) -> Value:
    """A factor for each channel scales the filters, or the scale of integer sums."""
    producer, factor = m.op("sums"), m["factor"]
    *operands, last = producer.operands
    if "filters" in m:
        scaled = b.mul(last, reshaped(b, factor, (factor.type.size, *[1] * (last.rank - 1))))
    else:
        scaled = b.mul(b.convert(last, F32), factor)
    sums = b.emit(producer.kind, (*operands, scaled), producer.attrs, name=producer.name).result
    return b.add(sums, b.mul(m["bias"], factor)) if "bias" in m else sums


@rule(op("add", _BIASED, constant("shift")), _per_channel)
def fold_batch_norm_shift(b: Builder, m: Match) -> Value:
    """A shift for each channel joins the bias."""
    return b.add(m["sums"], b.add(m["bias"], m["shift"]))


BATCH_NORM = (fold_batch_norm_scale, fold_batch_norm_shift)
