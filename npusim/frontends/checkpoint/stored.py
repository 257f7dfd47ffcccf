"""Tensors that lie in a file, and recipes that are made a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from npusim.ir import Array, Box, Data, Recipe, Shape, Source, TensorType, require
from npusim.ir.recipes import as_slices
from npusim.weight_files import WeightFile


@dataclass(frozen=True)
class Stored:
    """Where a tensor's elements are. `offset` counts bytes, and `strides` count elements."""

    file: WeightFile
    type: TensorType
    offset: int
    strides: Shape
    minifloat: Any = None  # the type in ml_dtypes of bytes that are floats

    @classmethod
    def row_major(cls, file: WeightFile, type: TensorType, offset: int) -> "Stored":
        return cls(file, type, offset, tuple(prod(type.shape[axis + 1 :]) for axis in range(type.rank)))

    def check_within(self, end: int) -> None:
        """Refuses a tensor that reaches past this byte of the file."""
        require(
            len(self.strides) == self.type.rank and min(self.offset, 0, *self.strides) >= 0, "bad strides"
        )
        last = sum((size - 1) * stride for size, stride in zip(self.type.shape, self.strides))
        reach = self.offset + (last + 1) * self.type.dtype.numpy.itemsize
        require(reach <= end or not self.type.size, f"a tensor ends {reach - end:,} bytes past its data")

    def fetch(self, box: Box) -> Data:
        return self.read(box)

    def read(self, box: Box) -> Array:
        """A copy of the box. The file is mapped only meanwhile, so that its pages do not stay resident."""
        dtype = self.type.dtype.numpy
        strides = [stride * dtype.itemsize for stride in self.strides]
        with self.file.unchanged():
            whole = np.ndarray(self.type.shape, dtype, self.file.mapped(), self.offset, strides)
            return np.array(whole[as_slices(box)])


def by_rows(type: TensorType, make: Callable[[slice], Data]) -> Recipe:
    """A recipe from a function that makes whole, consecutive rows."""

    def fetch(box: Box) -> Data:
        rows = box[0]
        first, last = sorted((rows[0], rows[-1])) if rows else (0, -1)
        block = make(slice(first, last + 1))
        return block[(slice(None, None, rows.step), *as_slices(box[1:]))]

    return Source(type, fetch)
