"""Turns ops on constants into constants. Only exact and correctly rounded ops fold, so no bit changes."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from npusim.errors import MissingWeights
from npusim.ir import (
    I32,
    Array,
    Box,
    Builder,
    Data,
    Extent,
    Held,
    Op,
    Recipe,
    Shape,
    TensorType,
    Value,
    definition,
)
from npusim.ir.builder import Operand
from npusim.ir.graph import SMALL
from npusim.ir.recipes import as_slices
from npusim.ir.traits import is_composite, is_elementwise, is_matrix, is_view, primitives, ulps
from npusim.ops.declare import ROUNDED
from npusim.ops.reference import evaluate_op, widen
from npusim.ops.views import slice_box

# A lazy recipe is evaluated as a tree, so a chain of them must not grow without bound.
_MAX_STEPS = 64
_BLOCK = 1 << 16  # elements


@dataclass(frozen=True)
class Computed(Recipe):
    """An exact op applied to other recipes."""

    kind: str
    attrs: tuple[tuple[str, Any], ...]
    operands: tuple[Recipe, ...]
    result: TensorType

    @property
    def type(self) -> TensorType:
        return self.result

    @cached_property
    def steps(self) -> int:
        return 1 + sum(map(_steps, self.operands))

    @cached_property
    def _by_element(self) -> bool:
        b = Builder()
        return is_elementwise(b.emit(self.kind, list(map(b.constant, self.operands)), dict(self.attrs)))

    def make(self, box: Box) -> Data:
        if self._by_element:
            return self._in_blocks([np.asarray(x.make(_within(box, x.type))) for x in self.operands])
        return np.asarray(self._apply([x.array() for x in self.operands])[as_slices(box)])

    def _in_blocks(self, arrays: list[Array]) -> Array:
        """Each step makes a float64 copy, so a large table is worked on in rows that stay in the cache."""
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        if prod(shape) <= _BLOCK:
            return self._apply(arrays)
        result, step = np.empty(shape, self.result.dtype.numpy), max(_BLOCK // prod(shape[1:]), 1)
        cut = [x.ndim == len(shape) and len(x) > 1 for x in arrays]
        for rows in (slice(start, start + step) for start in range(0, shape[0], step)):
            result[rows] = self._apply([x[rows] if is_cut else x for x, is_cut in zip(arrays, cut)])
        return result

    def _apply(self, arrays: list[Array]) -> Array:
        # An op and its results refer to each other, so constants would outlive this call with their arrays.
        operands = [Value(x.type.with_shape(data.shape), "operand") for x, data in zip(self.operands, arrays)]
        return _evaluated(Builder().emit(self.kind, operands, dict(self.attrs)), arrays)


def _within(box: Box, operand: TensorType) -> Box:
    """The part of a broadcast operand that a box of the result reads."""
    wanted = box[len(box) - operand.rank :]
    return tuple(
        range(1) if size == 1 and indices else indices for size, indices in zip(operand.shape, wanted)
    )


def _steps(recipe: Recipe) -> int:
    count = 0
    while source := getattr(recipe, "source", None):
        recipe, count = source, count + 1
    return count + (recipe.steps if isinstance(recipe, Computed) else 0)


def _evaluated(op: Op, arrays: list[Array]) -> Array:
    (result,) = evaluate_op(op, [widen(np.asarray(x)) for x in arrays], rounded=True)
    return np.asarray(result).astype(op.result.dtype.numpy)


def _may_fold(op: Op) -> bool:
    if op.kind == "dequantize_linear":  # a bias folds, but weights are to stay codes
        return op.result.rank <= 1 or op.operands[0].dtype is I32
    if op.kind == "fused" or any(isinstance(x, Extent) for x in op.attrs.values()):
        return False
    return all(ulps(x) <= ROUNDED and not is_matrix(x) for x in primitives([op]))


def folded(op: Op) -> Recipe | None:
    """The recipe for the result of an op on constants, or None if it has to run.

    Small operands are read at once. Large ones are not read, and fold only if that takes no more memory.
    """
    recipes = [x.recipe for x in op.operands if x.recipe is not None and not x.type.quantised]
    if len(recipes) < len(op.operands) or len(op.results) != 1:
        return None
    result = op.result.type
    if not _may_fold(op):
        return None
    if any(isinstance(size, Extent) for value in (*op.operands, op.result) for size in value.shape):
        return None
    if result.size <= SMALL:
        arrays = [array for x in op.operands if (array := x.small()) is not None]
        if len(arrays) == len(recipes):
            return Held(_evaluated(op, arrays))
    return _lazy(op, recipes) if sum(map(_steps, recipes)) < _MAX_STEPS else None


def viewed(op: Op, recipe: Recipe) -> Recipe | None:
    """A view of a constant, as a constant. A broadcast has none, since it would take more memory."""
    if op.kind == "reshape":
        return recipe.reshape(op.attrs["shape"])
    if op.kind == "transpose":
        return recipe.transpose(op.attrs["perm"])
    return recipe.crop(slice_box(op)) if op.kind == "slice" else None


def _lazy(op: Op, recipes: list[Recipe]) -> Recipe | None:
    if is_view(op):
        return viewed(op, recipes[0])
    result = op.result.type
    grows = result.rank > 1 and result.size > SMALL and result.nbytes > sum(x.type.nbytes for x in recipes)
    if grows or not (is_elementwise(op) or is_composite(op) or definition(op.kind).access == "whole"):
        return None
    return Computed(op.kind, tuple(op.attrs.items()), tuple(recipes), result)


def repeated(number: Recipe, shape: Shape) -> Recipe:
    """A constant of one element, repeated to a shape."""
    return Computed("broadcast", (("shape", shape),), (number.reshape(()),), number.type.with_shape(shape))


class FoldingBuilder(Builder):
    """A builder that gives a constant in place of each op that folds."""

    def op(self, kind: str, /, *operands: Operand, **attrs: Any) -> Value:
        if all(x.recipe for x in operands if isinstance(x, Value)):
            trial = Builder()
            trial.op(kind, *operands, **attrs)
            if recipe := folded(trial.ops[0]):
                return self.constant(recipe)
        return super().op(kind, *operands, **attrs)


def vector_values(value: Value) -> Array | None:
    """Like `Value.small`, but it also reads vectors of any length, such as per-channel zero points."""
    if value.recipe is None or value.type.size > max(SMALL, *value.shape, 1):
        return None
    try:
        return value.recipe.array()
    except MissingWeights:
        return None


def is_zero(vector: Value) -> bool:
    """Whether a vector is known to be all zeros."""
    values = vector_values(vector) if vector.type.size <= max(vector.shape, default=1) else None
    return values is not None and not values.any()


def is_filled(x: Value, number: float) -> bool:
    """Whether a value is a small constant that holds one number throughout, or a broadcast of such."""
    if x.producer and x.producer.kind == "broadcast":
        return is_filled(x.producer.operands[0], number)
    return (known := x.small()) is not None and bool((known == number).all())
