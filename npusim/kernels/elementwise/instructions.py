"""The instructions of a region. Each is a small kernel that makes one pass over a block.

Its argument lists the places of its result and operands in a frame, and its chunk is the frame's address.
A frame holds the block's rows and columns, then a `Strided` for each place.
"""

import operator
from collections.abc import Iterator
from functools import reduce

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import vectors
from npusim.kernels.codegen.vector import I64, KINDS, Val
from npusim.kernels.elementwise.chains import CHAINS
from npusim.kernels.elementwise.copying import Strided, copy_block
from npusim.kernels.elementwise.regions import FRAME_HEADER_WORDS
from npusim.kernels.elementwise.runs import in_runs
from npusim.kernels.elementwise.terms import PRIMITIVES, STORAGE, Term

SIZES = (1, 2, 4, 8)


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


def has_parameters(term: Term) -> bool:
    """The other operands of such an instruction may not repeat along a row."""
    return any(x.is_parameter for x in term.operands)


@variants(term=lambda: (*PRIMITIVES.values(), *CHAINS))
def instruction(term: Term) -> Kernel:
    """Its result shares no memory with its operands."""

    @emitted
    def run(e: Emitter, places: Val) -> None:
        rows, columns, blocks = _open(e, places, 1 + len(term.operands))
        (in_runs if has_parameters(term) else _along_rows)(e, term, rows, columns, *blocks)

    return run


@variants(size=SIZES)
def copy(size: int) -> Kernel:
    @emitted
    def run(e: Emitter, places: Val) -> None:
        rows, columns, (target, source) = _open(e, places, 2)
        copy_block(e, target, source, rows, columns, KINDS[f"u{8 * size}"])

    return run
