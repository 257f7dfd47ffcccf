"""Lays out the right-hand matrix of a product. A chunk is one panel of one matrix, or one strip if quantised."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Nest, vectors
from npusim.kernels.codegen.transpose import transpose
from npusim.kernels.codegen.vector import FLOATS, I8, I32, I64, U8, U16, U32, Val
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.panels import STRIP, Groups, Record, each_group, panel_width
from npusim.quant.format import ZEROS


class PanelJob(NamedTuple):
    matrices: Nest  # the parts of the source, then the target
    columns: Val
    skipped: Val  # columns of the target that come before those of the source
    apart: Val  # bytes from panel to panel, or from stream to stream

    def locate(self, e: Emitter, sources: int, width: int) -> Iterator[tuple[list[Ptr], Ptr, Val]]:
        """A chunk's source, its target and its first column, if chunks have `width` columns."""
        across = self.columns.ceil_div(width)
        for addresses in self.matrices.walk(e, sources + 1, e.chunk // across, e.chunk // across + 1):
            *parts, target = (e.pointer(address, U8) for address in addresses)
            yield parts, target, e.chunk % across * width

    def panel(self, e: Emitter) -> Iterator[tuple[Ptr, Ptr, Val]]:
        """A chunk's plain source, its panel and its first column."""
        for (matrix,), target, first in self.locate(e, 1, panel_width(e.isa)):
            yield matrix, target + (self.skipped + first) // panel_width(e.isa) * self.apart, first


class Plain(NamedTuple):
    """A matrix of plain elements. Strides are in elements, and one of them is 1."""

    depth: Val
    column_stride: Val
    depth_stride: Val


def copy_panel(source: Ptr, target: Ptr, plain: Plain, columns: Val, first: Val, stop: Val) -> None:
    """Writes the rows `first` to `stop` of a panel of floats. `source` is its first column, of `columns` left."""
    e, bits = source.emitter, U32 if source.kind.bits == 32 else U16
    source, target, width = source.cast(bits), target.cast(bits), panel_width(e.isa)
    with e.when(plain.column_stride.eq(1)):
        for k in e.range(first, stop):
            for at in range(0, width, e.lanes):
                row = (source + (k * plain.depth_stride + at)).load(e.lanes, count=columns - at)
                (target + (k * width + at)).store(row)
    with e.when(plain.column_stride.ne(1)):
        for column in e.range(0, width, e.lanes):
            # Columns past the end repeat the last one. Their results are never read.
            starts = [source + (column + i).min(columns - 1) * plain.column_stride for i in range(e.lanes)]
            for done, lanes, count in vectors(e, stop - first, e.lanes):
                k = first + done
                square = [(start + k).load(lanes, count).to(U32) for start in starts]
                for i, line in enumerate(transpose(square)):
                    with nullcontext() if count is None else e.when(count > i):
                        (target + ((k + i) * width + column)).store(line.to(bits))


@variants(bits=(32, 16))
def pack_floats(bits: int) -> Kernel:
    kind = U32 if bits == 32 else U16

    @emitted
    def pack(e: Emitter, job: PanelJob, plain: Plain) -> None:
        for matrix, panel, first in job.panel(e):
            source = matrix.cast(kind) + first * plain.column_stride
            copy_panel(source, panel, plain, job.columns - first, e.index(0), plain.depth)

    return pack


@variants(signed=(True, False))
def pack_integers(signed: bool) -> Kernel:
    @emitted
    def pack(e: Emitter, job: PanelJob, plain: Plain) -> None:
        for matrix, panel, first in job.panel(e):
            dot, width, lanes = Dot(e.isa, 8, signed), panel_width(e.isa), e.lanes
            for at in e.range(0, width, lanes):
                column, lines = first + at, panel.cast(U32) + at
                total = e.var(e.const(0, I32, lanes))
                for k in e.range(0, plain.depth, dot.depth):
                    line = e.var(e.const(0, U32, lanes))
                    for by_rows in e.either(plain.column_stride.eq(1)):
                        if by_rows:
                            for i in range(dot.depth):
                                count = (k + i < plain.depth).select(job.columns - column, 0)
                                row = (matrix + ((k + i) * plain.depth_stride + column)).load(
                                    lanes, count=count
                                )
                                line.set(line | row.to(U32) << 8 * i)
                        else:
                            starts = _starts(e, column, job.columns, plain.column_stride)
                            line.set(_words(matrix + k, starts, plain.depth - k))
                    for i in range(dot.depth):
                        total.set(total + (line >> 8 * i).to(I8 if signed else U8).to(I32))
                    (lines + (k // dot.depth + 1) * width).store(_arrange(dot, line))
                lines.store(total.bitcast(U32))

    return pack


class RowBytes(NamedTuple):
    """The strides of a quantised matrix in the portable form."""

    codes: Val
    scales: Val
    zeros: Val


def portable_point(zeros: Ptr, group: Val, bits: int, bias: Val) -> Val:
    """A group's zero point, made unsigned as its codes are."""
    stored = zeros[group] if bits == 8 else (zeros[group >> 1] >> ((group & 1) * 4).to(U8)) & 15
    return stored ^ bias.to(U8)


@variants(bits=(4, 8), zero=ZEROS)
def pack_codes(bits: int, zero: str) -> Kernel:
    @emitted
    def pack(e: Emitter, job: PanelJob, strides: RowBytes, groups: Groups) -> None:
        dot, lanes = Dot(e.isa, bits), e.lanes
        flip = groups.bias.to(U32) * (0x11111111 if bits == 4 else 0x01010101)
        for (codes, scales, zeros), target, first in job.locate(e, 3, STRIP * lanes):
            for at in e.range(0, STRIP * lanes, lanes):
                start = Record.first(target, job.apart, groups, bits, job.skipped + first + at, lanes)
                starts = _starts(e, first + at, job.columns, strides.codes)
                for group, k, length in each_group(e, groups.depth, groups.size):
                    record = start.later(group)
                    source, valid = codes + k * bits // 8, (length * bits).ceil_div(8)
                    for line in e.range(length.ceil_div(dot.depth)):
                        words = _words(source + line * 4, starts, valid - line * 4)
                        record.line(line).store(_arrange(dot, words ^ flip))
                    for i in e.range(at, at + lanes):
                        row = (first + i).min(job.columns - 1)
                        sources = scales + row * strides.scales, zeros + row * strides.zeros
                        _pack_header(record._replace(column=i), *sources, group, bits, zero)

    return pack


def _pack_header(record: Record, scales: Ptr, zeros: Ptr, group: Val, bits: int, zero: str) -> None:
    e = record.e
    for kind in e.choose(record.groups.scale, FLOATS):
        record.float_address(kind, 0)[0] = scales.cast(kind)[group]
        if zero == "offset":
            record.float_address(kind, 1)[0] = zeros.cast(kind)[group]
    if zero == "point":
        record.points_address()[0] = portable_point(zeros, group, bits, record.groups.bias)


def _starts(e: Emitter, first: Val, columns: Val, stride: Val) -> Ptr:
    """Where each of a vector's columns begins. Those past the end repeat the last one."""
    starts = e.stack(I64, e.lanes)
    starts.store((e.iota(e.lanes, I64) + first).min(columns - 1) * stride)
    return starts


def _words(source: Ptr, starts: Ptr, valid: Val) -> Val:
    """Four bytes from each of `starts`, of which those past `valid` are taken as zero."""
    e = source.emitter
    words = e.var(e.const(0, U32, e.lanes))
    for whole in e.either(valid >= 4):
        if whole:
            for i in range(e.lanes):
                words.set(words.with_lane(i, (source + starts[i]).cast(U32)[0]))
        else:
            for lane in e.range(e.lanes):
                words.set(words.with_lane(lane, (source + starts[lane]).load(4, count=valid).bitcast(U32)))
    return words.get()


def _arrange(dot: Dot, words: Val) -> Val:
    """Moves codes from their natural order to where `dot` expects them."""
    line = words.like(0)
    for index in range(dot.depth):
        line |= ((words >> index * dot.bits) & (1 << dot.bits) - 1) << dot.shift(index)
    return line
