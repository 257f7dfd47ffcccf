"""Compiles every kernel ahead of time."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path

from npusim.errors import NpusimError
from npusim.kernels.codegen import cache
from npusim.kernels.codegen.jit import Kernel, all_kernels
from npusim.kernels.isa import host

_MOST_PROCESSES = 8


def warm_cache(progress: Callable[[int, int], None]) -> tuple[int, int, Path]:
    """How many kernels had to be compiled, how many there are, and the folder that holds them."""
    kernels = all_kernels()  # Importing this package has imported every lowering, and so every kernel.
    missing = [kernel.key for kernel in kernels if not cache.find(kernel.key)]
    if missing and not cache.is_writable():
        folders = " or ".join(map(str, cache.folders()))
        raise NpusimError(f"cannot write to {folders}; set NUMBA_CACHE_DIR to a writable folder")
    pool = ProcessPoolExecutor(min(host.cores(), _MOST_PROCESSES), get_context("spawn"))
    try:
        for done, _ in enumerate(pool.map(_compile, missing), 1):
            progress(done, len(missing))
    finally:
        pool.shutdown(cancel_futures=True)
    stored = cache.find(kernels[0].key)
    if not stored or not all(map(cache.find, missing)):
        raise NpusimError("some kernels could not be stored; is the disk full?")
    return len(missing), len(kernels), stored.parent


@lru_cache
def _by_key() -> dict[str, Kernel]:
    return {kernel.key: kernel for kernel in all_kernels()}


def _compile(key: str) -> None:
    _by_key()[key].object_code()
