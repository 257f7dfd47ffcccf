"""Takes the rounding out of quantisers that a model spells with integer tensors, scales and zero points."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from npusim.ir import F32, Array, DType, Graph, Op, Value
from npusim.ir.traits import primitives
from npusim.ops.bounds import real
from npusim.ops.idioms import reshaped
from npusim.verify.tolerance import TolerantBuilder
from npusim.verify.weights import WeightTracer

_HALF_STEP = 0.5 + 2.0**-12  # a quotient of up to 2**11 steps was rounded to f32 before it became a code
_LEAST_SHARED = 8  # weights that must share a scale before they can tell what it is


def is_code(value: Value) -> bool:
    return isinstance(dtype := value.type.element, DType) and dtype.is_integer and dtype.bits <= 8


def has_codes(graph: Graph) -> bool:
    return any(is_code(x) for op in graph.ops for x in op.operands)


class Unrounder:
    """Rebuilds ops on codes as ops on real numbers, in a lowering whose source has no codes."""

    def __init__(self, b: TolerantBuilder, source: Graph, weights: WeightTracer) -> None:
        self._b, self._weights = b, weights
        kinds = {op.kind for op in primitives(source.ops)}
        self._source_rounds, self._source_clips = "round" in kinds, not kinds.isdisjoint(("max", "min"))
        # What a spelled-out quantiser has rounded and not yet cast, with the zero point added so far.
        self._rounded: dict[Value, Array | None] = {}

    def __call__(self, op: Op, operands: list[Value]) -> Sequence[Value] | None:
        """The op's results, or None if it has nothing to do with codes."""
        b, kind = self._b, op.kind
        if kind == "quantize_linear":
            steps = b.add(b.div(operands[0], operands[1]), b.convert(operands[2], F32))
            return [self._saturated(steps, op.result.dtype, operands[2].small())]
        if kind == "dynamic_quantize_linear":
            _, scale, zero = b.emit(kind, operands, op.attrs).results
            return b.add(b.div(operands[0], scale), b.convert(zero, F32)), scale, zero
        if kind == "dequantize_linear":
            return [b.mul(self._centred(*operands[0::2]), operands[1])]
        if kind == "matmul_integer":
            return [b.matmul(self._centred(*operands[0::2]), self._centred(*operands[1::2]))]
        if kind == "conv_integer":
            x, w = operands[:2]
            zeros = [self._per_filter(zero, w.rank) for zero in operands[3:]]
            return [b.conv(self._centred(x, operands[2]), self._centred(w, *zeros), **op.attrs)]
        if kind == "round" and not self._source_rounds:
            self._rounded[op.result] = np.zeros(())
            return operands
        if op.operands and op.operands[0] in self._rounded:
            added = self._rounded[op.operands[0]]
            if kind == "cast" and is_code(op.result):
                return [self._saturated(operands[0], op.result.dtype, added)]
            self._rounded[op.results[0]] = operands[1].small() if kind == "add" else added
        return self._carried(op, operands)

    def _carried(self, op: Op, operands: list[Value]) -> Sequence[Value] | None:
        """Any other op that reads codes, or sums of them."""
        b = self._b
        was_whole = [not (x.type.is_float or x.type.quantised) for x in op.operands]
        lifted = [
            old for old, new, whole in zip(op.operands, operands, was_whole) if whole and new.type.is_float
        ]
        if op.kind == "gather" and (lifted or is_code(operands[0])):
            return [b.gather(self._centred(operands[0]), operands[1], **op.attrs)]
        if not lifted:
            return None
        if op.kind in ("cast", "rescale"):
            return [reduce(b.mul, operands)]
        alike = [
            self._centred(new) if old.type.element is lifted[0].dtype or is_code(old) else new
            for old, new in zip(op.operands, operands)
        ]
        return b.emit(op.kind, alike, {name: x for name, x in op.attrs.items() if name != "to"}).results

    def _per_filter(self, zero: Value, rank: int) -> Value:
        shape = (zero.type.size, *[1] * (rank - 1))
        return self._b.constant(zero.recipe.reshape(shape)) if zero.recipe else reshaped(self._b, zero, shape)

    def _centred(self, codes: Value, zero: Value | None = None) -> Value:
        """Codes less their zero point, as they were before they were rounded."""
        b = self._b
        if not (codes.recipe and codes.dtype.is_integer and codes.type.size > 1) or (
            zero and not zero.recipe
        ):
            wide = b.convert(codes, F32)
            return b.sub(wide, b.convert(zero, F32)) if zero else wide
        stored = real(codes.recipe.array())
        steps = stored - real(zero.recipe.array()) if zero and zero.recipe else stored
        allowed_gap = np.where(
            np.isin(stored, codes.dtype.range), 2 * _HALF_STEP, _HALF_STEP
        )  # the ends may clip
        for recipe in self._weights.with_signs_of(steps):
            if factors := _factors(real(recipe.array()), steps, allowed_gap):
                low, high = factors
                return b.mul(
                    b.constant(recipe), b.within((low + high) / 2, (high - low) / 2 + high * 2.0**-23)
                )
        return b.within(steps, allowed_gap)

    def _saturated(self, steps: Value, dtype: DType, zero: Array | None) -> Value:
        """Clipping is a loss, so any part of it is allowed. But clipping at 0 may stand for a ReLU."""
        b, (low, high) = self._b, dtype.range
        is_relu = self._source_clips and zero is not None and (real(zero) == low).all()
        kept = b.max(steps, low) if is_relu else steps
        excess = b.sub(kept, b.min(b.max(steps, low), high))
        return b.sub(kept, b.mul(excess, b.within(0, 1)))


def _factors(weights: Array, steps: Array, allowed_gap: Array) -> tuple[Array, Array] | None:
    """The range of factors that take weights to within `allowed_gap` of their codes, if there is one: for the
    whole tensor, or for each entry of its first or its last axis."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ends = (steps - allowed_gap) / weights, (steps + allowed_gap) / weights
    axes = range(weights.ndim)
    for shared in (tuple(axes), tuple(axes[1:]), tuple(axes[:-1])):
        low, high = np.minimum(*ends).max(shared, keepdims=True), np.maximum(*ends).min(shared, keepdims=True)
        dead = np.isinf(high) & (low < 0)  # weights that are all 0 stay so under any factor
        if weights.size >= _LEAST_SHARED * low.size and (dead | ((low > 0) & (low <= high))).all():
            return np.where(dead, 0, low), np.where(dead, 0, high)
    return None
