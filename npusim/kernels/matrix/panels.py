"""The layouts in which matrix kernels read their operands.

A plain right-hand matrix is cut into *panels* of as many columns as a register tile is wide, which follow
one another. A panel of floats has one row for each k. One of 8-bit integers has each column's sum as
int32, then lines of codes (see `dots`).

A quantised matrix is five *streams*, each of which goes through the strips in order. Four hold the lines of
unsigned codes, one for each vector of a strip. The last holds each group's header: its scales, then its zero
points or offsets. Memory delivers several long streams up to half as fast again as it does one.

A row of quantised activations holds, for each group, three words (`ROW_HEADER`) and then its codes.
Groups are padded with zero activations to whole *runs*, the stretch of k that kernels unroll.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.vector import F32, FLOATS, I32, KINDS, U8, U32, Kind, Val
from npusim.kernels.isa import current_isa
from npusim.kernels.isa.portable import Isa
from npusim.kernels.matrix.decoders import Decoder, decoder_constants, decoder_name
from npusim.kernels.matrix.dots import Dot
from npusim.quant import Format

STRIP = 4
"""The vectors in the widest tile. Columns are padded to whole strips."""

ROW_HEADER = 12
"""The bytes of a group's scale, its sum of codes times minus the zero point, and its sum of values."""

_LEAD = 1536  # bytes by which prefetching runs ahead

RUNS = (8, 32)


def panel_vectors(isa: Isa) -> int:
    return isa.registers // 8


def panel_width(isa: Isa) -> int:
    return panel_vectors(isa) * isa.lanes


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def panel_count(isa: Isa, columns: int) -> int:
    return round_up(columns, STRIP * isa.lanes) // panel_width(isa)


class Groups(NamedTuple):
    """How kernels are told about a `CodeLayout`."""

    depth: Val
    size: Val
    padded: Val  # the size in whole runs
    header: Val  # the bytes of one
    headers: Val  # the bytes of a strip's
    lines: Val  # the bytes that a strip has in each stream of codes
    scale: Val  # a position in FLOATS
    bias: Val  # what was added to codes and zero points to make them unsigned
    constants: Val  # the address of what the decoder needs to know of the encoding


class CodeLayout:
    """The sizes of a quantised matrix with rows of `depth` codes, and of the activations that it meets."""

    def __init__(self, isa: Isa, format: Format, depth: int) -> None:
        self.format, self.depth, self.dot = format, depth, Dot(isa, bits := format.encoding.slot)
        self.variant = bits, decoder_name(format)  # of the kernels that read it
        self.size, self.count = format.group_size(depth), format.groups(depth)
        short, long = RUNS
        self.run = long if round_up(self.size, long) <= 1.125 * round_up(self.size, short) else short
        self.padded = round_up(self.size, self.run)
        self.bias = format.signed << bits - 1

        self._strip, scale = STRIP * isa.lanes, format.scale_dtype.itemsize
        self.header = self._strip * (scale + {"none": 0, "point": 1, "offset": scale}[format.zero])
        self.lines = self.padded_depth * isa.lanes * bits // 8
        self.row_bytes = self.count * ROW_HEADER + self.padded_depth * self.dot.activation.bits // 8

    @property
    def padded_depth(self) -> int:
        whole, ragged = divmod(self.depth, self.size)
        return whole * self.padded + round_up(ragged, self.run)

    @property
    def groups(self) -> tuple[int, ...]:
        scale = FLOATS.index(KINDS[self.format.scale])
        sizes = self.header, self.count * self.header, self.lines
        return (
            self.depth,
            self.size,
            self.padded,
            *sizes,
            scale,
            self.bias,
            decoder_constants(self.format.encoding).ctypes.data,
        )

    def extent(self, columns: int) -> tuple[int, int]:
        """The bytes from one stream of a matrix to the next, and those of the whole matrix."""
        strips = -(-columns // self._strip)
        apart = round_up(strips * self.lines, 64)
        apart += 832 * (apart % 2048 == 0)  # or the streams would share cache sets
        return apart, STRIP * apart + round_up(strips * self.count * self.header, 64)


@lru_cache
def code_layout(format: Format, depth: int) -> CodeLayout:
    return CodeLayout(current_isa(), format, depth)


class Record(NamedTuple):
    """One group of some columns of a quantised matrix, which lie within one vector."""

    e: Emitter
    groups: Groups
    bits: int
    header: Ptr  # in bytes
    column: Val  # within the strip
    lines: Ptr
    lanes: int

    @staticmethod
    def first(matrix: Ptr, apart: Val, groups: Groups, bits: int, column: Val, lanes: int) -> "Record":
        """The first group of the columns from `column` on."""
        e = matrix.emitter
        strip, within = column // (STRIP * e.lanes), column & (STRIP * e.lanes - 1)
        lines = (matrix + (within // e.lanes * apart + strip * groups.lines)).cast(U32)
        header = matrix + (apart * STRIP + strip * groups.headers)
        return Record(e, groups, bits, header, within, lines + (within & (e.lanes - 1)), lanes)

    def beside(self, vectors: Index, apart: Val) -> "Record":
        """The same group, that many vectors further on in the strip."""
        lines = (self.lines.cast(U8) + apart * vectors).cast(U32)
        return self._replace(column=self.column + vectors * self.e.lanes, lines=lines)

    def later(self, groups: Val) -> "Record":
        words = (self.groups.padded >> 2) * (self.bits * self.e.lanes // 8)
        return self._replace(
            header=self.header + groups * self.groups.header, lines=self.lines + groups * words
        )

    def float_address(self, kind: Kind, row: int) -> Ptr:
        """Row 0 has the scales, and row 1 any offsets."""
        return self.header.cast(kind) + (self.column + row * STRIP * self.e.lanes)

    def _floats(self, row: int) -> Val:
        values = self.e.var(self.e.const(0, F32, self.lanes))
        for kind in self.e.choose(self.groups.scale, FLOATS):
            values.set(self.float_address(kind, row).load(self.lanes).to(F32))
        return values.get()

    def scales(self) -> Val:
        return self._floats(0)

    def offsets(self) -> Val:
        return self._floats(1)

    def points(self) -> Val:
        return self.points_address().load(self.lanes).to(I32)

    def decoder(self, name: str) -> Decoder:
        points = self.points() if name == "point" else self.groups.bias
        offsets = self.offsets() if name == "offset" else None
        return Decoder(
            self.bits, name, self.e.pointer(self.groups.constants, F32), self.scales(), points, offsets
        )

    def points_address(self) -> Ptr:
        scale_bytes = self.groups.scale.eq(0).select(4, 2)
        return self.header + (scale_bytes * (STRIP * self.e.lanes) + self.column)

    def line(self, index: Index) -> Ptr:
        return self.lines + index * self.e.lanes

    def prefetch_lines(self, first: Index, count: int) -> None:
        """Keeps ahead of these lines, in a stream that is read just once."""
        for at in range(0, 4 * count * self.e.lanes, 64):
            (self.line(first).cast(U8) + (_LEAD + at)).prefetch()

    def prefetch_header(self) -> None:
        for at in range(0, 2 * STRIP * self.e.lanes, 64):
            (self.header + (_LEAD + at)).prefetch()


def each_group(e: Emitter, depth: Val, size: Val) -> Iterator[tuple[Val, Val, Val]]:
    """A loop that gives each group's number, its first k and its length."""
    number = e.var(0)
    for first in e.range(0, depth, size):
        yield number.get(), first, size.min(depth - first)
        number.set(number + 1)
