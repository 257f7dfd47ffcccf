"""Memory for weights and KV caches, on huge pages where the system has them.

Decoding streams every weight once for each token, and does so a quarter faster without misses in the
address cache. Most weights are smaller than a huge page, so they share slabs.
"""

import mmap
import threading
from contextlib import suppress

import numpy as np

from npusim.ir import Array
from npusim.kernels.memory import ALIGNMENT, aligned_empty

_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20
_SMALL = 32 << 10  # Less than this is not worth keeping a slab alive for.

_local = threading.local()


def streamed_memory(size: int) -> Array:
    """Uninitialised bytes that start on a cache line."""
    if size < _SMALL or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_empty(size)
    if size > _SLAB // 4:
        return _map(size)
    free: Array | None = getattr(_local, "free", None)
    if free is None or len(free) < size:
        free = _map(_SLAB)
    _local.free = free[size + -size % ALIGNMENT :]
    return free[:size]


def _map(size: int) -> Array:
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
