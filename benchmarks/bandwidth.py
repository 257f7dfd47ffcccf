"""How fast this host reads memory, which is the limit for decoding."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.contest import Turn
from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import emitted
from npusim.kernels.codegen.vector import U8, Val
from npusim.runtime.pages import streamed_memory

_TURN_BYTES = 1 << 29  # Enough that starting the threads does not count.


@emitted
def _read(e: Emitter, start: Val, length: Val, streams: Val) -> None:
    for at in e.range(0, length, 64):
        for stream in e.range(streams):
            line = e.pointer(start, U8) + (stream * length + at)
            (line + 768).prefetch()
            line.touch()


def reading_turn(size: int, threads: int) -> Turn:
    """Times the reading of a block of this size, with whatever number of streams to a thread is quickest."""
    block, share, repeats = streamed_memory(size), size // threads, -(-_TURN_BYTES // size)
    block[:] = 1

    def read(streams: int, thread: int) -> None:
        _read.run(repeats, start=block.ctypes.data + thread * share, length=share // streams, streams=streams)

    def seconds(streams: int) -> float:
        begin = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(read, streams), range(threads)))
        return (time.perf_counter() - begin) / repeats

    return lambda: min(map(seconds, (1, 2, 4, 8) * 2))
