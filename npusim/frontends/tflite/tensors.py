"""Tensors as converters see them: a value, and how its codes stand for real numbers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.tflite import schema
from npusim.ir import (
    BF16,
    BOOL,
    F16,
    F32,
    I4,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    Array,
    DType,
    Shape,
    Value,
    require,
)

FLOATS, BYTES, CODES, INDICES = (F32, F16, BF16), (I8, U8), (I8, U8, I16), (I32, I64)
INTEGERS = (*CODES, *INDICES)
NUMBERS = (*FLOATS, *INTEGERS)

_DTYPES = {
    "FLOAT32": F32, "FLOAT16": F16, "BFLOAT16": BF16, "INT4": I4, "INT8": I8, "UINT8": U8, "INT16": I16,
    "UINT16": U16, "INT32": I32, "INT64": I64, "BOOL": BOOL,
    "COMPLEX64": F32,  # each of its parts
    "RESOURCE": I32,  # the number of a variable
}  # fmt: skip


class Complex(NamedTuple):
    real: Value
    imaginary: Value


@dataclass(frozen=True, eq=False)
class Declared:
    """What the file says of a tensor. Its shape is left out, since it follows from those of the inputs."""

    name: str
    dtype: DType
    is_complex: bool
    scales: Array  # float32, so that NumPy rounds expressions of scales as C++ does
    zeros: Array
    axis: int

    @staticmethod
    def of(tensor: schema.Tensor, name: str) -> "Declared":
        kind = (
            schema.TENSOR_TYPES[tensor.type] if 0 <= tensor.type < len(schema.TENSOR_TYPES) else tensor.type
        )
        if kind not in _DTYPES:
            raise NpusimError(f"the element type {kind} is not supported; use one of {', '.join(_DTYPES)}")
        dtype, stated = _DTYPES[str(kind)], tensor.quantization
        if stated is None or not dtype.is_integer:
            return Declared(
                name, dtype, kind == "COMPLEX64", np.zeros(0, np.float32), np.zeros(0, np.int64), 0
            )
        require(
            stated.details is None, "its quantisation is blockwise or custom; use one scale for each channel"
        )
        scales, zeros = stated.scale, stated.zero_point if len(stated.zero_point) else np.zeros(1, np.int64)
        if len(scales):
            require(
                len(zeros) in (1, len(scales)), f"it has {len(scales)} scales but {len(zeros)} zero points"
            )
            require(np.all((scales >= 0) & (scales < np.inf)), "its scales must be finite and not negative")
            require(
                dtype.range[0] <= zeros.min() <= zeros.max() <= dtype.range[1],
                f"its zero point is no {dtype}",
            )
        return Declared(
            name, dtype, False, scales, zeros if len(scales) else zeros[:0], stated.quantized_dimension
        )

    @property
    def is_quantised(self) -> bool:
        return bool(len(self.scales))

    @property
    def holds_codes(self) -> bool:
        """Wider integers are plain numbers to most kernels, whatever scale they state."""
        return self.is_quantised and self.dtype.bits <= 16

    @property
    def scale(self) -> np.float32:
        require(len(self.scales) == 1, f"{self.name!r} needs one scale, and has {len(self.scales)}")
        require(self.scales[0], f"the scale of {self.name!r} is 0")
        return np.float32(self.scales[0])

    @property
    def zero(self) -> int:
        require(len(set(self.zeros)) <= 1, f"{self.name!r} needs one zero point for all its channels")
        return int(self.zeros[0]) if len(self.zeros) else 0

    def is_coded_like(self, other: "Declared") -> bool:
        return np.array_equal(self.scales, other.scales) and np.array_equal(self.zeros, other.zeros)

    def holding(self, value: Value | Complex) -> "Tensor":
        parts = value if isinstance(value, Complex) else (value, None)
        if (parts[0].dtype, isinstance(value, Complex)) != (self.dtype, self.is_complex):
            raise NpusimError(f"{self.name!r} is declared as {self.dtype}, but computed as {parts[0].dtype}")
        return Tensor(self.name, self.dtype, self.is_complex, self.scales, self.zeros, self.axis, *parts)

    def variable(self, value: Value, number: int) -> "Tensor":
        return replace(self.holding(value), number=number)


@dataclass(frozen=True, eq=False)
class Tensor(Declared):
    value: Value
    imaginary: Value | None
    number: int | None = None  # among the variables, if it is one

    @property
    def whole(self) -> Value | Complex:
        return Complex(self.value, self.imaginary) if self.imaginary else self.value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    def with_value(self, value: Value) -> "Tensor":
        """Other codes, which stand for real numbers in the same way."""
        return replace(self, value=value)

    def channel_scales(self, axis: int) -> Array:
        """One scale, or one for each entry of `axis`."""
        require(self.is_quantised, f"{self.name!r} holds {self.dtype} codes, but has no scale")
        # Some converters name an axis that the tensor lacks, and TFLite Micro goes by the count alone.
        if len(self.scales) > 1 and (len(self.scales) != self.shape[axis] or axis != self.axis < self.rank):
            raise NpusimError(f"{self.name!r} needs one scale, or one for each entry of its axis {axis}")
        return self.scales
