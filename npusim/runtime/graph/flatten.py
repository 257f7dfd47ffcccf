"""From any graph to one of ops that have a lowering, with its constant parts set aside."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from npusim.ir import Data, Graph, Op, Recipe, Value, decomposition, definition
from npusim.ops.views import slice_box
from npusim.runtime.graph.shortcuts import has_extent, shortcut, takes_unsigned, unsigned_form
from npusim.runtime.lowering import norms
from npusim.runtime.planning.plan import LOWERINGS
from npusim.runtime.planning.weights import Computed

# Their results would be far larger than their operands, so they are never stored as constants.
_EXPANDING = ("broadcast", "dequantize")


def flatten(graph: Graph, evaluate: Callable[[Graph], Data] | None) -> Graph:
    """Inlines composites, and computes each thing once.

    With `evaluate`, a result that depends on constants alone becomes a constant, which it works out on demand.
    """
    flattener = _Flattener(evaluate)
    results = list(map(flattener.settled, flattener.inline(graph, list(graph.inputs.values()))))
    return Graph(
        graph.inputs, _needed(flattener.ops, results), dict(zip(graph.outputs, results)), graph.states
    )


class _Flattener:
    def __init__(self, evaluate: Callable[[Graph], Data] | None) -> None:
        self.ops: list[Op] = []
        self._evaluate = evaluate
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        self._constant_ops: dict[Op | None, int] = {}  # With their places in order.
        self._constants: dict[Value, Value] = {}
        self._twins: dict[Value, Value] = {}  # The unsigned forms of signed codes.

    def inline(self, graph: Graph, operands: Sequence[Value], outer: Op | None = None) -> list[Value]:
        values = dict(zip(graph.inputs.values(), operands))
        for op in graph.ops:
            inner = tuple(values.get(operand, operand) for operand in op.operands)
            values.update(zip(op.results, self._add(op, inner, outer or op)))
        return [values.get(output, output) for output in graph.outputs.values()]

    def _add(self, op: Op, operands: tuple[Value, ...], outer: Op) -> Sequence[Value]:
        if op.kind not in LOWERINGS and definition(op.kind).composite:
            form = norms.host_form(op) if op.kind in norms.KINDS else None
            return self.inline(form or decomposition(op), operands, outer)
        if len(operands) == 1 and operands[0].recipe and (recipe := _viewed(op, operands[0].recipe)):
            return [Value(op.result.type, op.result.name, recipe=recipe)]
        attrs = op.attrs
        if op.kind in ("matmul", "conv") and takes_unsigned(op, *operands[:2]):
            operands, attrs = self._unsigned(op, operands, outer), {**attrs, "bias": 128}
        key = (op.kind, operands, *attrs.items())
        if key not in self._seen:
            new = Op(op.kind, operands, (), attrs, outer.name, outer.sources)
            new.results = self._seen[key] = tuple(Value(old.type, old.name, new) for old in op.results)
            if self._evaluate and self._is_constant(new, padding := _padding(new)):
                for filler in padding:
                    self._constant_ops.setdefault(filler, len(self._constant_ops))
                self._constant_ops[new] = len(self._constant_ops)
            else:
                if quicker := shortcut(new):
                    new.kind, new.operands, new.attrs = quicker
                new.operands = tuple(map(self.settled, new.operands))
                self.ops.append(new)
        return self._seen[key]

    def _unsigned(self, product: Op, operands: tuple[Value, ...], outer: Op) -> tuple[Value, ...]:
        """With the activations and any fill unsigned. As ops, that joins the region that makes them."""
        changed = list(operands)
        for place in (0, 2)[: len(operands) - 1 - product.attrs["resume"]]:
            if (codes := operands[place]) not in self._twins:
                form, source = unsigned_form(codes)
                (self._twins[codes],) = self.inline(form, [source], outer)
            changed[place] = self._twins[codes]
        return tuple(changed)

    def _is_constant(self, op: Op, padding: list[Op]) -> bool:
        return (
            all(x.recipe or x.producer in self._constant_ops or x.producer in padding for x in op.operands)
            and op.kind not in (*_EXPANDING, "extent")
            and not any(has_extent(value) for value in (*op.operands, *op.results))
        )

    def settled(self, value: Value) -> Value:
        """The value, or a constant in its place if it depends on constants alone."""
        if value.producer not in self._constant_ops:
            return value
        if value not in self._constants:
            self._constants[value] = Value(value.type, value.name, recipe=self._recipe(value))
        return self._constants[value]

    def _recipe(self, value: Value) -> Recipe:
        found, pending = set(), [value]
        while pending:
            op = pending.pop().producer
            if op and op in self._constant_ops and op not in found:
                found.add(op)
                pending += op.operands
        assert self._evaluate
        graph = Graph({}, tuple(sorted(found, key=self._constant_ops.__getitem__)), {"value": value})
        return Computed(value.type, partial(self._evaluate, graph))


def _padding(op: Op) -> list[Op]:
    """The broadcasts of constants that a concatenation takes, if they are at most half of it."""
    makers = [x.producer for x in op.operands if x.producer and op.kind == "concat"]
    fillers = [maker for maker in makers if maker.kind == "broadcast" and maker.operands[0].recipe]
    return (
        fillers if 2 * sum(filler.result.type.size for filler in fillers) <= op.results[0].type.size else []
    )


def _viewed(op: Op, recipe: Recipe) -> Recipe | None:
    """A view of a constant, as a constant."""
    if has_extent(op.operands[0]) or has_extent(op.results[0]):
        return None
    if op.kind == "reshape":
        return recipe.reshape(op.result.shape)
    if op.kind == "transpose":
        return recipe.transpose(op.attrs["perm"])
    return recipe.crop(slice_box(op)) if op.kind == "slice" else None


def _needed(ops: list[Op], outputs: list[Value]) -> tuple[Op, ...]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            kept.append(op)
    return tuple(reversed(kept))
