"""Where the elements of a tensor lie in memory."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, DType, Extent, Shape, Value
from npusim.runtime.planning.arguments import Argument


class View(NamedTuple):
    address: Argument
    dtype: DType
    shape: Shape  # Capacities, as plain integers.
    strides: Shape  # In elements.
    sizes: tuple[Argument, ...]  # How many entries of each axis are valid.
    zero: int = 0  # What has been added to each integer, for a product that wants the other signedness.

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return 0 in self.shape or all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == 1

    def transpose(self, perm: Iterable[int]) -> "View":
        """Also drops the axes that `perm` leaves out, keeping their first entry."""
        axes = list(perm)
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
            sizes=tuple(self.sizes[axis] for axis in axes),
        )

    def without(self, axis: int) -> "View":
        return self.transpose(other for other in range(len(self.shape)) if other != axis)

    def broadcast(self, shape: Shape, sizes: tuple[Argument, ...]) -> "View":
        kept = (stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides))
        strides = (*[0] * (len(shape) - len(self.shape)), *kept)
        return self._replace(shape=shape, strides=strides, sizes=sizes)

    def part(self, axis: int, start: Argument, like: "View") -> "View":
        """The entries from `start` along an axis, in the shape of another view."""
        address = self.address + start * (self.strides[axis] * self.itemsize)
        return self._replace(address=address, shape=like.shape, sizes=like.sizes)

    def cropped(self, axis: int, start: int, size: int) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        sizes = (*self.sizes[:axis], size, *self.sizes[axis + 1 :])
        return self.part(axis, start, self._replace(shape=shape, sizes=sizes))

    def reshape(self, shape: Shape, sizes: tuple[Argument, ...]) -> "View | None":
        """The same memory under a new shape, if strides can express it."""
        if self.is_dense:
            return View(self.address, self.dtype, shape, dense_strides(shape), sizes)
        runs = merged(Axis(size, size, (stride,)) for size, stride in zip(self.shape, self.strides))
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, _, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.address, self.dtype, shape, tuple(reversed(strides)), sizes)


class Axis(NamedTuple):
    """One axis of several tensors that are walked in step."""

    capacity: int
    size: Argument
    strides: tuple[int, ...]


def axes_of(views: Sequence[View]) -> list[Axis]:
    """The axes of views of one shape, with strides in bytes."""
    strides = zip(*([stride * view.itemsize for stride in view.strides] for view in views))
    return list(map(Axis, views[0].shape, views[0].sizes, strides))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk in as few axes as can be. An axis with an extent has gaps, so none merges into it."""
    result: list[Axis] = []
    for axis in axes:
        if axis.capacity == 1:
            continue
        spans = tuple(stride * axis.capacity for stride in axis.strides)
        if result and isinstance(axis.size, int) and result[-1].strides == spans:
            outer = result.pop()
            axis = Axis(outer.capacity * axis.capacity, outer.size * axis.size, axis.strides)
        result.append(axis)
    return result


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides that leave no gaps, with the axes nested as in `order`, or else row-major."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def offsets(shape: Iterable[int], strides: Iterable[int]) -> Array:
    """The offset of each index of `shape`, in row-major order."""
    result = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        result = np.add.outer(result, np.arange(size) * stride).ravel()
    return result


def has_extent(value: Value) -> bool:
    return any(isinstance(size, Extent) for size in value.shape)


def host_bytes(shape: Shape, dtype: DType) -> int:
    return prod(shape) * dtype.numpy.itemsize
