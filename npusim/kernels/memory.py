"""Raw memory: typed pointers inside kernels, and aligned arrays outside them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from npusim.kernels.jit import intrinsic

ALIGNMENT = 64
"""A cache line, and the widest vector."""


def _pointer_to(name: str, element: ir.Type) -> Callable[[int], Any]:
    @intrinsic(returns=name)
    def pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, element.as_pointer())

    return pointer


as_u8 = _pointer_to("uint8", ir.IntType(8))
as_i32 = _pointer_to("int32", ir.IntType(32))
as_i64 = _pointer_to("int64", ir.IntType(64))
as_f32 = _pointer_to("float32", ir.FloatType())


@intrinsic
def call(
    builder: ir.IRBuilder, code: ir.Value, arguments: ir.Value, chunk: ir.Value, scratch: ir.Value
) -> None:
    """Calls the kernel at the address `code`."""
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
    builder.call(builder.inttoptr(code, signature.as_pointer()), [arguments, chunk, scratch])


def aligned_empty(shape: int | tuple[int, ...], dtype: npt.DTypeLike = np.uint8) -> npt.NDArray[Any]:
    """An uninitialised array that starts on a cache line and may be read one line past its end."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    block = np.empty(size + 2 * ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)
