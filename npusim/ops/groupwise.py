"""Groupwise constants that are put together from separate codes, scales and zero points."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from npusim.ir import Array, Box, Data, DType, Recipe, Shape, Source, TensorType, require
from npusim.ir.recipes import as_slices
from npusim.quant import Format, Quantised, integer
from npusim.quant.encodings import Encoding
from npusim.quant.format import ScaleType, ZeroKind


def scale_type(dtype: DType) -> ScaleType:
    require(dtype.is_float, f"expected float scales, not {dtype}")
    return cast(ScaleType, dtype.value)


@dataclass(frozen=True)
class OneScale(Recipe):
    """One scale or zero point, for each row."""

    source: Recipe
    shape: Shape

    @cached_property
    def type(self) -> TensorType:
        return self.source.type.with_shape(self.shape)

    def make(self, box: Box) -> Data:
        return np.broadcast_to(self.source.array().reshape(()), self.shape)[as_slices(box)]


@dataclass(frozen=True)
class Grouped(Recipe):
    """`(codes - zeros) * scales`, where scales and zeros have an entry for each group of the last axis."""

    group: int | None
    codes: Recipe
    scales: Recipe
    zeros: Recipe | None = None
    _: KW_ONLY
    encoding: Encoding | None = None  # by default the integers of the codes' dtype

    @cached_property
    def type(self) -> TensorType:
        codes, scales = self.codes.type, self.scales.type
        require(codes.rank and codes.dtype.is_integer, f"expected integer codes with an axis, not {codes}")
        zero: ZeroKind = "none" if self.zeros is None else "point"
        signed = codes.dtype.range[0] < 0
        format = Format(
            self.encoding or integer(codes.dtype.bits), signed, self.group, scale_type(scales.dtype), zero
        )
        expected = codes.with_axis(-1, format.groups(codes.shape[-1]))
        require(
            scales.shape == expected.shape, f"expected scales of shape {list(expected.shape)}, not {scales}"
        )
        require(self.zeros is None or self.zeros.type == expected, f"expected zero points of type {expected}")
        return codes.with_element(format)

    def by_columns(self) -> "Grouped | None":
        """The transposed matrix, if all its values share one scale."""
        if not isinstance(self.scales, OneScale) or self.zeros or self.type.rank != 2:
            return None
        scales = OneScale(self.scales.source, (self.type.shape[1], 1))
        return replace(self, codes=self.codes.transpose((1, 0)), scales=scales)

    def make(self, box: Box) -> Data:
        def rows(part: Recipe) -> Array:
            values = part.array(*as_slices(box[:-1]))
            return values if part is self.scales else values.astype(np.int8, copy=False)

        zeros = None if self.zeros is None else rows(self.zeros)
        whole = Quantised.from_codes(self.type.format, rows(self.codes), rows(self.scales), zeros)
        return whole[(*[slice(None)] * (len(box) - 1), as_slices(box)[-1])]


def piled(parts: Sequence[Recipe]) -> Recipe:
    """Matrices of one type, along a new first axis."""
    type = parts[0].type.with_shape((len(parts), *parts[0].type.shape))

    def fetch(box: Box) -> Data:
        made = [parts[index].make(box[1:]) for index in box[0] or range(1)]
        arrays = zip(*(x.arrays if isinstance(x, Quantised) else (x,) for x in made))
        return type.with_axis(2, len(box[2])).from_parts([np.stack(same)[: len(box[0])] for same in arrays])

    return Source(type, fetch)
