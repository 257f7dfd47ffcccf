"""Float products whose right-hand matrix becomes panels of floats only a piece at a time, in scratch memory.

They give the bits of `float_matmul`.
"""

from collections.abc import Callable

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import F32, KINDS, U8, Kind, Val
from npusim.kernels.matrix.blocks import Block, Product, open_block, spread
from npusim.kernels.matrix.decoders import decoder_variants
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.matmul_float import HEIGHTS, add_products, depth_blocks, load_line
from npusim.kernels.matrix.packing import Plain, copy_panel
from npusim.kernels.matrix.panels import STRIP, Groups, each_group, panel_width

_DEPTH = 256  # of a staged piece, which stays in the first-level cache
_SLACK = 8  # Decoding works in whole lines, which may stick out at either end of a depth block.
_SPAN = _DEPTH + 2 * _SLACK
_STREAMS = 16  # rows of a row-major matrix that the hardware can prefetch side by side


def staging_bytes(lanes: int) -> int:
    """The scratch that these kernels need after their accumulators."""
    return _SPAN * STRIP * lanes * 4


@variants(weights=("f32", "f16", "bf16"))
def unpacked_matmul(weights: str) -> Kernel:
    """For a matrix that so few rows meet that packing it first would take longer than the product."""

    @emitted
    def multiply(e: Emitter, product: Product, plain: Plain) -> None:
        kind = KINDS[weights]
        with open_block(e, product, F32) as block:

            def stage(column: Val, target: Ptr, first: Val, stop: Val) -> None:
                copy_panel(block.panel(column).cast(kind), target, plain, block.columns - column, first, stop)

            step = plain.column_stride.eq(1).select(_STREAMS, _DEPTH)
            _multiply(block, plain.depth, step, stage, kind, F32)

    return multiply


@decoder_variants(acc=("f32", "f16"))
def weight_only_matmul(bits: int, decoder: str, acc: str) -> Kernel:
    @emitted
    def multiply(e: Emitter, product: Product, groups: Groups) -> None:
        dot = Dot(e.isa, bits)
        with open_block(e, product, F32) as block:

            def stage(column: Val, target: Ptr, first: Val, stop: Val) -> None:
                _decode(block, groups, dot, decoder, column, target, first, stop)

            whole_lines = ((groups.size | groups.depth) % dot.depth).eq(0)
            for in_registers in e.either(block.rows.eq(1) & whole_lines):
                if in_registers:
                    _one_row(block, groups, dot, decoder, KINDS[acc])
                else:
                    _multiply(block, groups.depth, _DEPTH, stage, F32, KINDS[acc])

    return multiply


def _multiply(
    block: Block, depth: Val, step: Index, stage: Callable[[Val, Ptr, Val, Val], None], kind: Kind, acc: Kind
) -> None:
    """`stage(column, panel, first, stop)` writes those rows of the panel that begins at that column."""
    e, width = block.e, panel_width(block.e.isa)
    for first, length in depth_blocks(e, depth, step):
        for strip in block.strips():
            staged = block.spare.cast(kind) + (_SLACK - first) * width
            for column in e.range(strip, block.columns.min(strip + STRIP * e.lanes), width):
                stage(column, staged + (column - strip) * _SPAN, first, first + length)
            for tile, rows, column, _, _ in block.sites(strip, HEIGHTS):
                vectors = spread(e, staged + (column - strip) * _SPAN, _SPAN * width, tile.width)
                sums = tile.load(block.resumed | (first > 0))
                for k in e.range(first, first + length):
                    add_products(
                        sums, (row.cast(F32)[k] for row in rows), load_line(e, vectors, kind, k), acc
                    )
                tile.store(sums)


def _one_row(block: Block, groups: Groups, dot: Dot, decoder: str, acc: Kind) -> None:
    """Each weight is used once, so it is decoded in registers."""
    e = block.e
    for strip in block.strips():
        for stack in block.stacks(strip, [1]):
            starts = block.records(stack.column, stack.width, groups, dot.bits)
            for tile, (row,) in block.tiles(stack):
                sums = tile.load(block.resumed)
                for group, first, length in each_group(e, groups.depth, groups.size):
                    records = [start.later(group) for start in starts]
                    decoders = [record.decoder(decoder) for record in records]
                    records[0].prefetch_header()
                    for line in e.range(length // dot.depth):
                        lines = [record.line(line).load(e.lanes) for record in records]
                        for record in records:
                            record.prefetch_lines(line, 1)
                        for index in range(dot.depth):
                            x, shift = row.cast(F32)[first + line * dot.depth + index], dot.shift(index)
                            values = [decode(codes >> shift) for decode, codes in zip(decoders, lines)]
                            add_products(sums, [x], values, acc)
                tile.store(sums)


def _decode(
    block: Block, groups: Groups, dot: Dot, decoder: str, panel: Val, target: Ptr, first: Val, stop: Val
) -> None:
    """Writes the rows `first` to `stop` of the panel at a column, and prefetches those of the next strip."""
    e, width = block.e, panel_width(block.e.isa)
    for group in e.range(first // groups.size, stop.ceil_div(groups.size)):
        origin = group * groups.size
        low, high = (first - origin).max(0) // dot.depth, (stop - origin).min(groups.size).ceil_div(dot.depth)
        for column in e.range(0, width, e.lanes):
            record = block.records(panel + column, 1, groups, dot.bits)[0].later(group)
            decode = record.decoder(decoder)
            (record.header + groups.headers).prefetch()
            for line in e.range(low, high):
                (record.line(line).cast(U8) + groups.lines).prefetch()
                codes = record.line(line).load(e.lanes)
                rows = target + ((origin + line * dot.depth) * width + column)
                for index in range(dot.depth):
                    (rows + index * width).store(decode(codes >> dot.shift(index)))
