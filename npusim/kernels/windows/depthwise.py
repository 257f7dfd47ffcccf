"""Convolution in which each output channel reads one input channel, so channels lie in the lanes.

A tile is one or two vectors of channels at `TILE` neighbouring positions of a row. It loads each column of the input
once for all the windows that see it, and reads padding from a row of fill, so the input is never copied.
Bytes of several rows are interleaved in each lane, so that one dot product takes them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr, Var
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, bands
from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import F32, I16, I32, I64, KINDS, U8, U64, Val
from npusim.kernels.elementwise.regions import finish
from npusim.kernels.isa.portable import Isa
from npusim.kernels.matrix.blocks import RegisterTile
from npusim.kernels.matrix.float_stage import FloatStage
from npusim.kernels.matrix.output_stage import OutputStage
from npusim.kernels.windows.pooling import Slide

TILE = 7
SHAPES = ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))
"""The widths and steps of windows whose columns are unrolled, for f32 and i8. Any other runs as `ANY_SHAPE`."""
ANY_SHAPE = (1, 0)


def rows_in_a_lane(isa: Isa, dtype: str, shape: tuple[int, int]) -> int:
    if KINDS[dtype].bits > 8:
        return 1
    return (3 if shape[0] in (3, 5) else 4) if isa.multiplies_bytes else 2


class Images(NamedTuple):
    """The input, with its channels last."""

    address: Val
    stride: Val  # In bytes.
    fill: Val  # The address of a row of padding.
    depth: Slide
    height: Slide
    width: Slide

    def list_rows(self, table: Ptr, line: Val, together: int) -> Val:
        """Writes the addresses of the rows that a line of the result sees, in sets. Gives their number."""
        e, (_, _, _, depth, height, _) = table.emitter, self
        plane, count = line // height.positions, height.window.ceil_div(together) * together
        image = self.address + plane // depth.positions * self.stride
        for i in e.range(depth.window):
            z = plane % depth.positions * depth.step - depth.pad + i * depth.dilation
            for j in e.range(count):
                y = line % height.positions * height.step - height.pad + j * height.dilation
                inside = _below(z, depth.size) & _below(y, height.size)
                table[i * count + j] = inside.select(image + z * depth.stride + y * height.stride, self.fill)
        return depth.window * count


def _below(index: Val, size: Val) -> Val:
    return index.bitcast(U64) < size.bitcast(U64)


def _interleaved(rows: list[Val], vector: int) -> Val:
    """A lane for each channel of a vector, which holds that channel of each row. A spare byte meets a weight of 0."""
    count, lanes = 1 << (len(rows) - 1).bit_length(), rows[0].code.isa.lanes
    picks = (
        vector * lanes + i // count + min(i % count, len(rows) - 1) * rows[0].lanes
        for i in range(count * lanes)
    )
    woven = joined(rows).shuffle(picks)
    return woven.to(I16) if count == 2 else woven


@variants(
    lambda dtype, shape: shape == ANY_SHAPE or dtype in ("f32", "i8"),
    dtype=("f32", "f16", "i8", "u8"),
    shape=(ANY_SHAPE, *SHAPES),
)
def depthwise(dtype: str, shape: tuple[int, int]) -> Kernel:
    """`dtype` is the accumulator of floats, or else that of the filters, whose partner the input must be.

    The filters have a lane for each channel, for each set of rows and each column of the window.
    """
    (span, step), is_float = shape, KINDS[dtype].bits > 8
    kind = F32 if is_float else I32

    def add_rows(
        sums: list[list[Var]], rows: list[Ptr], fill: Val, filters: list[list[Val]], first: Val, width: Slide
    ) -> None:
        """`first` is the first column that the tile sees."""
        e, apart = rows[0].emitter, width.stride * (1 if step else width.step)
        for column in range((TILE - 1) * (step or 1) + span):
            offset, pixels = first * width.stride + apart * column, [e.var(fill) for _ in sums[0]]
            with e.when(_below(offset, width.size * width.stride), likely=True):
                loaded = [(row.cast(U8) + offset).cast(row.kind).load(len(pixels) * e.lanes) for row in rows]
                for v, x in enumerate(pixels):
                    x.set(_interleaved(loaded, v))
            for position, totals in enumerate(sums):
                if 0 <= (tap := column - position * (step or 1)) < span:
                    for total, x, line in zip(totals, pixels, filters[tap]):
                        w = line.bitcast(F32 if is_float else I16 if x.kind == I16 else KINDS[dtype])
                        added = (
                            w.fma(x, total).to(KINDS[dtype]).to(F32) if is_float else e.isa.dot(total, x, w)
                        )
                        total.set(added.pinned())

    @emitted
    def convolve(
        e: Emitter,
        x: Images,
        filters: Val,
        tiles: Share,
        channels: Share,
        start: Val,
        epilogue: Val,
        stage: OutputStage,
        float_stage: FloatStage,
    ) -> None:
        """`start` holds accumulators to resume from, or is 0. A last tile in a line may run past its end."""
        width, together = x.width, rows_in_a_lane(e.isa, dtype, shape)
        pixel = F32 if is_float else e.isa.partner(KINDS[dtype])
        fill = _interleaved([e.pointer(x.fill, pixel).load(e.lanes)] * together, 0)
        band, (left, right) = channels.innermost(e.chunk)
        left, across = left.min((right - e.lanes).max(0)), width.positions.ceil_div(TILE)
        top, bottom = (n // across * width.positions + n % across * TILE for n in tiles.of(band))
        block, pitch, breadth = e.pointer(e.scratch, kind), channels.each, right - left
        table = (block + (tiles.each + 1) * TILE * pitch).cast(I64)
        codes, stride = stage.corner(top, left, block, breadth)

        def summed(count: Val, position: Val, tile: Val, channel: Val, vectors: int) -> list[list[Var]]:
            places = [channel + v * e.lanes for v in range(vectors)]
            biases = [e.const(0, kind, e.lanes) if is_float else stage.bias(place) for place in places]
            sums = [list(map(e.var, biases)) for _ in range(TILE)]
            with e.when(start.ne(0), likely=False):
                for n, totals in enumerate(sums):
                    row = e.pointer(start, kind) + (position + n).min(bottom - 1) * channels.total
                    for total, place in zip(totals, places):
                        held = (row + place).load(e.lanes, channels.total)
                        total.set(held if is_float else held + total)
            weights = e.var(filters)
            for first in e.range(0, count, together):
                rows = [e.pointer(table[first + j], pixel) + channel for j in range(together)]
                for tap in [e.index(0)] if step else e.range(width.window):
                    taps = (e.pointer(weights, I32) + channels.total * n for n in range(span))
                    lines = [[(line + place).load(e.lanes) for place in places] for line in taps]
                    weights.set(weights + channels.total * (4 * span))
                    column = tile * TILE * width.step - width.pad + tap * width.dilation
                    add_rows(sums, rows, fill, lines, column, width)
            return sums

        for line, begin, end in bands(e, across, *tiles.of(band)):
            count = x.list_rows(table, line, together)
            for tile in e.range(begin, end):
                row = line * width.positions + tile * TILE - top
                for at, vectors in _pieces(e, breadth, 2 if e.isa.registers > 16 and step else 1):
                    sums = summed(count, top + row, tile, left + at, vectors)
                    rows, columns = width.positions - tile * TILE, breadth - at
                    for staged in e.either(float_stage.present if is_float else stage.present):
                        if not staged:
                            RegisterTile(e, block + (row * pitch + at), pitch, TILE, vectors).store(sums)
                        elif is_float:
                            float_stage.store(sums, top + row, left + at, rows, columns)
                        else:
                            stage.store(sums, codes + (row * stride + at), stride, left + at, rows, columns)
        with e.when(epilogue.ne(0)):
            finish(
                e, epilogue, block, stage.present.select(breadth, pitch * 4), top, bottom - top, left, breadth
            )

    return convolve


def _pieces(e: Emitter, channels: Val, widest: int) -> Iterator[tuple[Val, int]]:
    """Loops that give the first channel and the vectors of each tile. The last may overlap the one before."""
    wide = channels & -2 * e.lanes if widest > 1 else e.index(0)
    if widest > 1:
        yield from ((at, 2) for at in e.range(0, wide, 2 * e.lanes))
    yield from ((at.min((channels - e.lanes).max(0)), 1) for at in e.range(wide, channels, e.lanes))
