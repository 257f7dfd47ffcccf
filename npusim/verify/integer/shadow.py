"""Evaluates pieces of the source on the very values that the lowering has computed."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_

import numpy as np

from npusim.ir import Array, Data, Graph, Op, Value
from npusim.ir.traits import is_product
from npusim.ir.walk import cone
from npusim.ops.reference import evaluate_op
from npusim.verify.graphs import run, varying
from npusim.verify.integer.constants import HALF_STEP, Rounded, Stored, constant_array, rounded_form
from npusim.verify.links import Link
from npusim.verify.measure import relative_error
from npusim.verify.params import is_code

_MAX_AHEAD = 96  # source ops that one region may stand for
_KEPT = 24  # ops whose results are kept, since neighbouring values of the lowering have the same candidates


@dataclass(frozen=True, eq=False)
class Anchor:
    """A value of the lowering that is known to stand for one of the source."""

    value: Value
    link: Link
    data: Data
    trusted: bool = True
    """False for a wrong value whose link is a guess. A failure right after it may be no fault of its own."""

    @cached_property
    def decoded(self) -> Data:
        return self.link.as_source(self.data)


Anchors = Mapping[Value, Anchor]  # by source value
_Needs = dict[Value, frozenset[Op] | None]


def jittered(op: Op, results: Sequence[Data], rng: np.random.Generator | None) -> Sequence[Data]:
    """An op's results, with any codes that it rounds moved by one: at random, or all upward without `rng`."""
    x, codes = op.results[0], results[0]
    if not is_code(x) or (all(map(is_code, op.operands)) and op.kind != "table"):
        return results
    assert isinstance(codes, np.ndarray)
    moves = rng.integers(0, 2, x.shape) * 2 - 1 if rng else 1
    return np.clip(codes + moves, *x.dtype.range), *results[1:]


class Shadow:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._varying = graph, varying(graph)
        self._places = {op: index for index, op in enumerate(graph.ops)}
        self._products = {op for op in graph.ops if is_product(op)}
        self._results: OrderedDict[Op, tuple[Sequence[Data], Sequence[Data]]] = OrderedDict()
        self._constants: OrderedDict[tuple[Value, tuple[Value, ...]], Data] = OrderedDict()
        self.rounded: dict[Value, Rounded] = {}
        """The constants of the source that the lowering was found to hold in a rounded form."""

    def candidates(
        self, cuts: Sequence[Anchor], anchors: Anchors, most: int
    ) -> Iterator[tuple[Value, Graph]]:
        """The values that follow from some anchors by at most so many products, in order, with their ops."""
        needs: _Needs = {}
        starts = [cut.link.source for cut in cuts]
        reached, pending = dict.fromkeys(starts), list(starts)
        while pending and len(reached) < _MAX_AHEAD:
            for x in (x for op in self.graph.users.get(pending.pop(0), ()) for x in op.results):
                if x not in reached and self._needed(x, anchors, most, needs) is not None:
                    reached[x] = None
                    pending.append(x)
        for x in sorted(reached, key=lambda x: self._places[x.producer] if x.producer else -1):
            yield x, cone([x], anchors, None if x in starts else x)

    def _needed(
        self, x: Value, anchors: Anchors, most: int, needs: _Needs, depth: int = 0
    ) -> frozenset[Op] | None:
        """The products that a value takes, or None if they are too many. As a closure it would refer to itself,
        and keep the anchors' tensors until the next search for garbage."""
        op = x.producer
        if op is None or x not in self._varying or (depth and x in anchors):
            return frozenset()
        if x not in needs:
            own = frozenset([op]) & self._products
            found = own if len(own) <= most and depth < _MAX_AHEAD else None
            for operand in op.operands:
                more = self._needed(operand, anchors, most, needs, depth + 1) if found is not None else None
                found = None if found is None or more is None or len(found | more) > most else found | more
            needs[x] = found
        return needs[x]

    def value(self, piece: Graph, anchors: Anchors, stored: Sequence[Stored]) -> Data:
        """A piece's result. Its constants are rounded as those among `stored` are."""
        held = {x: anchors[x].decoded for x in piece.inputs.values()}
        for op in (op for op in piece.ops if op.results[0] in self._varying):
            operands = [held[x] if x in held else self._constant(x, stored) for x in op.operands]
            known, results = self._results.pop(op, ((), ()))
            if not (known and all(map(is_, known, operands))):
                results = evaluate_op(op, operands)
            self._results[op] = operands, results
            held.update(zip(op.results, results))
        for cache in (self._results, self._constants):
            while len(cache) > _KEPT:
                cache.popitem(last=False)
        (result,) = piece.outputs.values()
        return held[result] if result in held else self._constant(result, stored)

    def shaken(
        self, piece: Graph, anchors: Anchors, stored: Sequence[Stored], rng: np.random.Generator
    ) -> Data:
        """The same, with everything that is not known exactly moved by as much as it may be off."""

        def signs(shape: tuple[int, ...]) -> Array:
            return rng.integers(0, 2, shape) * 2.0 - 1

        def constant(x: Value) -> Data:
            data, rounded = self._constant(x, stored), self.rounded.get(x)
            if not (isinstance(data, np.ndarray) and x.type.is_float):
                return data
            if rounded and rounded.stored.value in (each.value for each in stored):
                return np.asarray(data * (1 + rounded.uncertainty * signs(rounded.uncertainty.shape)))
            if x.type.size == 1 or not np.isfinite(data).all():
                return data
            return np.asarray(data + HALF_STEP * np.abs(data).max(initial=0) * rng.uniform(-1, 1, data.shape))

        held = {x: anchors[x].decoded for x in piece.inputs.values()}
        for x, data in held.items():
            if (params := anchors[x].link.params) and params.uncertainty and isinstance(data, np.ndarray):
                held[x] = data * (1 + params.uncertainty * signs(()))
        (result,) = piece.outputs.values()
        for op in (op for op in piece.ops if op.results[0] in self._varying):
            results = evaluate_op(op, [held[x] if x in held else constant(x) for x in op.operands])
            held.update(zip(op.results, results if result in op.results else jittered(op, results, rng)))
        return held[result] if result in held else constant(result)

    def _constant(self, x: Value, stored: Sequence[Stored]) -> Data:
        alike = [each for each in stored if each.value.type.size == x.type.size and x.type.is_float]
        key = x, tuple(each.value for each in alike)
        if key not in self._constants:
            data = constant_array(x) if x.type.is_float else run(cone([x]), {})[0]
            if alike and isinstance(data, np.ndarray) and (found := rounded_form(data, alike)):
                error, data = relative_error(found.values, data), found.values
                self.rounded[x] = replace(found, values=data.astype(np.float32), error=error)
            self._constants[key] = data
        self._constants.move_to_end(key)
        return self._constants[key]
