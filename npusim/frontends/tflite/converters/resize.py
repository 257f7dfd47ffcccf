"""Resampling images."""

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from npusim.frontends.flatbuffer import Bool
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.fixed_point import halved
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.scaling import rounded
from npusim.frontends.tflite.tensors import CODES, FLOATS, Tensor
from npusim.ir import F32, I16, I32, I64, U8, Array, DType, Value, require
from npusim.ops.layout import along, table

_FRACTION = 10  # bits of a coordinate in the integer kernel


class _Stretch(NamedTuple):
    """What happens to one axis."""

    axis: int
    size: int
    length: int
    aligns: bool  # the corners
    centres: bool  # pixels lie at halves

    @property
    def ratio(self) -> tuple[int, int]:
        return (
            (self.size - 1, self.length - 1) if self.aligns and self.length > 1 else (self.size, self.length)
        )

    @property
    def places(self) -> Array:
        """Where each output lies in the input, as float32 has it."""
        above, below = map(np.float32, self.ratio)
        return (np.arange(self.length, dtype=np.float32) + 0.5 * self.centres) * (above / below)

    def neighbours(self, sources: Array, one: int) -> list[tuple[Array, Array]]:
        """The lower and the upper one of each source coordinate, with their weights."""
        lower, upper = (np.clip(at, 0, self.size - 1) for at in (sources // one, -(-sources // one)))
        beyond = sources - lower * one
        return [(lower, one - beyond), (upper, beyond)]


def _stretches(b: OperatorBuilder, x: Tensor, sizes: Ints, aligns: bool, centres: bool) -> list[_Stretch]:
    require(x.rank == 4 and len(sizes) == 2 and min(sizes) > 0, "it takes images, a height and a width")
    b.reserve(sum(sizes))
    return [_Stretch(axis, x.shape[axis], sizes[axis - 1], aligns, centres) for axis in (1, 2)]


def _taken(b: OperatorBuilder, x: Value, indices: Array, axis: int) -> Value:
    return b.gather(x, table(b, indices, I32), axis=axis)


def _weighed(b: OperatorBuilder, x: Value, weights: Array, axis: int, dtype: DType) -> Value:
    return b.mul(b.convert(x, dtype), along(b, table(b, weights, dtype), axis, x.rank))


@converts("RESIZE_NEAREST_NEIGHBOR", options=74)
def resize_nearest_neighbor(
    b: OperatorBuilder, x: Tensor, size: Ints, *, align_corners: Bool, half_pixel_centers: Bool
) -> Value:
    y = x.value
    for stretch in reversed(_stretches(b, x, size, align_corners, half_pixel_centers)):
        nearest = rounded(stretch.places) if align_corners else np.floor(stretch.places)
        y = _taken(b, y, np.minimum(nearest, stretch.size - 1), stretch.axis)
    return y


def _bilinear_in_integers(b: OperatorBuilder, x: Value, stretches: list[_Stretch]) -> Value:
    y, one = x, 1 << _FRACTION
    for stretch, wide in zip(reversed(stretches), (I32, I64 if x.dtype is I16 else I32)):
        above, below = stretch.ratio
        step = (one * above + below // 2) // below
        sources = np.arange(stretch.length) * step + (step // 2 - one // 2) * stretch.centres
        taps = stretch.neighbours(sources, one)
        y = b.add(*(_weighed(b, _taken(b, y, at, stretch.axis), by, stretch.axis, wide) for at, by in taps))
    return b.cast(halved(b, y, 2 * _FRACTION), to=x.dtype)


def _bilinear_in_floats(b: OperatorBuilder, x: Value, stretches: list[_Stretch]) -> Value:
    """The four corners are weighed and added in the kernel's order, since ties are common."""
    rows, columns = (stretch.neighbours(stretch.places - 0.5 * stretch.centres, 1) for stretch in stretches)
    corners = (
        _weighed(b, _weighed(b, _taken(b, _taken(b, x, column, 2), row, 1), down, 1, F32), across, 2, F32)
        for (column, across), (row, down) in product(columns, rows)
    )
    return b.cast(b.add(reduce(b.add, corners), 0.5), to=x.dtype)


@converts("RESIZE_BILINEAR", takes=(*FLOATS, *CODES), options=15, skips=[0, 1])
def resize_bilinear(
    b: OperatorBuilder, x: Tensor, size: Ints, *, align_corners: Bool, half_pixel_centers: Bool
) -> Value:
    require(not (align_corners and half_pixel_centers), "it cannot both align corners and centre pixels")
    stretches = _stretches(b, x, size, align_corners, half_pixel_centers)
    if x.dtype.is_float:
        coordinates = (
            "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
        )
        return b.resize(x.value, axes=(1, 2), sizes=size, mode="linear", coordinates=coordinates)
    return (_bilinear_in_floats if x.dtype is U8 else _bilinear_in_integers)(b, x.value, stretches)
