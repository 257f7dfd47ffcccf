"""Constants as lazy recipes: a source, then transforms. Any box of one can be made without the rest.

Recipes compare by structure and sources by identity, so two graphs that derive the same weights
from one source can share them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod

import ml_dtypes
import numpy as np

from npusim.errors import MissingWeights, NpusimError
from npusim.ir.types import F32, Array, Data, DType, Shape, TensorType
from npusim.quant import Quantised, Scheme, quantise

Box = tuple[range, ...]  # the wanted indices of every axis


def as_slices(box: Box) -> tuple[slice, ...]:
    # A range that counts down through index 0 stops below it, which a slice would count from the end.
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in box)


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _take(data: Data, box: Box) -> Data:
    return data[as_slices(box)] if box else data


def _plain(data: Data) -> Array:
    assert not isinstance(data, Quantised)
    return data


class Recipe(ABC):
    @property
    @abstractmethod
    def type(self) -> TensorType: ...

    @abstractmethod
    def make(self, box: Box) -> Data:
        """The values in a box. They may be a strided, read-only view."""

    def read(self, *index: slice) -> Data:
        """All values, or a slice of the leading axes: `read(slice(0, 64))` makes 64 rows."""
        whole = _whole(self.type.shape)
        return self.make(tuple(r[s] for r, s in zip(whole, index)) + whole[len(index) :])

    def array(self, *index: slice) -> Array:
        """`read` for a recipe that is not quantised."""
        return _plain(self.read(*index))

    def release(self) -> None:  # noqa: B027
        """Drops whatever it has kept from `make`, since no more will be read for now."""

    def cast(self, to: DType, keep_nonzero: bool = False) -> "Recipe":
        return self if self.type.element is to else Cast(self, to, keep_nonzero)

    def transpose(self, perm: Shape) -> "Recipe":
        if isinstance(self, Transposed):
            return self.source.transpose(tuple(self.perm[axis] for axis in perm))
        return self if perm == tuple(range(len(perm))) else Transposed(self, perm)

    def reshape(self, shape: Shape) -> "Recipe":
        if isinstance(self, Reshaped):
            return self.source.reshape(shape)
        return self if shape == self.type.shape else Reshaped(self, shape)

    def crop(self, box: Box) -> "Recipe":
        return self if box == _whole(self.type.shape) else Cropped(self, box)

    def quantise(self, scheme: Scheme) -> "Recipe":
        return Quantise(self, scheme)

    def dequantise(self) -> "Recipe":
        return Dequantise(self)


class Source(Recipe):
    """Values that `fetch` brings from a file or computes, when they are first needed."""

    def __init__(self, type: TensorType, fetch: Callable[[Box], Data]) -> None:
        self._type, self._fetch = type, fetch

    @property
    def type(self) -> TensorType:
        return self._type

    def make(self, box: Box) -> Data:
        return self._fetch(box)


def absent(type: TensorType, reason: str) -> Recipe:
    """A constant that has a shape and no values."""

    def fetch(box: Box) -> Data:
        raise MissingWeights(reason)

    return Source(type, fetch)


class Held(Recipe):
    """Values that are already in memory or mapped into it."""

    def __init__(self, data: Data) -> None:
        self.data, self._type = data, TensorType.of(data)

    @property
    def type(self) -> TensorType:
        return self._type

    def make(self, box: Box) -> Data:
        return _take(self.data, box)


@dataclass(frozen=True)
class Cast(Recipe):
    """Another dtype. Finite values saturate where they would overflow.

    With `keep_nonzero`, a float that would round to zero becomes the least number of its sign.
    """

    source: Recipe
    to: DType
    keep_nonzero: bool = False

    @cached_property
    def type(self) -> TensorType:
        return self.source.type.with_element(self.to)

    def make(self, box: Box) -> Data:
        values, held = _plain(self.source.make(box)), self.source.type.dtype
        (low, high), (least, greatest) = self.to.range, held.range
        if self.keep_nonzero:
            tiny = np.float32(ml_dtypes.finfo(self.to.numpy).smallest_subnormal)
            values = np.where((values != 0) & (np.abs(values) < tiny), np.copysign(tiny, values), values)
        if self.to.is_float and greatest > high:
            values = values.astype(np.float32, copy=False)
            values = np.where(np.isinf(values), values, np.clip(values, low, high))
        elif self.to.is_integer and (least < low or greatest > high):
            wide = values.astype(np.float64 if held.is_float else np.int64)
            values = np.clip(wide, max(low, least), min(high, greatest))
        return np.asarray(values).astype(self.to.numpy)


@dataclass(frozen=True)
class Transposed(Recipe):
    source: Recipe
    perm: Shape

    @cached_property
    def type(self) -> TensorType:
        held = self.source.type
        return TensorType(tuple(held.shape[axis] for axis in self.perm), held.dtype)

    def make(self, box: Box) -> Data:
        inner = tuple(box[self.perm.index(axis)] for axis in range(len(box)))
        return _plain(self.source.make(inner)).transpose(self.perm)


@dataclass(frozen=True)
class Reshaped(Recipe):
    source: Recipe
    shape: Shape

    @cached_property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.source.type.dtype)

    def make(self, box: Box) -> Data:
        if not (self.source.type.shape and box and all(box)):
            return _take(self.source.array().reshape(self.shape), box)
        # Make only the source rows that hold the wanted rows.
        rows = box[0]
        first, last = sorted((rows[0], rows[-1]))
        ours, theirs = prod(self.shape[1:]), prod(self.source.type.shape[1:])
        start, stop = first * ours, (last + 1) * ours
        flat = self.source.array(slice(start // theirs, -(-stop // theirs))).reshape(-1)
        block = flat[start % theirs :][: stop - start].reshape(-1, *self.shape[1:])
        return _take(block, (range(rows.start - first, rows.stop - first, rows.step), *box[1:]))


@dataclass(frozen=True)
class Cropped(Recipe):
    source: Recipe
    box: Box

    @cached_property
    def type(self) -> TensorType:
        return self.source.type.with_shape(tuple(map(len, self.box)))

    def make(self, box: Box) -> Data:
        return self.source.make(tuple(outer[inner] for outer, inner in zip(self.box, as_slices(box))))


@dataclass(frozen=True)
class Stacked(Recipe):
    """Parts joined along the first axis, such as the query, key and value weights of one layer."""

    parts: tuple[Recipe, ...]

    @cached_property
    def type(self) -> TensorType:
        return self.parts[0].type.with_axis(0, sum(part.type.shape[0] for part in self.parts))

    def make(self, box: Box) -> Data:
        rows = box[0]
        first, last = sorted((rows[0], rows[-1])) if rows else (0, -1)
        blocks, start = [], 0
        for part in self.parts:
            count = part.type.shape[0]
            wanted = range(count)[max(first - start, 0) : max(last + 1 - start, 0)]
            if wanted or not rows:
                blocks.append(part.make((wanted, *box[1:])))
            start += count
        if packed := [block for block in blocks if isinstance(block, Quantised)]:
            return Quantised.concatenate(packed)[(slice(None, None, rows.step),)]
        return np.concatenate(list(map(_plain, blocks)))[:: rows.step]


def _whole_rows(source: Recipe, box: Box) -> tuple[Data, Box]:
    """The full rows that a box touches, since groups run along them, and the box within those rows."""
    rows = source.make((*box[:-1], range(source.type.shape[-1])))
    return rows, (*_whole(rows.shape[:-1]), box[-1])


@dataclass(frozen=True)
class Quantise(Recipe):
    source: Recipe
    scheme: Scheme

    @cached_property
    def type(self) -> TensorType:
        return self.source.type.with_element(self.scheme.format)

    def make(self, box: Box) -> Data:
        rows, inner = _whole_rows(self.source, box)
        values = np.ascontiguousarray(_plain(rows), np.float32)
        if not np.isfinite(values).all():
            raise NpusimError(f"weights of type {self.source.type} hold inf or NaN and cannot be quantised")
        return _take(quantise(values, self.scheme.format, self.scheme.quantiser, self._peak), inner)

    @cached_property
    def _peak(self) -> float | None:
        """The largest magnitude, for a format that scales the whole tensor by it."""
        if not self.scheme.format.tensor_scaled or self.type.rank < 2:
            return None
        rows = self.type.shape[0]
        step = max(1, 2**22 * rows // max(self.type.size, 1))
        blocks = (self.source.array(slice(row, row + step)) for row in range(0, rows, step))
        return max((float(np.abs(block.astype(np.float32)).max(initial=0)) for block in blocks), default=0)


@dataclass(frozen=True)
class Dequantise(Recipe):
    source: Recipe

    @cached_property
    def type(self) -> TensorType:
        return self.source.type.with_element(F32)

    def make(self, box: Box) -> Data:
        rows, inner = _whole_rows(self.source, box)
        assert isinstance(rows, Quantised)
        return _take(rows.dequantise().astype(np.float32), inner)
