"""Convolution in which each output channel reads one input channel, so channels lie in the lanes.

A tile is one vector of channels at `TILE` neighbouring positions of a row. It loads each column of the input
once for all the windows that see it, and reads padding from a row of fill, so the input is never copied.
Bytes of several rows are interleaved in each lane, so that one dot product takes them all.
"""

from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr, Var
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, bands, covering
from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import F32, I16, I32, I64, KINDS, U8, U64, Val
from npusim.kernels.elementwise.regions import finish
from npusim.kernels.isa.portable import Isa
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


def _interleaved(rows: list[Val]) -> Val:
    """A lane for each channel, which holds that channel of each row. A spare byte meets a weight of 0."""
    count = 1 << (len(rows) - 1).bit_length()
    lanes = joined(rows).shuffle(i // count + i % count * rows[0].lanes for i in range(count * rows[0].lanes))
    return lanes.to(I16) if count == 2 else lanes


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
        sums: list[Var], rows: list[Ptr], fill: Val, filters: list[Val], first: Val, width: Slide
    ) -> None:
        """`first` is the first column that the tile sees."""
        e, apart = rows[0].emitter, width.stride * (1 if step else width.step)
        for column in range((TILE - 1) * (step or 1) + span):
            offset, x = first * width.stride + apart * column, e.var(fill)
            with e.when(_below(offset, width.size * width.stride)):
                loaded = [(row.cast(U8) + offset).cast(row.kind).load(e.lanes) for row in rows]
                x.set(loaded[0] if is_float else _interleaved(loaded))
            for position, total in enumerate(sums):
                if 0 <= (tap := column - position * (step or 1)) < span:
                    w = filters[tap].bitcast(F32 if is_float else I16 if x.kind == I16 else KINDS[dtype])
                    total.set(
                        w.fma(x, total).to(KINDS[dtype]).to(F32) if is_float else e.isa.dot(total, x, w)
                    )

    @emitted
    def convolve(
        e: Emitter, x: Images, filters: Val, tiles: Share, channels: Share, start: Val, epilogue: Val
    ) -> None:
        """`start` holds accumulators to resume from, or is 0. A last tile in a line may run past its end."""
        width, together = x.width, rows_in_a_lane(e.isa, dtype, shape)
        pixel = F32 if is_float else e.isa.partner(KINDS[dtype])
        fill = e.pointer(x.fill, pixel).load(e.lanes)
        fill = fill if is_float else _interleaved([fill] * together)
        band, (left, right) = channels.innermost(e.chunk)
        left, across = left.min((right - e.lanes).max(0)), width.positions.ceil_div(TILE)
        top, bottom = (n // across * width.positions + n % across * TILE for n in tiles.of(band))
        block, pitch = e.pointer(e.scratch, kind), channels.each
        table = (block + (tiles.each + 1) * TILE * pitch).cast(I64)
        for line, begin, end in bands(e, across, *tiles.of(band)):
            count = x.list_rows(table, line, together)
            for tile in e.range(begin, end):
                position = line * width.positions + tile * TILE
                for at in covering(e, right - left, e.lanes):
                    sums = [e.var(e.const(0, kind, e.lanes)) for _ in range(TILE)]
                    with e.when(start.ne(0)):
                        for n, total in enumerate(sums):
                            row = e.pointer(start, kind) + (position + n).min(bottom - 1) * channels.total
                            total.set((row + (left + at)).load(e.lanes, channels.total))
                    weights = e.var(filters + (left + at) * 4)
                    for first in e.range(0, count, together):
                        rows = [e.pointer(table[first + j], pixel) + (left + at) for j in range(together)]
                        for tap in [e.index(0)] if step else e.range(width.window):
                            lines = [
                                (e.pointer(weights, I32) + channels.total * n).load(e.lanes)
                                for n in range(span)
                            ]
                            weights.set(weights + channels.total * (4 * span))
                            column = tile * TILE * width.step - width.pad + tap * width.dilation
                            add_rows(sums, rows, fill, lines, column, width)
                    for n, total in enumerate(sums):
                        (block + ((position - top + n) * pitch + at)).store(total)
        finish(e, epilogue, block, pitch * 4, top, bottom - top, left, right - left)

    return convolve
