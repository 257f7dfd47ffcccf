"""Element types, shapes and tensor types."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.errors import NpusimError
from npusim.limits import MAX_ELEMENTS, MAX_RANK
from npusim.quant import Format, Quantised

Array = NDArray[Any]
Data = Array | Quantised
Shape = tuple[int, ...]


class DType(StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    I4 = "i4"
    U4 = "u4"
    I8 = "i8"
    U8 = "u8"
    I16 = "i16"
    U16 = "u16"
    I32 = "i32"
    I64 = "i64"
    BOOL = "bool"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @cached_property
    def bits(self) -> int:
        """The width on the target. The host gives a 4-bit value a whole byte."""
        return 4 if self in ("i4", "u4") else 8 * self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self in ("f32", "f16", "bf16")

    @cached_property
    def is_integer(self) -> bool:
        return self[0] in "iu"

    @cached_property
    def range(self) -> tuple[Any, Any]:
        """The least and the greatest finite value."""
        if self.is_float:
            greatest = float(ml_dtypes.finfo(self.numpy).max)
            return -greatest, greatest
        if self.is_integer:
            return int(ml_dtypes.iinfo(self.numpy).min), int(ml_dtypes.iinfo(self.numpy).max)
        return False, True

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "DType":
        if dtype not in _BY_NUMPY:
            known = ", ".join(map(str, _BY_NUMPY))
            raise NpusimError(f"{dtype} tensors are not supported; convert to one of {known}")
        return _BY_NUMPY[dtype]


F32, F16, BF16, I4, U4, I8, U8, I16, U16, I32, I64, BOOL = DType
_NUMPY: dict[DType, np.dtype[Any]] = {
    F32: np.dtype(np.float32),
    F16: np.dtype(np.float16),
    BF16: np.dtype(ml_dtypes.bfloat16),
    I4: np.dtype(ml_dtypes.int4),
    U4: np.dtype(ml_dtypes.uint4),
    I8: np.dtype(np.int8),
    U8: np.dtype(np.uint8),
    I16: np.dtype(np.int16),
    U16: np.dtype(np.uint16),
    I32: np.dtype(np.int32),
    I64: np.dtype(np.int64),
    BOOL: np.dtype(np.bool_),
}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}


class Extent(int):
    """A size whose value is a capacity, and whose name says at run time how many entries are valid.

    It equals only the same extent, never a plain size, so type rules cannot lose it unnoticed.
    """

    name: str

    def __new__(cls, capacity: int, name: str) -> "Extent":
        extent = super().__new__(cls, capacity)
        extent.name = name
        return extent

    def __reduce__(self) -> tuple[Any, ...]:
        return Extent, (int(self), self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and (int(self), self.name) == (int(other), other.name)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self), self.name))

    def __repr__(self) -> str:
        return f"{self.name}<={int(self)}"


@dataclass(frozen=True, slots=True)
class TensorType:
    """A logical row-major tensor, of plain elements or in a groupwise format."""

    shape: Shape
    element: DType | Format

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise NpusimError(f"a tensor has {len(self.shape)} axes, and the limit is {MAX_RANK}")
        if self.shape and min(self.shape) < 0:
            raise NpusimError(f"the shape {list(self.shape)} has a negative size")
        if prod(filter(None, self.shape)) > MAX_ELEMENTS:
            raise NpusimError(f"the shape {list(self.shape)} is past the limit of {MAX_ELEMENTS:,} elements")
        if self.quantised and (not self.shape or isinstance(self.shape[-1], Extent)):
            raise NpusimError("a quantised tensor needs a last axis of fixed size for its groups")

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(map(repr, self.shape))}]"

    @staticmethod
    def of(data: Data) -> "TensorType":
        return TensorType(data.shape, data.format if isinstance(data, Quantised) else DType.of(data.dtype))

    @property
    def quantised(self) -> bool:
        return isinstance(self.element, Format)

    @property
    def dtype(self) -> DType:
        if isinstance(self.element, Format):
            raise NpusimError(f"expected plain elements, but got the quantised {self}; dequantize it first")
        return self.element

    @property
    def format(self) -> Format:
        if not isinstance(self.element, Format):
            raise NpusimError(f"expected a quantised tensor, but got {self}")
        return self.element

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, DType) and self.element.is_float

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def capacity(self) -> Shape:
        """The shape in plain integers."""
        return tuple(map(int, self.shape))

    @property
    def size(self) -> int:
        return int(prod(self.shape))

    @property
    def nbytes(self) -> int:
        """The bytes on the target, scales and zero points included."""
        if isinstance(self.element, Format):
            return prod(self.shape[:-1]) * self.element.row_bytes(self.shape[-1])
        return (self.size * self.element.bits + 7) // 8

    @property
    def parts(self) -> list["TensorType"]:
        """The plain arrays that hold a value on the host, in the order of `Quantised.arrays`."""
        if not self.quantised:
            return [self]
        format, (*rows, length) = self.format, self.shape
        groups = format.groups(length)
        codes, points = (TensorType((*rows, format.packed_bytes(count)), U8) for count in (length, groups))
        scales = TensorType((*rows, groups), DType(format.scale))
        return [codes, scales, *{"none": [], "point": [points], "offset": [scales]}[format.zero]]

    def from_parts(self, arrays: Sequence[Array]) -> Data:
        return Quantised(self.format, self.shape[-1], *arrays) if self.quantised else arrays[0]

    def with_shape(self, shape: Shape) -> "TensorType":
        return TensorType(shape, self.element)

    def with_element(self, element: DType | Format) -> "TensorType":
        return TensorType(self.shape, element)

    def with_axis(self, axis: int, size: int) -> "TensorType":
        shape = list(self.shape)
        shape[axis] = size
        return TensorType(tuple(shape), self.element)
