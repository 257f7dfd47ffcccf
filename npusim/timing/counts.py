"""Arithmetic on sizes. A size may be an array, so that a search can cost many tilings at once."""

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any

import numpy as np

from npusim.ir import DType, Op, Value, definition
from npusim.ops.tiling import Tiling, valid_size
from npusim.quant import Format

Count = Any  # a number, or an array of them

_ROUNDING = 1e-9  # so that a quotient that is whole on paper is not rounded up


def up(x: Count) -> Count:
    return np.ceil(x - _ROUNDING) if type(x) is np.ndarray else ceil(x - _ROUNDING)


def larger(a: Count, b: Count) -> Count:
    if type(a) is np.ndarray or type(b) is np.ndarray:
        return np.maximum(a, b)
    return a if a >= b else b


def smaller(a: Count, b: Count) -> Count:
    if type(a) is np.ndarray or type(b) is np.ndarray:
        return np.minimum(a, b)
    return a if a <= b else b


def down(x: Count) -> Count:
    return -up(-x)


def nbytes(element: DType | Format, shape: Sequence[Count]) -> Count:
    """`TensorType.nbytes`, for sizes that may be arrays."""
    if isinstance(element, DType):
        return up(prod(shape) * (element.bits / 8))
    if not isinstance(shape[-1], np.ndarray):
        return prod(shape[:-1]) * element.row_bytes(shape[-1])
    lengths, which = np.unique(shape[-1], return_inverse=True)
    return prod(shape[:-1]) * np.array([element.row_bytes(int(length)) for length in lengths])[which]


def tile_shape(tiling: Tiling, value: Value, steps: Mapping[str, Count]) -> list[Count]:
    """The largest part of a value that a tile needs, when dimensions are cut into `steps`."""
    shape = []
    for size, axis in zip(map(int, value.shape), tiling.axes[value]):
        if not axis or axis.dim not in steps:
            shape.append(size)
        elif axis.plain:
            shape.append(steps[axis.dim])
        else:
            reach = (up(steps[axis.dim] / axis.per) - 1) * axis.stride + axis.span
            # A dimension that is not cut takes the whole axis, even rows that a stride passes over.
            uncut = steps[axis.dim] >= int(tiling.dims[axis.dim].size)
            shape.append(smaller(size, larger(reach, size * uncut)))
    return shape


def macs(op: Op, extents: Mapping[str, int]) -> int:
    """The useful multiply-adds of a matrix op: none for padding or for hidden keys."""
    count = definition(op.kind).macs
    assert count
    return count(
        op, [tuple(valid_size(size, extents) for size in x.shape) for x in (op.result, *op.operands)]
    )
