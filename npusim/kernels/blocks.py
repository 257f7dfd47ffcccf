"""The loops that all matrix products share.

A chunk of work is a block of the result. Its accumulators lie in scratch memory, register tiles add
to them, and the epilogue reads them while they are still in the cache. Every output has one
accumulator and meets its terms in order of k, so neither blocks nor tiles can change its bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from npusim.kernels.isa import Isa
from npusim.kernels.nest import Nest
from npusim.kernels.panels import STRIP, panel_vectors, panel_width
from npusim.kernels.regions import finish
from npusim.kernels.simd import Emitter, Index, Ptr, Var
from npusim.kernels.vector import I32, I64, U8, Kind, Val

LINE = 64  # bytes in a cache line


class Product(NamedTuple):
    """The arguments of every matrix kernel."""

    batches: Nest  # the two matrices, then the first row and column of their result
    row_bytes: Val
    row_table: Val  # the offset of each row in bytes, or 0 if rows are `row_bytes` apart
    panel_bytes: Val
    rows: Val
    columns: Val
    block_rows: Val
    block_columns: Val  # in whole strips
    start: Val  # accumulators to resume from, or 0
    start_columns: Val
    epilogue: Val


class Tile(NamedTuple):
    """`height` rows by `width` vectors of accumulators."""

    e: Emitter
    corner: Ptr
    stride: Index
    height: int
    width: int

    def cell(self, r: int, v: int) -> Ptr:
        return self.corner + self.stride * r + v * self.e.lanes

    def load(self) -> list[list[Var]]:
        e = self.e
        return [[e.var(self.cell(r, v).load(e.lanes)) for v in range(self.width)] for r in range(self.height)]

    def store(self, sums: list[list[Var]]) -> None:
        for r, row in enumerate(sums):
            for v, total in enumerate(row):
                self.cell(r, v).store(total)


@dataclass
class Block:
    e: Emitter
    product: Product
    left: Ptr
    right: Ptr  # the block's first panel
    first_row: Val
    rows: Val
    first_column: Val
    columns: Val
    sums: Ptr
    spare: Ptr  # the scratch after the accumulators

    def strips(self) -> Iterator[Val]:
        """A loop over the first column of each strip."""
        return self.e.range(0, self.columns, STRIP * self.e.lanes)

    def tiles(
        self, strip: Val, heights: Sequence[int], ahead: tuple[Val, Val] | None = None
    ) -> Iterator[tuple[Tile, list[Ptr], Val]]:
        """Loops that cover a strip, giving each tile with its rows of the left matrix and its first column.

        Tall tiles share out the prefetching of the next panel: the (offset, bytes) `ahead`, or all of it.
        """
        e, stride = self.e, self.product.block_columns
        offset, size = ahead or (0, self.product.panel_bytes)
        for height, first, stop in row_ranges(e, self.rows, heights):
            width = tile_width(e.isa, height)
            end = self.columns.min(strip + STRIP * e.lanes)
            share = size.ceil_div((stop - first).max(height) // height * LINE) * LINE
            for column in e.range(strip, end, width * e.lanes):
                coming = e.var(offset + self.product.panel_bytes)
                for row in e.range(first, stop, height):
                    if height == heights[0] > 2:
                        for at in e.range(coming.get(), coming + share, LINE):
                            (self.panel(column) + at).prefetch()
                        coming.set(coming + share)
                    tile = Tile(e, self.sums + (row * stride + column), stride, height, width)
                    yield tile, self._rows(row, height), column

    def _rows(self, first: Val, count: int) -> list[Ptr]:
        e, product = self.e, self.product
        offsets = [e.var(0) for _ in range(count)]
        for regular in e.either(product.row_table.eq(0)):
            for r, offset in enumerate(offsets):
                row = self.first_row + first + r
                offset.set(row * product.row_bytes if regular else e.pointer(product.row_table, I64)[row])
        return [self.left + offset for offset in offsets]

    def panel(self, column: Val) -> Ptr:
        return self.right + column // panel_width(self.e.isa) * self.product.panel_bytes

    def vectors(self, column: Val, count: int) -> list[tuple[Ptr, int]]:
        """For `count` vectors from the start of a panel on: their panels, and their columns within them."""
        places = (divmod(v * self.e.lanes, panel_width(self.e.isa)) for v in range(count))
        first = self.panel(column)
        return [(first + self.product.panel_bytes * panel, within) for panel, within in places]


def tile_width(isa: Isa, height: int) -> int:
    """Low tiles are wide, to have enough sums in flight."""
    return panel_vectors(isa) if height > 2 else STRIP


def row_ranges(e: Emitter, rows: Val, heights: Sequence[int]) -> Iterator[tuple[int, Val, Val]]:
    """The rows that tiles of each height take, tallest first. The last height is 1."""
    first = e.index(0)
    for height in heights:
        stop = rows - (rows - first) % height
        with e.when(first < stop):
            yield height, first, stop
        first = stop


@contextmanager
def open_block(e: Emitter, chunk: Val, scratch: Val, product: Product, kind: Kind) -> Iterator[Block]:
    """Sets up the accumulators of a chunk, and afterwards hands them to the epilogue."""
    across, down = product.columns.ceil_div(product.block_columns), product.rows.ceil_div(product.block_rows)
    row, column = chunk // across % down * product.block_rows, chunk % across * product.block_columns
    rows, columns = (
        product.block_rows.min(product.rows - row),
        product.block_columns.min(product.columns - column),
    )
    batch, sums, stride = chunk // (across * down), e.pointer(scratch, I32), product.block_columns
    for left, right, top, edge in product.batches.walk(e, 4, batch, batch + 1):
        start = e.pointer(product.start, I32) + ((top + row) * product.start_columns + edge + column)
        for fresh in e.either(product.start.eq(0)):
            for r in e.range(rows):
                for c in e.range(0, stride, e.lanes):
                    source = start + (r * product.start_columns + c)
                    initial = e.const(0, I32, e.lanes) if fresh else source.load(e.lanes, count=columns - c)
                    (sums + (r * stride + c)).store(initial)
        panels = e.pointer(right, U8) + column // panel_width(e.isa) * product.panel_bytes
        spare = (sums + product.block_rows * stride).cast(U8)
        yield Block(
            e, product, e.pointer(left, U8), panels, row, rows, column, columns, sums.cast(kind), spare
        )
        finish(e, product.epilogue, scratch, sums, stride * 4, top + row, rows, edge + column, columns)
