"""Products of float32 rows with float or quantised weights, by fused multiply-adds in order of k."""

from collections.abc import Iterable, Iterator

from npusim.kernels.blocks import Block, Product, open_block, spread
from npusim.kernels.dots import Dot
from npusim.kernels.jit import Kernel, emitted, variants
from npusim.kernels.panels import (
    STRIP,
    ZEROS,
    Decoder,
    Groups,
    Record,
    each_group,
    panel_vectors,
    panel_width,
)
from npusim.kernels.simd import Emitter, Index, Ptr, Var
from npusim.kernels.vector import F32, I32, KINDS, U8, Kind, Val

HEIGHTS = (6, 4, 2, 1)

DEPTH_BLOCK = 256
"""The stretch of k over which a panel stays in the first-level cache."""

_SLACK = 8  # Decoding works in whole lines, which may stick out at either end of a depth block.


def staging_bytes(lanes: int) -> int:
    """The scratch that `weight_only_matmul` needs after its accumulators."""
    return (DEPTH_BLOCK + 2 * _SLACK) * STRIP * lanes * 4


def add_products(sums: list[list[Var]], left: Iterable[Val], right: list[Val], acc: Kind = F32) -> None:
    """One step along k: `sums[r][v] += left[r] * right[v]`, rounded to `acc`."""
    for row, x in zip(sums, left):
        for total, w in zip(row, right):
            total.set(w.fma(x, total).to(acc).to(F32).pinned())


@variants(weights=("f32", "f16", "bf16"), acc=("f32", "f16"))
def float_matmul(weights: str, acc: str) -> Kernel:
    kind = KINDS[weights]

    @emitted
    def multiply(
        e: Emitter, chunk: Val, scratch: Val, product: Product, depth: Val, places: Val, pitch: Val, step: Val
    ) -> None:
        """`places` holds, as int32, where each k lies in a row. That is how a convolution finds its taps.

        The lines of a panel are `pitch` elements apart, and are taken `step` at a time.
        """
        line_bytes = pitch * (kind.bits // 8)
        with open_block(e, chunk, scratch, product, F32) as block:
            # A packed panel that just one tile reads is best read in one go.
            once = (block.rows <= 2) & pitch.eq(panel_width(e.isa))
            for first, length in _depth_blocks(e, depth, once.select(depth + 1, step)):
                piece = first * line_bytes, (first + length) * line_bytes
                for strip in block.strips():
                    for tile, rows, _, vectors, ahead in block.sites(strip, HEIGHTS, piece):
                        sums = tile.load(block.resumed | (first > 0))
                        for k in e.range(first, first + length):
                            place, line = e.pointer(places, I32)[k], _line(vectors, kind, k * pitch)
                            add_products(sums, (row.cast(F32)[place] for row in rows), line, KINDS[acc])
                            ahead.advance(tile.width * e.lanes * kind.bits // 8)
                        tile.store(sums)

    return multiply


@variants(bits=(4, 8), zero=ZEROS, acc=("f32", "f16"))
def weight_only_matmul(bits: int, zero: str, acc: str) -> Kernel:
    """Gives the bits of `float_matmul` on the dequantised weights."""

    @emitted
    def multiply(e: Emitter, chunk: Val, scratch: Val, product: Product, groups: Groups) -> None:
        dot = Dot(e.isa, bits)
        with open_block(e, chunk, scratch, product, F32) as block:
            whole_lines = ((groups.size | groups.depth) % dot.depth).eq(0)
            for in_registers in e.either(block.rows.eq(1) & whole_lines):
                (_one_row if in_registers else _many_rows)(block, groups, dot, zero, KINDS[acc])

    return multiply


def _depth_blocks(e: Emitter, depth: Val, size: Index) -> Iterator[tuple[Val, Val]]:
    """A loop over the first k and the length of each. There is one even if it is empty, to clear the sums."""
    for first in e.range(0, depth.max(1), size):
        yield first, (depth - first).min(size)


def _line(vectors: list[tuple[Ptr, int]], kind: Kind, offset: Val) -> list[Val]:
    return [(panel.cast(kind) + (offset + at)).load(panel.emitter.lanes).to(F32) for panel, at in vectors]


def _one_row(block: Block, groups: Groups, dot: Dot, zero: str, acc: Kind) -> None:
    """Each weight is used once, so it is decoded in registers."""
    e = block.e
    for strip in block.strips():
        for tile, (row,), _, vectors, ahead in block.sites(strip, [1]):
            sums = tile.load(block.resumed)
            for group, first, length in each_group(e, groups.depth, groups.size):
                records = [
                    Record(e, groups, panel + group * groups.record, at, e.lanes) for panel, at in vectors
                ]
                decoders = [Decoder.of(record, dot.bits, zero) for record in records]
                for line in e.range(length // dot.depth):
                    lines = [record.line(line).load(e.lanes) for record in records]
                    ahead.advance(4 * tile.width * e.lanes)
                    for index in range(dot.depth):
                        x = row.cast(F32)[first + line * dot.depth + index]
                        values = [decode(codes >> dot.shift(index)) for decode, codes in zip(decoders, lines)]
                        add_products(sums, [x], values, acc)
            tile.store(sums)


def _many_rows(block: Block, groups: Groups, dot: Dot, zero: str, acc: Kind) -> None:
    """A piece of each strip is decoded once into scratch memory, for all rows to use."""
    e, width = block.e, panel_width(block.e.isa)
    span = DEPTH_BLOCK + 2 * _SLACK
    staged = block.spare.cast(F32) + _SLACK * width
    for first, length in _depth_blocks(e, groups.depth, DEPTH_BLOCK):
        for strip in block.strips():
            for panel in e.range(STRIP // panel_vectors(e.isa)):
                source, target = block.panel(strip + panel * width), staged + (panel * span - first) * width
                _decode(block, groups, dot, zero, source, target, first, first + length)
            for tile, rows, column, _, _ in block.sites(strip, HEIGHTS):
                panels = (staged + (column - strip) * span).cast(U8)
                vectors = spread(e, panels, 4 * span * width, tile.width)
                sums = tile.load(block.resumed | (first > 0))
                for k in e.range(length):
                    add_products(
                        sums, (row.cast(F32)[first + k] for row in rows), _line(vectors, F32, k * width), acc
                    )
                tile.store(sums)


def _decode(
    block: Block, groups: Groups, dot: Dot, zero: str, panel: Ptr, target: Ptr, first: Val, stop: Val
) -> None:
    """Writes the rows `first` to `stop` of a panel, and prefetches those of the next strip."""
    e, width = block.e, panel_width(block.e.isa)
    strip_bytes = block.product.panel_bytes * (STRIP // panel_vectors(e.isa))
    for group in e.range(first // groups.size, stop.ceil_div(groups.size)):
        origin = group * groups.size
        low, high = (first - origin).max(0) // dot.depth, (stop - origin).min(groups.size).ceil_div(dot.depth)
        for column in e.range(0, width, e.lanes):
            record = Record(e, groups, panel + group * groups.record, column, e.lanes)
            decode = Decoder.of(record, dot.bits, zero)
            for line in e.range(low, high):
                (record.line(line).cast(U8) + strip_bytes).prefetch()
                codes = record.line(line).load(e.lanes)
                rows = target + ((origin + line * dot.depth) * width + column)
                for index in range(dot.depth):
                    (rows + index * width).store(decode(codes >> dot.shift(index)))
