"""Constants of ONNX's types that the IR has only as encodings: small floats, and integers of 2 bits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from npusim.errors import NpusimError
from npusim.ir import F32, I8, U8, Array, Box, Recipe, TensorType, Value
from npusim.ir.recipes import as_slices
from npusim.ops.groupwise import Grouped, OneScale
from npusim.quant.encodings import ENCODINGS, encoding

# The bits of each, and the encoding whose codes it holds. The powers of two are only ever scales.
NARROW_TYPES: dict[int, tuple[int, str | None]] = {
    TensorProto.FLOAT8E4M3FN: (8, "fp8"),
    TensorProto.FLOAT8E5M2: (8, "fp8_e5m2"),
    TensorProto.FLOAT4E2M1: (4, "fp4"),
    TensorProto.FLOAT8E8M0: (8, None),
    TensorProto.INT2: (2, "int2"),
    TensorProto.UINT2: (2, "int2"),
}
NARROW_READERS = ("DequantizeLinear", "Cast")


@dataclass(frozen=True)
class Narrow(Recipe):
    """The values of such a constant, as float32."""

    codes: Recipe  # one to a byte
    element: int  # as ONNX numbers it

    @cached_property
    def type(self) -> TensorType:
        return self.codes.type.with_element(F32)

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.element))

    def make(self, box: Box) -> Array:
        return self.codes.array(*as_slices(box)).view(self.numpy).astype(np.float32)


def refuse_narrow(x: Value | None) -> None:
    """Such a constant stands in as float32, which would be the wrong type for anything but reading its values."""
    if x and isinstance(x.recipe, Narrow):
        raise NpusimError(
            f"{x.name!r} is {x.recipe.numpy}, which only {' and '.join(NARROW_READERS)} may read"
        )


def grouped(
    x: Narrow, scale: Recipe, zero: Recipe | None, perm: tuple[int, ...], block: int
) -> Grouped | None:
    """A `DequantizeLinear` as a groupwise constant with its axes in this order, if it can be one."""
    if (name := NARROW_TYPES[x.element][1]) is None or block % 2:
        return None
    row, shape = encoding(name), tuple(x.type.shape[axis] for axis in perm)
    if zero and not row.affine:
        zero = None  # ONNX requires that of a float to be 0
    if isinstance(scale, Narrow) and NARROW_TYPES[scale.element][1] is None:
        micro = (
            y for y in ENCODINGS.values() if y.scales and (y.scales.kind, y.scales.group) == ("power", block)
        )
        row = next((y for y in micro if y.dtype is row.dtype), row)

    def spread(part: Recipe) -> Recipe:
        if block:
            return part.transpose(perm)
        return OneScale(part, (*shape[:-1], 1)) if part.type.size == 1 else part.reshape((*shape[:-1], 1))

    codes = x.cast(I8 if x.element == TensorProto.INT2 else U8) if row.affine else x.codes
    points = spread(zero.cast(codes.type.dtype)) if zero else None
    return Grouped(block or None, codes.transpose(perm), spread(scale), points, encoding=row)
