"""A graph without the losses that it declares, so that what still differs from the source is a fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from npusim.ir import BF16, F16, F32, Builder, DType, Graph, Held, Op, Recipe, Value
from npusim.ops.bounds import roundoff
from npusim.ops.idioms import reshaped
from npusim.verify.graphs import varying
from npusim.verify.weights import Slack, Weights, coarsest, plain

_IDEAL_ATTRIBUTES = {"acc": F32, "key_block": 0}


@dataclass(frozen=True, eq=False)
class Ideal:
    """Every float is f32 and no cast rounds. A constant with `slack` is only known to within that much."""

    graph: Graph
    values: dict[Value, Value] = field(default_factory=dict)  # by those of the graph that it was made from
    slack: dict[Value, Recipe] = field(default_factory=dict)


def _is_code(value: Value) -> bool:
    return isinstance(dtype := value.type.element, DType) and dtype.is_integer and dtype.bits <= 8


def _is_real(value: Value) -> bool:
    return value.type.is_float or value.type.quantised


def _has_codes(graph: Graph) -> bool:
    return any(_is_code(x) for op in graph.ops for x in op.operands)


def _new_quantisers(source: Graph, lowered: Graph) -> tuple[bool, bool]:
    """Whether a lowering adds `quantize` ops, and whether it adds codes with their own scale tensors."""
    before, after = (sum(op.kind == "quantize" for op in graph.ops) for graph in (source, lowered))
    return after > before, _has_codes(lowered) and not _has_codes(source)


def adds_quantisers(source: Graph, lowered: Graph) -> bool:
    return any(_new_quantisers(source, lowered))


def ideal_source(source: Graph) -> Ideal:
    return _Idealiser(source, (), False, False).run()


def ideal_lowering(source: Graph, lowered: Graph, weights: Weights) -> Ideal:
    """Constants are restored. If loss is allowed, quantisers that the source lacks no longer round."""
    own, codes = _new_quantisers(source, lowered) if weights.lossy else (False, False)
    return _Idealiser(lowered, (weights, weights.near(source)), own, codes).run()


class _Idealiser:
    def __init__(self, graph: Graph, weights: Sequence[Weights], lifts_own: bool, lifts_codes: bool) -> None:
        self.graph, self.weights, self.lifts_own, self.lifts_codes = graph, weights, lifts_own, lifts_codes
        self.b = Builder()
        self.values: dict[Value, Value] = {}
        self.slack: dict[Value, Recipe] = {}

    def run(self) -> Ideal:
        for name, x in self.graph.inputs.items():
            self.values[x] = self.b.input(name, x.shape, F32 if x.type.is_float else x.type.element)
        for x in self.graph.constants:
            self.values[x] = self._constant(x)
        varies = varying(self.graph)
        for op in self.graph.ops:
            with self.b.at(op.name, op.sources):
                for old, new in zip(op.results, self._op(op, [self.values[x] for x in op.operands])):
                    foldable = not self.weights and old not in varies and old.type.element in (F16, BF16)
                    self.values[old] = self._rounded(new, old.dtype) if foldable else new
        outputs = {name: self.values[x] for name, x in self.graph.outputs.items()}
        return Ideal(self.b.build(outputs), self.values, self.slack)

    def _doubtful(self, recipe: Recipe, slack: Recipe | None) -> Value:
        value = self.b.constant(recipe)
        if slack:
            self.slack[value] = slack
        return value

    def _within(self, middle: float, slack: float) -> Value:
        return self._doubtful(*(Held(np.array(number, np.float32)) for number in (middle, slack)))

    def _rounded(self, x: Value, dtype: DType) -> Value:
        """A lowering may fold what the source makes from constants, with the source's rounding in it."""
        unit, spacing = roundoff(dtype)
        return self.b.add(self.b.mul(x, self._within(1, 2 * unit)), self._within(0, spacing))

    def _constant(self, x: Value) -> Value:
        assert x.recipe is not None
        recipe, stored = plain(x.recipe), coarsest(x.recipe)
        if not self.weights:
            # A pass may take the source's 1.414 for the square root of two.
            return self._doubtful(recipe, Slack(stored) if x.type.is_float and x.type.size == 1 else None)
        for weights in self.weights if x.small() is not None else self.weights[:1]:
            if restored := weights.restored(x):
                return self.b.constant(restored)
        if not self.weights[0].lossy:
            stored = x.recipe if x.type.is_float else recipe
        return self._doubtful(recipe, Slack(stored) if recipe.type.is_float else None)

    def _op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        b, attrs = self.b, dict(op.attrs)
        attrs |= {name: ideal for name, ideal in _IDEAL_ATTRIBUTES.items() if name in attrs}
        if op.kind in ("cast", "dequantize") and attrs["to"].is_float:
            return [b.convert(operands[0], F32)]
        cached = any(user.kind == "update" for user in self.graph.users.get(op.results[0], ()))
        if op.kind == "quantize" and self.lifts_own and not cached:
            return operands
        if self.lifts_codes and (results := self._unrounded(op, operands)):
            return results
        if op.kind in ("matmul", "conv") and op.result.type.is_float:
            attrs["to"] = None
        if op.kind == "pow":
            self.slack.pop(operands[1], None)  # a negative base allows no doubt about its exponent
        if op.kind == "matmul" and op.operands[1].type.quantised:
            if not all(x.type.is_float for x in (op.result, *op.operands[2:])):
                # An integer accumulator counts codes, so the weights must stay codes.
                operands[1] = op.operands[1] if op.operands[1].recipe else operands[1]
                return b.emit("matmul", operands, attrs).results
            operands = [b.convert(x, F32) for x in operands]
        if op.kind == "matmul" and operands[1].recipe and operands[1].rank == 2 and not attrs["transpose_b"]:
            slack = self.slack.get(operands[1])
            operands[1] = self._doubtful(
                operands[1].recipe.transpose((1, 0)), slack and slack.transpose((1, 0))
            )
            attrs["transpose_b"] = True
        return b.emit(op.kind, operands, attrs).results

    def _codes(self, x: Value) -> Value:
        """Integer codes as real numbers. Stored ones were rounded, so each is in doubt by a half."""
        if x.recipe and x.dtype.is_integer and x.type.size > 1:
            return self._doubtful(x.recipe.cast(F32), Held(np.broadcast_to(np.float32(0.5), x.shape)))
        return self.b.convert(x, F32)

    def _unrounded(self, op: Op, operands: list[Value]) -> Sequence[Value] | None:
        """What an op on integer codes gives when the codes are real numbers. None if it has no such operand."""
        b, kind = self.b, op.kind
        if kind == "quantize_linear":
            return [self._saturated(operands[0], operands[1], operands[2], op.result.dtype)]
        if kind == "dynamic_quantize_linear":
            _, scale, zero = b.emit(kind, operands, {}).results
            return b.add(b.div(operands[0], scale), b.convert(zero, F32)), scale, zero
        if kind == "dequantize_linear":
            codes, scale, *zero = operands
            return [b.mul(self._centred(codes, *zero), scale)]
        if kind == "matmul_integer":
            return [b.matmul(self._centred(*operands[0::2]), self._centred(*operands[1::2]))]
        if kind == "conv_integer":
            x, w = operands[:2]
            zeros = [reshaped(b, z, (z.type.size, *[1] * (w.rank - 1))) for z in operands[3:]]
            return [b.conv(self._centred(x, operands[2]), self._centred(w, *zeros), **op.attrs)]
        lifted = [old for old, new in zip(op.operands, operands) if new.type.is_float and not _is_real(old)]
        if kind == "gather" and (lifted or _is_code(operands[0])):
            return [b.gather(self._codes(operands[0]), operands[1], **op.attrs)]
        if not lifted:
            return None
        if kind == "cast":
            return operands
        alike = [
            self._codes(new) if old.type.element is lifted[0].dtype or _is_code(old) else new
            for old, new in zip(op.operands, operands)
        ]
        return b.emit(kind, alike, {name: x for name, x in op.attrs.items() if name != "to"}).results

    def _centred(self, codes: Value, zero: Value | None = None) -> Value:
        return (
            self._codes(codes) if zero is None else self.b.sub(self._codes(codes), self.b.convert(zero, F32))
        )

    def _saturated(self, x: Value, scale: Value, zero: Value, dtype: DType) -> Value:
        """A static quantiser's clipping may be a loss, or a ReLU that was folded into it: either is allowed."""
        b, (low, high) = self.b, dtype.range
        free = b.add(b.div(x, scale), b.convert(zero, F32))
        clipped = b.min(b.max(free, low), high)
        return b.add(clipped, b.mul(b.sub(free, clipped), self._within(0, 1)))
