"""The loops that all matrix products share.

A chunk of work is a block of the result. Its accumulators lie in scratch memory, register tiles add
to them, and the epilogue reads them while they are still in the cache. Every output has one
accumulator and meets its terms in order of k, so neither blocks nor tiles can change its bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr, Var
from npusim.kernels.codegen.nest import Nest
from npusim.kernels.codegen.vector import I32, I64, MASK, U8, Kind, Val
from npusim.kernels.elementwise.regions import finish
from npusim.kernels.isa.portable import Isa
from npusim.kernels.matrix.output_stage import OutputStage
from npusim.kernels.matrix.panels import STRIP, Groups, Record, panel_vectors, panel_width

LINE = 64  # bytes in a cache line
ROUTE_WORDS = 3


class Footprint(NamedTuple):
    """Memory with an element for each result. Strides are in bytes, and all is 0 if there is none."""

    address: Val
    row_stride: Val
    column_stride: Val


class Product(NamedTuple):
    """The arguments of every matrix kernel."""

    batches: Nest  # the two matrices, then the first row and column of their result
    row_bytes: Val
    row_table: Val  # the offset of each row in bytes, or 0 if rows are `row_bytes` apart
    apart: Val  # bytes from panel to panel, or from stream to stream
    rows: Val
    columns: Val
    block_rows: Val
    block_columns: Val  # in whole strips
    abreast: Val  # blocks, of one batch or of several, that the chunks go across before they go down
    start: Val  # accumulators to resume from, or 0
    start_columns: Val
    epilogue: Val
    stored: Footprint  # What the epilogue will write and read, which the tiles prefetch.
    added: Footprint
    routes: (
        Val  # 0, or for each batch: the offset of its matrix, its first entry in the tables of rows, its rows
    )
    result_table: Val  # with routes: the row of the result for each entry


class RegisterTile(NamedTuple):
    """`height` rows by `width` vectors of accumulators."""

    e: Emitter
    corner: Ptr
    stride: Index
    height: int
    width: int
    row: Index = 0  # within the block
    column: Index = 0

    @staticmethod
    def on_stack(e: Emitter, kind: Kind, height: int, width: int) -> "RegisterTile":
        """Reaching it there takes no registers."""
        stride = width * e.lanes
        return RegisterTile(e, e.stack(kind, height * stride).opaque(), stride, height, width)

    def cell(self, r: int, v: int) -> Ptr:
        return self.corner + self.stride * r + v * self.e.lanes

    def zeros(self) -> list[list[Var]]:
        zero = self.e.const(0, self.corner.kind, self.e.lanes)
        return [[self.e.var(zero) for _ in range(self.width)] for _ in range(self.height)]

    def load(self, written: Val | None = None, offsets: list[Val] | None = None) -> list[list[Var]]:
        """The accumulators, or zeros if they have not been `written` yet, plus an offset for each column."""
        sums = [list(map(self.e.var, offsets)) for _ in range(self.height)] if offsets else self.zeros()
        with nullcontext() if written is None else self.e.when(written):
            for r, row in enumerate(sums):
                for v, total in enumerate(row):
                    held = self.cell(r, v).load(self.e.lanes)
                    total.set(held + total if offsets else held)
        return sums

    def in_place(self) -> list[list[Var]]:
        """The accumulators of a tile on the stack, each loaded only where it is used."""
        return [
            [self.cell(r, v).variable(self.e.lanes) for v in range(self.width)] for r in range(self.height)
        ]

    def store(self, sums: Sequence[Sequence[Val]]) -> None:
        for r, row in enumerate(sums):
            for v, total in enumerate(row):
                self.cell(r, v).store(total)

    @contextmanager
    def close_by(self, written: Val) -> Iterator["RegisterTile"]:
        """A copy on the stack, which is copied back afterwards."""
        copy = self.on_stack(self.e, self.corner.kind, self.height, self.width)
        copy.store(self.load(written))
        yield copy
        self.store(copy.load())


class Lookahead:
    """Prefetches the weights that come next, evenly over the `passes` that are made over the present ones."""

    def __init__(self, start: Ptr, passes: Val) -> None:
        self.e, self.passes = start.emitter, passes
        self._cursor, self._step = self.e.var(start.address), self.e.index(LINE).ceil_div(passes)

    def advance(self, size: int, times: int = 1) -> None:
        """Keeps pace with `times` runs of `size` bytes of the present weights. It needs that many passes."""
        for _ in range(0, size, LINE):
            self.e.pointer(self._cursor, U8).prefetch()
            self._cursor.set(self._cursor + self._step * times)


class Stack(NamedTuple):
    """Equal tiles that lie above one another, and so read the same weights."""

    column: Val  # within the block
    width: int
    height: int
    first: Val
    stop: Val

    @property
    def passes(self) -> Val:
        return (self.stop - self.first) // self.height


class Site(NamedTuple):
    """A tile and its plain operands."""

    tile: RegisterTile
    rows: list[Ptr]
    column: Val  # within the block
    vectors: list[tuple[Ptr, int]]  # each one's panel, and its first column there
    ahead: Lookahead


@dataclass
class Block:
    e: Emitter
    product: Product
    left: Ptr
    right: Ptr
    first_row: Val
    rows: Val
    first_column: Val
    columns: Val
    sums: Ptr
    spare: Ptr  # the scratch after the accumulators
    corner: tuple[Val, Val]  # the block's first row and column, as the epilogue counts them

    @property
    def resumed(self) -> Val:
        """Whether the accumulators hold a start. Otherwise they hold nothing yet."""
        return self.product.start.ne(0)

    def strips(self) -> Iterator[Val]:
        """A loop over the first column of each strip."""
        return self.e.range(0, self.columns, STRIP * self.e.lanes)

    def stacks(
        self, strip: Val, heights: Sequence[int], narrow: bool = False, width: int | None = None
    ) -> Iterator[Stack]:
        """Loops that cover a strip with stacks, of `width` vectors if that is given.

        With `narrow`, the tallest tile comes in every width, for a panel that is partly empty.
        """
        e, end = self.e, self.columns.min(strip + STRIP * self.e.lanes)
        for height, first, stop in row_ranges(e, self.rows, heights):
            full = width or tile_width(e.isa, height)
            for column in e.range(strip, end, full * e.lanes):
                needed, widths = (end - column).ceil_div(e.lanes), list(range(1, full + 1))
                for vectors in e.switch(needed, widths, True) if narrow and height == heights[0] else [full]:
                    yield Stack(column, vectors, height, first, stop)

    def tiles(self, stack: Stack) -> Iterator[tuple[RegisterTile, list[Ptr]]]:
        """A loop that gives each tile, with its rows of the left matrix."""
        stride = self.product.block_columns
        for row in self.e.range(stack.first, stack.stop, stack.height):
            corner = self.sums + (row * stride + stack.column)
            for matrix in (self.product.stored, self.product.added):
                self._prefetch(matrix, row, stack)
            yield (
                RegisterTile(self.e, corner, stride, stack.height, stack.width, row, stack.column),
                self._rows(row, stack.height),
            )

    def sites(
        self, strip: Val, heights: Sequence[int], piece: tuple[Val, Val] | None = None, narrow: bool = False
    ) -> Iterator[Site]:
        """Loops that cover a strip of plain panels with tiles.

        If panels are taken a `piece` at a time, it gives the offsets of this piece and the next, in bytes.
        """
        e = self.e
        for stack in self.stacks(strip, heights, narrow):
            following = stack.column + tile_width(e.isa, stack.height) * e.lanes
            # The tallest tiles fetch the next panel. The others would be slowed by asking for it again.
            leads = stack.first.eq(0)
            start = leads.select(self._after(following, piece).address, self.sums.address)
            ahead = Lookahead(e.pointer(start, U8), leads.select(stack.passes, LINE))
            vectors = spread(e, self.panel(stack.column), self.product.apart, stack.width)
            for tile, rows in self.tiles(stack):
                yield Site(tile, rows, stack.column, vectors, ahead)

    def biases(self, stage: OutputStage, tile: RegisterTile | Stack) -> list[Val]:
        """What the output stage wants each vector of a tile's sums to start from."""
        first = self.corner[1] + tile.column
        return [stage.bias(first + v * self.e.lanes) for v in range(tile.width)]

    def deliver(self, stage: OutputStage, tile: RegisterTile, sums: list[list[Var]]) -> None:
        """Hands finished integer sums to the output stage, or else leaves them for the epilogue."""
        for staged in self.e.either(stage.present):
            if staged:
                target, stride = stage.corner(*self.corner, self.spare, self.columns)
                target += stride * tile.row + tile.column
                first = self.corner[1] + tile.column
                stage.store(sums, target, stride, first, tile.height, self.columns - tile.column)
            else:
                tile.store(sums)

    def records(self, column: Val, width: int, groups: Groups, bits: int) -> list[Record]:
        """The first group of `width` vectors of quantised columns."""
        apart = self.product.apart
        first = Record.first(self.right, apart, groups, bits, self.first_column + column, self.e.lanes)
        return [first.beside(v, apart) for v in range(width)]

    def _prefetch(self, matrix: Footprint, row: Val, stack: Stack) -> None:
        top, left = self.corner[0] + row, self.corner[1] + stack.column
        first = self.e.pointer(matrix.address + top * matrix.row_stride + left * matrix.column_stride, U8)
        with self.e.when(matrix.address.ne(0)):
            for r in range(stack.height):
                for column in range(0, stack.width * self.e.lanes, LINE // 4):
                    (first + (matrix.row_stride * r + matrix.column_stride * column)).prefetch()

    def _after(self, column: Val, piece: tuple[Val, Val] | None) -> Ptr:
        if piece is None:
            return self.panel(column)
        again = (column >= self.columns) & (piece[1] < self.product.apart)
        return self.panel(again.select(0, column)) + again.select(piece[1], piece[0])

    def _rows(self, first: Val, count: int) -> list[Ptr]:
        e, product = self.e, self.product
        offsets = [e.var(0) for _ in range(count)]
        for regular in e.either(product.row_table.eq(0)):
            for r, offset in enumerate(offsets):
                row = self.first_row + first + r
                offset.set(row * product.row_bytes if regular else e.pointer(product.row_table, I64)[row])
        return [self.left + offset for offset in offsets]

    def panel(self, column: Val) -> Ptr:
        return self.right + (self.first_column + column) // panel_width(self.e.isa) * self.product.apart


def spread(e: Emitter, panel: Ptr, stride: Index, count: int) -> list[tuple[Ptr, int]]:
    """For `count` vectors from the start of a panel on: their panels, and their columns within them."""
    places = (divmod(v * e.lanes, panel_width(e.isa)) for v in range(count))
    return [(panel + stride * index, column) for index, column in places]


def tile_width(isa: Isa, height: int) -> int:
    """Low tiles are wide, to have enough sums in flight."""
    return panel_vectors(isa) if height > 3 else STRIP


def row_ranges(e: Emitter, rows: Val, heights: Sequence[int]) -> Iterator[tuple[int, Val, Val]]:
    """The rows that tiles of each height take, tallest first. The last height is 1."""
    first = e.index(0)
    for height in heights:
        stop = rows - (rows - first) % height
        with e.when(first < stop):
            yield height, first, stop
        first = stop


@contextmanager
def open_block(e: Emitter, product: Product, kind: Kind, stage: OutputStage | None = None) -> Iterator[Block]:
    """Sets up the accumulators of a chunk, and afterwards hands them, or the codes of a stage, to any epilogue."""
    across, down = product.columns.ceil_div(product.block_columns), product.rows.ceil_div(product.block_rows)
    band, place = e.chunk // product.abreast, e.chunk % product.abreast
    place += band // down * product.abreast
    row, column = band % down * product.block_rows, place % across * product.block_columns
    rows, columns = (
        product.block_rows.min(product.rows - row),
        product.block_columns.min(product.columns - column),
    )
    batch, sums, stride = place // across, e.pointer(e.scratch, I32), product.block_columns
    routed, (offset, first, count) = product.routes.ne(0), (e.var(word) for word in (e.index(0), row, rows))
    with e.when(routed):
        for index, word in enumerate((offset, first, count)):
            word.set(e.pointer(product.routes, I64)[batch * ROUTE_WORDS + index])
    row, rows = first.get(), count.get()
    for left, right, top, edge in product.batches.walk(e, 4, batch, batch + rows.min(1)):
        start = e.pointer(product.start, I32) + ((top + row) * product.start_columns + edge + column)
        for r in e.range(product.start.eq(0).select(0, rows)):
            for c in e.range(0, stride, e.lanes):
                initial = (start + (r * product.start_columns + c)).load(e.lanes, count=columns - c)
                (sums + (r * stride + c)).store(initial)
        corner = top + row, edge + column
        matrices = e.pointer(left, U8), e.pointer(right + offset, U8)
        spare = (sums + product.block_rows * stride).cast(U8)
        yield Block(e, product, *matrices, row, rows, column, columns, sums.cast(kind), spare, corner)
        staged = stage.present if stage else e.const(0, MASK)
        done, pitch = staged.select(spare.address, sums.address), staged.select(columns, stride * 4)
        # Routed rows go back to their own places, one by one.
        for r in e.range(routed.select(rows, product.epilogue.ne(0).to(I64))):
            place = e.var(corner[0])
            with e.when(routed):
                place.set(e.pointer(product.result_table, I64)[row + r])
            block, height = e.pointer(done + r * pitch, U8), routed.select(1, rows)
            finish(e, product.epilogue, block, pitch, place.get(), height, corner[1], columns)
