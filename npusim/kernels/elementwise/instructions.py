"""The instructions of a region. Each is a small kernel that makes one pass over a block.

Its argument lists the places of its result and operands in a frame, and its chunk is the frame's address.
A frame holds the block's rows and columns, then a `Strided` for each place.
"""

import operator
from collections.abc import Iterator
from functools import reduce

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import vectors
from npusim.kernels.codegen.vector import I64, KINDS, Val
from npusim.kernels.elementwise.chains import CHAINS
from npusim.kernels.elementwise.copying import Strided, copy_block
from npusim.kernels.elementwise.regions import FRAME_HEADER_WORDS
from npusim.kernels.elementwise.terms import PRIMITIVES, STORAGE, Term

SIZES = (1, 2, 4, 8)

_BAND = 96  # rows that share the loaded parameters, and whose lines stay in the first-level cache meanwhile


def _open(e: Emitter, places: Val, count: int) -> tuple[Val, Val, list[Strided]]:
    """The rows and columns of the block, and the result followed by the operands."""
    words = e.pointer(e.chunk, I64)
    entries = (words + (FRAME_HEADER_WORDS + e.pointer(places, I64)[i] * 3) for i in range(count))
    return words[0], words[1], [Strided(entry[0], entry[1], entry[2]) for entry in entries]


def _along_rows(e: Emitter, term: Term, rows: Val, columns: Val, result: Strided, *operands: Strided) -> None:
    """Loads every operand for every vector. Rows without gaps between them are taken as one."""
    width, kinds = term.unroll * e.lanes, [STORAGE[x.dtype] for x in term.operands]
    flat = reduce(operator.and_, (x.stride.eq(x.step * columns) for x in (result, *operands)))
    rows, columns = flat.select(1, rows), flat.select(rows * columns, columns)
    for row in e.range(rows):
        sources = []
        for block, kind in zip(operands, kinds):
            address = e.var(block.row(e, row, kind).address)
            with e.when(block.step.eq(0)):  # Read a vector of copies over and over.
                copies = e.stack(kind, width)
                with e.when(row.eq(0) | block.stride.ne(0)):
                    copies.store(e.pointer(address, kind).load().splat(width))
                address.set(copies.address)
            sources.append(block._replace(address=address.get()))
        for start, lanes, count in _cover(e, columns, width):
            loaded = (x.row(e, 0, kind, start).load(lanes, count) for x, kind in zip(sources, kinds))
            value = term.evaluate(dict(zip(term.operands, loaded)))
            (result.row(e, row, value.kind) + start).store(value, count)


def _cover(e: Emitter, columns: Val, width: int) -> Iterator[tuple[Val, int, Val | None]]:
    """As `vectors`. Part of a vector is slow to store, so a ragged end overlaps the vector before it."""
    for start, lanes, count in vectors(e, columns, width, e.lanes):
        if count is not None:
            start = start.min((columns - lanes).max(0))
        yield start, lanes, None if count is None else columns - start


def _with_parameters(
    e: Emitter, term: Term, rows: Val, columns: Val, result: Strided, *operands: Strided
) -> None:
    """Loads the parameters once for each run of vectors that shares them: along a row, or down a column.

    LLVM then moves all that depends on them alone out of the run's loop.
    """
    lanes, blocks = e.lanes, dict(zip(term.operands, operands))
    parameters = {x: block for x, block in blocks.items() if x.is_parameter}
    same_down, same_along = (
        reduce(operator.or_, strides).eq(0) for strides in zip(*(x[1:] for x in parameters.values()))
    )
    sideways = same_along & (~same_down | (columns >= rows.min(_BAND) * lanes))
    band = (same_down & ~sideways).select(_BAND, 1)

    def run(top: Val, column: Val, length: Val) -> None:
        def vector(block: Strided, dtype: str, n: Index) -> Ptr:
            onward = sideways.select(block.step * lanes, block.stride)
            return e.pointer(block.row(e, top, I64, column).address + onward * n, STORAGE[dtype])

        values = {x: _parameter(vector(block, x.dtype, 0), block, columns) for x, block in parameters.items()}
        for whole in e.either(columns >= lanes):
            count = None if whole else columns
            for n in e.range(length):
                for x in (x for x in blocks if x not in parameters):
                    values[x] = vector(blocks[x], x.dtype, n).load(lanes, count)
                vector(result, term.dtype, n).store(term.evaluate(values), count)

    done = e.var(0)
    for top in e.range(0, rows, band):
        done.set(0)
        for _ in e.repeat(lambda: done < columns):
            column = done.min((columns - lanes).max(0))
            across = sideways.select(((columns - column) // lanes).max(1), 1)
            done.set(column + across * lanes)
            run(top, column, across * band.min(rows - top))


def _parameter(start: Ptr, block: Strided, columns: Val) -> Val:
    e = start.emitter
    value = e.var(start.load().splat(e.lanes))
    with e.when(block.step.ne(0)):
        value.set(start.load(e.lanes, columns))
    return value.get()


def has_parameters(term: Term) -> bool:
    """The other operands of such an instruction may not repeat along a row."""
    return any(x.is_parameter for x in term.operands)


@variants(term=lambda: (*PRIMITIVES.values(), *CHAINS))
def instruction(term: Term) -> Kernel:
    """Its result shares no memory with its operands."""

    @emitted
    def run(e: Emitter, places: Val) -> None:
        rows, columns, blocks = _open(e, places, 1 + len(term.operands))
        (_with_parameters if has_parameters(term) else _along_rows)(e, term, rows, columns, *blocks)

    return run


@variants(size=SIZES)
def copy(size: int) -> Kernel:
    @emitted
    def run(e: Emitter, places: Val) -> None:
        rows, columns, (target, source) = _open(e, places, 2)
        copy_block(e, target, source, rows, columns, KINDS[f"u{8 * size}"])

    return run
