"""Copies a block of rows and columns with any strides, in the widest pieces that they allow.

The two blocks never share memory, so a ragged end is covered by a piece that overlaps the one before.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.nest import covering, first_that_holds, vectors
from npusim.kernels.codegen.transpose import joined, load_transposed
from npusim.kernels.codegen.vector import Kind, Val

_SHUFFLED_STEPS = (2, 3, 4, -1)


class Strided(NamedTuple):
    """A block of one tensor. `step` is the element's size, or 0 where a row repeats one element."""

    address: Val
    stride: Val  # Bytes from row to row.
    step: Val  # Bytes from column to column. Only a copy takes any other value.

    def row(self, e: Emitter, row: Index, kind: Kind, column: Index = 0) -> Ptr:
        return e.pointer(self.address + self.stride * row + self.step * column, kind)


class _Copy(NamedTuple):
    e: Emitter
    kind: Kind
    target: Strided
    source: Strided
    rows: Val
    columns: Val

    def turned(self, condition: Val) -> "_Copy":
        """The same copy, with its rows as the columns if the condition holds."""

        def swapped(first: Val, second: Val) -> tuple[Val, Val]:
            return condition.select(second, first), condition.select(first, second)

        target, source = (Strided(x.address, *swapped(x.stride, x.step)) for x in (self.target, self.source))
        return _Copy(self.e, self.kind, target, source, *swapped(self.rows, self.columns))

    def along_rows(self, lanes: int, step: int) -> None:
        """The source's columns lie `step` elements apart."""
        e, wanted = self.e, [lane * step for lane in range(lanes)]
        # The last vector ends with the last element that is wanted, so nothing after it is read.
        firsts = [min(first, max(wanted) + 1 - lanes) for first in range(min(wanted), max(wanted) + 1, lanes)]
        held = [first + lane for first in firsts for lane in range(lanes)]
        for row in e.range(self.rows):
            source, target = self.source.row(e, row, self.kind), self.target.row(e, row, self.kind)
            for column in covering(e, self.columns, lanes):
                if step:
                    loaded = [(source + (column * step + first)).load(lanes) for first in firsts]
                    (target + column).store(joined(loaded).shuffle(map(held.index, wanted)))
                else:
                    (target + column).store(source.load().splat(lanes))

    def in_tiles(self, height: int, width: int) -> None:
        """The source is contiguous down its columns."""
        e = self.e
        for row in covering(e, self.rows, height):
            for column in covering(e, self.columns, width):
                starts = [self.source.row(e, row, self.kind, column + i) for i in range(width)]
                for i, line in enumerate(load_transposed(starts, height)):
                    self.target.row(e, row + i, self.kind, column).store(line)

    def woven(self, height: int, width: int) -> None:
        """As `in_tiles`, for a target of just `width` columns and no gaps."""
        e = self.e
        for row in covering(e, self.rows, height):
            columns = [self.source.row(e, row, self.kind, i).load(height) for i in range(width)]
            picks = (column * height + i for i in range(height) for column in range(width))
            self.target.row(e, row, self.kind).store(joined(columns).shuffle(picks))

    def one_by_one(self) -> None:
        e, kind, target, source, rows, columns = self.turned(self.rows > self.columns * 4)
        for row in e.range(rows):
            for first, count, _ in vectors(e, columns, 4, 1):
                for column in (first + i for i in range(count)):
                    target.row(e, row, kind, column).store(source.row(e, row, kind, column).load())


def copy_block(e: Emitter, target: Strided, source: Strided, rows: Val, columns: Val, kind: Kind) -> None:
    size = kind.bits // 8
    given = _Copy(e, kind, target, source, rows, columns)
    copy = given.turned(target.step.ne(size) & target.stride.eq(size) & (rows > 1))
    _, _, target, source, rows, columns = copy
    side = 16 // size  # Shuffles are cheap within 16 bytes.
    vector = side * e.lanes // 4
    ways: list[tuple[Val, Callable[[], None]]] = []

    def along_rows(lanes: int, step: int) -> None:
        ways.append((source.step.eq(step * size) & (columns >= lanes), partial(copy.along_rows, lanes, step)))

    for step in (1, 0):
        for lanes in (4 * vector, *(vector >> halvings for halvings in range(vector.bit_length() - 1))):
            along_rows(lanes, step)
    tiles = {
        (side, vector),
        (side, min(vector, 2 * side)),
        (side, side),
        (min(side, 8),) * 2,
        (min(side, 4),) * 2,
    }
    for height, width in sorted(tiles, reverse=True):
        fits = source.stride.eq(size) & (rows >= height) & (columns >= width)
        ways.append((fits, partial(copy.in_tiles, height, width)))
    for width in (2, 3):
        fits = source.stride.eq(size) & (rows >= side) & columns.eq(width) & target.stride.eq(width * size)
        ways.append((fits, partial(copy.woven, side, width)))
    for step in _SHUFFLED_STEPS:
        along_rows(max(side, 8), step)
    dense = target.step.eq(size)
    for way in first_that_holds(e, [(dense & fits, way) for fits, way in ways], copy.one_by_one):
        way()
