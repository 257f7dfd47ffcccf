"""The builder that converters add their ops to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from npusim.frontends.onnx.problems import NeedsConstants, listed
from npusim.frontends.onnx.tensors import TensorReader
from npusim.ir import Array, DType, Graph, Held, Op, Recipe, Value, decomposition, definition
from npusim.ops import evaluate
from npusim.ops.folding import FoldingBuilder
from npusim.ops.layout import check_table, table

_PRODUCTS = ("matmul", "conv", "matmul_integer", "conv_integer", "attention")


class NodeBuilder(FoldingBuilder):
    """Also knows the opset of the node at hand, and which of its outputs the model names."""

    def __init__(self, tensors: TensorReader) -> None:
        super().__init__()
        self.tensors = tensors
        self.opset = 0
        self.outputs: Sequence[str] = ()
        self._known: dict[Value, Array] = {}
        self._shared: dict[Recipe, Value] = {}
        self._varying: set[Value] = set()
        self._entries = 0

    def _append(self, op: Op) -> None:
        super()._append(op)
        if definition(op.kind).composite:
            self.reserve(sum(x.type.size for x in decomposition(op).constants if x.rank))
        if any(map(self.varies, op.operands)):
            self._varying.update(op.results)

    def varies(self, value: Value) -> bool:
        """Whether a value depends on the values of an input."""
        return value in self._varying if value.producer else value.recipe is None

    def reserve(self, entries: int) -> None:
        """To be called before computing something whose size the model chooses."""
        check_table(self._entries + entries)
        self._entries += entries

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    @contextmanager
    def node(self, name: str, sources: Sequence[str], opset: int, outputs: Sequence[str]) -> Iterator[None]:
        """The ops added inside stand for one node. The one that does its work takes the node's plain name."""
        self.opset, self.outputs, first = opset, outputs, len(self.ops)
        with self.at(name, sources):
            yield
        if ops := self.ops[first:]:
            main = max(ops, key=lambda op: (op.kind in _PRODUCTS, definition(op.kind).composite))
            main.name, ops[0].name = ops[0].name, main.name

    def table(self, values: ArrayLike, dtype: DType) -> Value:
        return table(self, values, dtype)

    def shared(self, recipe: Recipe, name: str) -> Value:
        """One constant for equal recipes, so that weights which two nodes use are stored and counted once."""
        return self._shared.setdefault(recipe, self.constant(recipe, name))

    def recipe(self, value: Value, role: str) -> Recipe:
        """The recipe of an operand that has to be a constant."""
        return value.recipe or Held(self.known(value, role))

    def known(self, value: Value, role: str) -> Array:
        """The contents of an operand that decides a shape. They may come from ops that did not fold."""
        self.reserve(value.type.size)
        if value.recipe is not None:
            return value.recipe.array()
        if value not in self._known:
            ops = self._computing(value, role)
            earlier = {str(id(x)): x for op in ops for x in op.operands if x in self._known}
            given = {name: self._known[x] for name, x in earlier.items()}
            result = evaluate(Graph(earlier, ops, {"value": value}), given, rounded=True)["value"]
            self._known[value] = np.asarray(result).astype(value.dtype.numpy)
        return self._known[value]

    def _computing(self, value: Value, role: str) -> tuple[Op, ...]:
        """The ops that lead from what is known to a value, in order."""
        ops: dict[Op, None] = {}
        inputs: set[str] = set()
        pending = [(value, False)]
        while pending:
            x, ready = pending.pop()
            if x.producer is None:
                inputs.update(() if x.recipe else (x.name,))
            elif ready:
                ops[x.producer] = None
            elif x.producer not in ops and x not in self._known:
                pending += [(x, True), *((operand, False) for operand in x.producer.operands)]
        if inputs:
            raise NeedsConstants(
                f"its {role} must be known at import, but depends on the values of {listed(sorted(inputs))}; "
                "fix those with --constant NAME=VALUE",
                inputs,
            )
        self.reserve(sum(x.type.size for op in ops for x in (*op.operands, *op.results)))
        return tuple(ops)
