"""What the builders of all importers share: names for reports, and values that must be known at import."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError
from npusim.frontends.problems import NeedsConstants, listed
from npusim.ir import Array, Builder, DType, Graph, Held, Op, Recipe, Value, decomposition
from npusim.ir.graph import SMALL
from npusim.ir.traits import is_composite, is_product, is_view, primitives
from npusim.ir.walk import cone
from npusim.limits import MAX_IMPORT_WORK
from npusim.ops import evaluate
from npusim.ops.folding import FoldingBuilder
from npusim.ops.layout import check_table, table


class ImportBuilder(FoldingBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Value, Array] = {}
        self._shared: dict[Recipe, Value] = {}
        self._varying: set[Value] = set()
        self._entries = self._work = 0
        self.scales: dict[Value, tuple[float, int]] = {}

    def build(self, outputs: Mapping[str, Value], states: Mapping[str, str] | None = None) -> Graph:
        scales = {x.name: stated for x, stated in self.scales.items()}
        return replace(super().build(outputs, states), scales=scales)

    def coded(self, codes: Value, scale: Value, zero: Value) -> Value:
        """Records what codes stand for, where the ops keep only ratios of scales. The first statement counts."""
        step, point = scale.small(), zero.small()
        if step is not None and point is not None and step.size == point.size == 1:
            self.scales.setdefault(codes, (float(step.item()), int(point.item())))
        return codes

    def _append(self, op: Op) -> None:
        super()._append(op)
        if is_composite(op):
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

    @contextmanager
    def node(self, name: str, sources: Sequence[str]) -> Iterator[None]:
        """The ops added inside stand for one node. The one that does its work takes the node's plain name."""
        first = len(self.ops)
        with self.at(name, sources):
            yield
        if ops := self.ops[first:]:
            main = max(ops, key=lambda op: (is_product(op), is_composite(op), not is_view(op)))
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
            part = cone([value], self._known)
            self._require_known(part, role)
            given = {name: self._known[x] for name, x in part.inputs.items()}
            (result,) = evaluate(part, given, rounded=True).values()
            self._known[value] = np.asarray(result).astype(value.dtype.numpy)
        return self._known[value]

    def _require_known(self, part: Graph, role: str) -> None:
        if inputs := {x.name for x in part.inputs.values() if x not in self._known}:
            raise NeedsConstants(
                f"its {role} must be known at import, but depends on the values of {listed(sorted(inputs))}; "
                "fix those with --constant NAME=VALUE",
                inputs,
            )
        for op in primitives(part.ops):
            check_table(size := max(x.type.size for x in (*op.operands, *op.results)))
            self._work += max(size, SMALL)  # a small op takes as long
            if self._work > MAX_IMPORT_WORK:
                raise NpusimError(f"working out its {role} is past the limit of {MAX_IMPORT_WORK:,} elements")


def outlined(
    ops: Sequence[Op], given: Sequence[Value], results: Sequence[Value]
) -> tuple[Graph, list[Value]]:
    """Ops as a graph of their own, and its operands: `given`, then all else that they read but single numbers."""
    body, inside = Builder(), dict[Value, Value]()
    operands: list[Value] = []

    def within(x: Value) -> Value:
        if x not in inside and not (x.recipe and x.type.size == 1):
            inside[x] = body.input(f"in{len(operands)}", x.shape, x.type.element)
            operands.append(x)
        return inside.get(x, x)

    for x in given:
        within(x)
    for op in ops:
        inside.update(zip(op.results, body.copy(op, list(map(within, op.operands))).results))
    return body.build({f"out{index}": within(x) for index, x in enumerate(results)}), operands
