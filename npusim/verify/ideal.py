"""A graph without the losses that it declares, so that what still differs from the source is a fault."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npusim.ir import BF16, F16, F32, DType, Graph, Op, Recipe, Value
from npusim.ir.traits import is_matrix
from npusim.ops.bounds import roundoff
from npusim.quant import Format
from npusim.verify.codes import Unrounder, has_codes
from npusim.verify.graphs import varying
from npusim.verify.tolerance import Tolerance, TolerantBuilder
from npusim.verify.weights import RECOGNISABLE, WeightTracer, coarsest, plain

_IDEAL_ATTRIBUTES = {"acc": F32, "key_block": 0}


@dataclass(frozen=True, eq=False)
class Ideal:
    """Every float is f32 and no cast rounds. A constant with `tolerance` is only known to within that much."""

    graph: Graph
    values: Mapping[Value, Value]  # by those of the graph that it was made from
    tolerance: Mapping[Value, Recipe]


def _formats(graph: Graph) -> Counter[Format]:
    return Counter(op.attrs["format"] for op in graph.ops if op.kind == "quantize")


def _adds_codes(source: Graph, lowered: Graph) -> bool:
    return has_codes(lowered) and not has_codes(source)


def changes_quantisers(source: Graph, lowered: Graph) -> bool:
    return _formats(source) != _formats(lowered) or _adds_codes(source, lowered)


def ideal_source(source: Graph, lowered: Graph, weights: WeightTracer) -> Ideal:
    return _Source(source, weights.lossy and _formats(source) != _formats(lowered)).run()


def ideal_lowering(source: Graph, lowered: Graph, weights: WeightTracer) -> Ideal:
    """Constants are restored. If loss is allowed, quantisers that the source lacks no longer round."""
    return _Lowering(source, lowered, weights).run()


class _Idealiser:
    def __init__(self, graph: Graph, drops_quantize: bool) -> None:
        self.graph, self.b, self._drops_quantize = graph, TolerantBuilder(), drops_quantize

    def run(self) -> Ideal:
        b, graph = self.b, self.graph
        values = {
            x: b.input(name, x.shape, F32 if x.type.is_float else x.type.element)
            for name, x in graph.inputs.items()
        }
        values |= {x: self.constant(x, x.recipe) for x in graph.constants if x.recipe}
        for op in graph.ops:
            with b.at(op.name, op.sources):
                values.update(zip(op.results, self.op(op, [values[x] for x in op.operands])))
        return Ideal(b.build({name: values[x] for name, x in graph.outputs.items()}), values, b.tolerance)

    def constant(self, x: Value, recipe: Recipe) -> Value:
        """A pass may take a scalar such as 1.414 for the number that it rounds."""
        is_scalar = x.type.is_float and x.type.size == 1
        return self.b.inexact(plain(recipe), Tolerance(coarsest(recipe)) if is_scalar else None)

    def op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        b, attrs = self.b, {name: _IDEAL_ATTRIBUTES.get(name, attr) for name, attr in op.attrs.items()}
        if attrs.get("to") in (F32, F16, BF16):
            if op.kind in ("cast", "dequantize"):
                return [b.convert(operands[0], F32)]
            attrs["to"] = None if is_matrix(op) else F32
        cached = any(user.kind == "update" for user in self.graph.users.get(op.results[0], ()))
        if op.kind == "quantize" and self._drops_quantize and not cached:
            return operands
        if op.kind == "pow":
            b.tolerance.pop(operands[1], None)  # a negative base needs an exact exponent
        if op.kind == "matmul":
            operands, attrs["transpose_b"] = self._factors(op, operands)
        return b.emit(op.kind, operands, attrs).results

    def _factors(self, op: Op, operands: list[Value]) -> tuple[list[Value], bool]:
        """A product's operands as real numbers, with constant weights always as `[N, K]`."""
        b, (x, w, *start), stored = self.b, operands, op.operands[1]
        if stored.type.quantised:
            if not all(each.type.is_float for each in (op.result, *start)):
                return [
                    x,
                    stored if stored.recipe else w,
                    *start,
                ], True  # an integer accumulator counts codes
            x, w = b.convert(x, F32), b.convert(w, F32)
        if not (w.recipe and w.rank == 2) or op.attrs["transpose_b"]:
            return [x, w, *start], op.attrs["transpose_b"]
        tolerance = b.tolerance.get(w)
        return [
            x,
            b.inexact(w.recipe.transpose((1, 0)), tolerance and tolerance.transpose((1, 0))),
            *start,
        ], True


class _Source(_Idealiser):
    def __init__(self, graph: Graph, drops_quantize: bool) -> None:
        super().__init__(graph, drops_quantize)
        self._varying = varying(graph)

    def op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """A lowering may fold what the source makes from constants, with the source's rounding in it."""
        results, dtype = super().op(op, operands), op.results[0].type.element
        if op.results[0] in self._varying or dtype not in (F16, BF16):
            return results
        b, (unit, spacing) = self.b, roundoff(DType(str(dtype)))
        return [b.add(b.mul(results[0], b.within(1, 2 * unit)), b.within(0, spacing)), *results[1:]]


class _Lowering(_Idealiser):
    def __init__(self, source: Graph, lowered: Graph, weights: WeightTracer) -> None:
        super().__init__(lowered, weights.lossy and _formats(source) != _formats(lowered))
        self._weights, self._near = weights, weights.near(source)
        codes = weights.lossy and _adds_codes(source, lowered)
        self._unround = Unrounder(self.b, source, self._near) if codes else None

    def constant(self, x: Value, recipe: Recipe) -> Value:
        restored = self._weights.restored(x)
        # A rounding can be new to this piece though an earlier pass made the same one for another reader.
        if self._near.derives(x) if restored else x.type.size < RECOGNISABLE:
            restored = self._near.restored(x)
        if restored:
            return self.b.constant(restored)
        wide = plain(recipe)
        stored = coarsest(recipe) if self._weights.lossy else recipe if x.type.is_float else wide
        return self.b.inexact(wide, Tolerance(stored) if wide.type.is_float else None)

    def op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return (self._unround and self._unround(op, operands)) or super().op(op, operands)
