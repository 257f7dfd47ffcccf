"""Memory for kernels."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

ALIGNMENT = 64
"""A cache line, and the widest vector."""


def aligned_empty(shape: int | tuple[int, ...], dtype: npt.DTypeLike = np.uint8) -> npt.NDArray[Any]:
    """An uninitialised array that starts on a cache line and may be read one line past its end."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    block = np.empty(size + 2 * ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)
