"""The layouts in which matrix kernels read their operands.

The right-hand matrix is cut into *panels* of as many columns as a register tile is wide, and each
panel is one stream along k:

- floats: one row of the panel for each k;
- 8-bit integers: each column's sum as int32, then lines of codes (see `dots`);
- quantised: for each group, its scales, its zero points or offsets, then lines of unsigned codes.

A row of quantised activations holds, for each group, three words (`ROW_HEADER`) and then its codes.
Groups are padded with zero activations to whole *runs*, the stretch of k that kernels unroll.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from npusim.kernels.dots import Dot
from npusim.kernels.isa import Isa, current_isa
from npusim.kernels.simd import Emitter, Index, Ptr
from npusim.kernels.vector import F32, FLOATS, I32, KINDS, U8, U32, Val
from npusim.quant import Format

STRIP = 4
"""The vectors in the widest tile. Columns are padded to whole strips."""

ROW_HEADER = 12
"""The bytes of a group's scale, its sum of codes times minus the zero point, and its sum of values."""

RUNS = (8, 32)
ZEROS = ("none", "point", "offset")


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
    header: Val  # the bytes before a group's lines
    record: Val  # the bytes from one group to the next
    scale: Val  # a position in FLOATS
    bias: Val  # what was added to codes and zero points to make them unsigned


class CodeLayout:
    """The sizes of a quantised matrix with rows of `depth` codes, and of the activations that it meets."""

    def __init__(self, isa: Isa, format: Format, depth: int) -> None:
        self.format, self.depth, self.dot = format, depth, Dot(isa, format.bits)
        self.size, self.count = format.group_size(depth), format.groups(depth)
        short, long = RUNS
        self.run = long if round_up(self.size, long) <= 1.125 * round_up(self.size, short) else short
        self.padded = round_up(self.size, self.run)
        self.bias = -format.code_range[0]

        width, scale = panel_width(isa), format.scale_dtype.itemsize
        zero = {"none": 0, "point": 1, "offset": scale}[format.zero]
        self.header = round_up(width * (scale + zero), 4 * isa.lanes)
        self.record = self.header + self.padded * width * format.bits // 8
        unused = self.count * self.padded - self.padded_depth
        self.panel_bytes = self.count * self.record - unused * width * format.bits // 8
        self.row_bytes = self.count * ROW_HEADER + self.padded_depth * self.dot.activation.bits // 8

    @property
    def padded_depth(self) -> int:
        whole, ragged = divmod(self.depth, self.size)
        return whole * self.padded + round_up(ragged, self.run)

    @property
    def groups(self) -> tuple[int, ...]:
        scale = FLOATS.index(KINDS[self.format.scale])
        return self.depth, self.size, self.padded, self.header, self.record, scale, self.bias


@lru_cache
def code_layout(format: Format, depth: int) -> CodeLayout:
    return CodeLayout(current_isa(), format, depth)


class Record(NamedTuple):
    """One group of some columns of a quantised panel."""

    e: Emitter
    groups: Groups
    start: Ptr  # of the group, in bytes
    column: Index  # within the panel
    lanes: int

    def _floats(self, row: int) -> Val:
        e, at = self.e, row * panel_width(self.e.isa) + self.column
        values = e.var(e.const(0, F32, self.lanes))
        for kind in e.choose(self.groups.scale, FLOATS):
            values.set((self.start.cast(kind) + at).load(self.lanes).to(F32))
        return values.get()

    def scales(self) -> Val:
        return self._floats(0)

    def offsets(self) -> Val:
        return self._floats(1)

    def points(self) -> Val:
        return self.points_address().load(self.lanes).to(I32)

    def points_address(self) -> Ptr:
        scale_bytes = self.groups.scale.eq(0).select(4, 2)
        return self.start.cast(U8) + (scale_bytes * panel_width(self.e.isa) + self.column)

    def line(self, index: Index) -> Ptr:
        return (self.start + self.groups.header).cast(U32) + (index * panel_width(self.e.isa) + self.column)


class Decoder:
    """Turns the unsigned codes of one group into the float32 values that they stand for."""

    def __init__(self, bits: int, scales: Val, points: Val, offsets: Val | None) -> None:
        self.bits, self.scales, self.points, self.offsets = bits, scales, points.to(I32), offsets

    @staticmethod
    def of(record: Record, bits: int, zero: str) -> "Decoder":
        points = record.points() if zero == "point" else record.groups.bias
        return Decoder(bits, record.scales(), points, record.offsets() if zero == "offset" else None)

    def __call__(self, codes: Val) -> Val:
        """Takes the code in the low bits of each lane."""
        codes, points = codes.to(I32), self.points
        if self.bits == 4 and codes.lanes == 16:  # One lookup does for masking and converting.
            table = codes.code.vector(range(16), F32)
            shared = points.lanes == 1
            steps = (table - points.to(F32)).lookup(codes) if shared else table.lookup(codes) - points.to(F32)
        else:
            steps = ((codes & (1 << self.bits) - 1) - points).to(F32)
        return steps * self.scales if self.offsets is None else steps.fma(self.scales, self.offsets)


def each_group(e: Emitter, depth: Val, size: Val) -> Iterator[tuple[Val, Val, Val]]:
    """A loop that gives each group's number, its first k and its length."""
    number = e.var(0)
    for first in e.range(0, depth, size):
        yield number.get(), first, size.min(depth - first)
        number.set(number + 1)
