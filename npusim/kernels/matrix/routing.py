"""Sorts the rows of an indexed product by the matrix that each has chosen."""

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import emitted
from npusim.kernels.codegen.nest import Nest
from npusim.kernels.codegen.vector import I64, Val
from npusim.kernels.matrix.blocks import ROUTE_WORDS


@emitted
def route(
    e: Emitter,
    slots: Nest,
    total: Val,
    experts: Val,
    matrix_bytes: Val,
    block_rows: Val,
    blocks: Val,
    routes: Val,
    sources: Val,
    results: Val,
) -> None:
    """A counting sort. `slots` walks the checked indices, the offsets of their rows and their rows in the result.

    It writes the `routes` of `blocks` blocks, of which the last may be empty, and the two tables of rows.
    """
    cursors, table = e.pointer(e.scratch, I64), e.pointer(routes, I64)
    for expert in e.range(experts):
        cursors[expert] = e.index(0)
    for index, _, _ in slots.walk(e, 3, 0, total):
        expert = e.pointer(index, I64)[0]
        cursors[expert] = cursors[expert] + 1
    first, block = e.var(0), e.var(0)
    for expert in e.range(experts):
        stop = first + cursors[expert]
        cursors[expert] = first.get()
        for start in e.range(first.get(), stop, block_rows):
            for field, word in enumerate((expert * matrix_bytes, start, block_rows.min(stop - start))):
                table[block * ROUTE_WORDS + field] = word
            block.set(block + 1)
        first.set(stop)
    for word in e.range(block * ROUTE_WORDS, blocks * ROUTE_WORDS):
        table[word] = e.index(0)
    for index, source, result in slots.walk(e, 3, 0, total):
        expert = e.pointer(index, I64)[0]
        place = cursors[expert]
        e.pointer(sources, I64)[place], e.pointer(results, I64)[place] = source, result
        cursors[expert] = place + 1
