"""Scales and what follows from them, worked out only when a run needs them.

They depend on weights and on calibration samples, and an estimate may have neither.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from npusim.errors import MissingWeights
from npusim.ir import I8, I32, Array, Builder, DType, Shape, Source, TensorType, Value
from npusim.ir.recipes import as_slices
from npusim.quant.fixed_point import multiplier_and_shift


class Lazy:
    """A float64 array of known shape: a function of other such arrays, by default element by element."""

    def __init__(self, function: Callable[..., Any], *operands: "Lazy", shape: Shape | None = None) -> None:
        self._function, self._operands = function, operands
        self.shape: Shape = np.broadcast_shapes(*(x.shape for x in operands)) if shape is None else shape

    @staticmethod
    def of(x: "Lazy | Value | Array | float") -> "Lazy":
        if isinstance(x, Value):
            assert x.recipe is not None
            return Lazy(x.recipe.array, shape=x.shape)
        return x if isinstance(x, Lazy) else Lazy(lambda: x, shape=np.shape(x))

    @cached_property
    def values(self) -> Array:
        with np.errstate(all="ignore"):
            made = self._function(*(x.values for x in self._operands))
        return np.asarray(made, np.float64).reshape(self.shape)

    def known(self) -> Array | None:
        """The values, unless the weights or the samples that they need are absent."""
        try:
            return self.values
        except MissingWeights:
            return None

    def __add__(self, other: "Lazy | Value | float") -> "Lazy":
        return Lazy(np.add, self, Lazy.of(other))

    def __mul__(self, other: "Lazy | Value | float") -> "Lazy":
        return Lazy(np.multiply, self, Lazy.of(other))

    def __truediv__(self, other: "Lazy | Value | float") -> "Lazy":
        return Lazy(np.divide, self, Lazy.of(other))

    def constant(self, b: Builder, dtype: DType, name: str) -> Value:
        """A constant of these values. Integers are rounded to the nearest."""

        def fetch(box: tuple[range, ...]) -> Array:
            values = self.values[as_slices(box)]
            return np.asarray(values if dtype.is_float else np.rint(values)).astype(dtype.numpy)

        return b.constant(Source(TensorType(self.shape, dtype), fetch), name)

    def fixed_point(self, b: Builder, name: str, bits: int = 32) -> tuple[Value, Value]:
        """The constants of a multiplier and a shift that stand for these values."""
        multiplier = Lazy(lambda real: multiplier_and_shift(real, bits)[0], self)
        shift = Lazy(lambda real: multiplier_and_shift(real, bits)[1], self)
        return multiplier.constant(b, I32, f"{name}.multiplier"), shift.constant(b, I8, f"{name}.shift")
