"""Pooling and convolution with the positions along a row in the lanes, for when channels cannot fill them.

A chunk is one patch of the results of some groups. The input under it is staged in scratch memory: padded,
and split into phases by its column modulo the step, so that each tap of a vector of positions is one plain load.
Every result meets its taps in the order of the other kernels, so it has their bits.
"""

from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Nest, Share, covering
from npusim.kernels.codegen.vector import I32, I64, KINDS, Val
from npusim.kernels.elementwise.regions import FRAME_HEADER_WORDS, set_place
from npusim.kernels.matrix.blocks import row_ranges
from npusim.kernels.matrix.matvec import add_product
from npusim.kernels.rows.reductions import COMBINE
from npusim.kernels.windows.pooling import Slide

WIDEST_TILE = 8
_TILES = {4: 3, 3: 3, 2: 4, 1: WIDEST_TILE}  # The vectors of positions that so many filters take at once.


class Planes(NamedTuple):
    """The input of one group."""

    channels: Val
    channel_stride: Val  # In bytes.
    depth: Slide
    height: Slide
    width: Slide


class Staging(NamedTuple):
    """The scratch holds a set of padded planes for each phase, and after `size` elements a table."""

    rows: Val  # Of one plane.
    pitch: Val
    size: Val
    fill: Val  # The address of what padding holds.
    copy: Val  # The region instruction that copies 32-bit elements, and its places.


class Filters(NamedTuple):
    """Those of one group. A pool has one, without weights."""

    number: Val
    taps: Val
    places: Val  # A table of int32: where each tap lies in the stage.
    initial: Val  # The address of what results start from.
    out_stride: Val  # Elements from one's results to the next one's.


def _run(e: Emitter, instruction: Val, rows: Val, columns: Val, *streams: tuple[Val, Index, Index]) -> None:
    frame = e.stack(I64, FRAME_HEADER_WORDS + 3 * len(streams))
    frame[0], frame[1] = rows, columns
    for place, stream in enumerate(streams):
        set_place(frame, place, *stream)
    e.call_at(e.pointer(instruction, I64)[0], instruction + 8, frame.address, e.index(0))


def _seen(slide: Slide, first: Val, end: Val) -> tuple[Val, Val, Val, Val]:
    """What positions see of an axis: the first entry, the padding before it, how many, and if any is padding."""
    low = first * slide.step - slide.pad
    high = (end - 1) * slide.step - slide.pad + (slide.window - 1) * slide.dilation + 1
    start = low.max(0)
    return start, start - low, high.min(slide.size) - start, (low < 0) | (high > slide.size)


@variants(kind=("max", "sum", "conv"), dtype=("f32", "i32"))
def slide_over_planes(kind: str, dtype: str) -> Kernel:
    """The nest walks the groups of the input, of the weights and of the result, which is row-major."""
    element = KINDS[dtype]

    def step(total: Val, x: Val, weight: Val | None) -> Val:
        if weight is None:
            return COMBINE[kind](total, x)
        return add_product(total, x, weight).pinned()

    def fold(
        e: Emitter, staged: Ptr, weights: Ptr, out: Ptr, filters: Filters, spots: Ptr, count: Val, lanes: Val
    ) -> None:
        for height, first, stop in row_ranges(e, filters.number, list(_TILES) if kind == "conv" else [1]):
            tile = range(_TILES[height])
            for top in e.range(first, stop, height):
                for spot in e.range(0, count, len(tile)):
                    starts = [staged + spots[(spot + v) * 2] for v in tile]
                    initial = e.pointer(filters.initial, element)[0].splat(e.lanes)
                    sums = [[e.var(initial) for _ in tile] for _ in range(height)]
                    for tap in e.range(filters.taps):
                        place = e.pointer(filters.places, I32)[tap]
                        line = [(start + place).load(e.lanes) for start in starts]
                        for r, totals in enumerate(sums):
                            weight = weights[(top + r) * filters.taps + tap] if kind == "conv" else None
                            for total, x in zip(totals, line):
                                total.set(step(total, x, weight))
                    for whole in e.either(lanes >= e.lanes):
                        for v in tile:
                            target = out + spots[(spot + v) * 2 + 1]
                            for r, totals in enumerate(sums):
                                (target + (top + r) * filters.out_stride).store(
                                    totals[v], None if whole else lanes
                                )

    @emitted
    def kernel(
        e: Emitter,
        nest: Nest,
        groups: Share,
        rows: Share,
        columns: Share,
        source: Planes,
        stage: Staging,
        filters: Filters,
    ) -> None:
        channels, channel_stride, depth, height, width = source
        band, (left, right) = columns.innermost(e.chunk)
        sheet, (top, bottom) = rows.innermost(band)
        level = sheet % depth.positions
        first_row, rows_before, row_count, row_pads = _seen(height, top, bottom)
        first_column, columns_before, column_count, column_pads = _seen(width, left, right)
        staged, plane = e.pointer(e.scratch, element), stage.rows * stage.pitch
        with e.when(row_pads | column_pads | _seen(depth, level, level + 1)[3]):
            _run(e, stage.copy, e.index(1), stage.size, (e.scratch, 0, 4), (stage.fill, 0, 0))

        # For each vector of positions: where it lies in the stage, and in the result.
        spots, count = (staged + stage.size).cast(I32), e.var(0)
        for row in e.range(bottom - top):
            for column in covering(e, right - left, e.lanes):
                spots[count * 2] = (row * height.step * stage.pitch + column).to(I32)
                spots[count * 2 + 1] = (row * width.positions + column).to(I32)
                count.set(count + 1)
        for extra in range(WIDEST_TILE - 1):  # The last tile repeats the last vector.
            (spots + (count + extra) * 2).store((spots + (count - 1) * 2).load(2))

        def stage_plane(source: Val, number: Val) -> None:
            for phase in e.range(width.step):
                first, end = (
                    (edge - phase).ceil_div(width.step)
                    for edge in (columns_before, columns_before + column_count)
                )
                target = staged + (
                    (phase * channels * depth.window + number) * plane + rows_before * stage.pitch + first
                )
                start = source + (first * width.step + phase - columns_before) * 4
                with e.when(first < end):
                    streams = (target.address, stage.pitch * 4, 4), (start, height.stride, width.step * 4)
                    _run(e, stage.copy, row_count, end - first, *streams)

        for x, weights, out in nest.walk(e, 3, *groups.of(sheet // depth.positions)):
            corner = x + first_row * height.stride + first_column * 4
            for tap in e.range(depth.window):
                layer = level * depth.step - depth.pad + tap * depth.dilation
                inside = (layer >= 0) & (layer < depth.size) & (row_count > 0) & (column_count > 0)
                for channel in e.range(inside.select(channels, 0)):
                    stage_plane(
                        corner + channel * channel_stride + layer * depth.stride, channel * depth.window + tap
                    )
            patch = e.pointer(out, element) + ((level * height.positions + top) * width.positions + left)
            fold(e, staged, e.pointer(weights, element), patch, filters, spots, count.get(), right - left)

    return kernel
