"""Products of float32 rows with float or quantised weights, by fused multiply-adds in order of k."""

from collections.abc import Iterable

from npusim.kernels.blocks import Block, Product, Tile, open_block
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
from npusim.kernels.simd import Emitter, Ptr, Var
from npusim.kernels.vector import F32, I32, KINDS, U32, Kind, Val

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
            total.set(w.fma(x, total).to(acc).to(F32))


@variants(weights=("f32", "f16", "bf16"), acc=("f32", "f16"))
def float_matmul(weights: str, acc: str) -> Kernel:
    kind = KINDS[weights]

    @emitted
    def multiply(e: Emitter, chunk: Val, scratch: Val, product: Product, depth: Val, places: Val) -> None:
        """`places` holds, as int32, where each k lies in a row. That is how a convolution finds its taps."""
        width, size = panel_width(e.isa), kind.bits // 8
        with open_block(e, chunk, scratch, product, F32) as block:
            step = (block.rows > 2).select(DEPTH_BLOCK, depth)
            for _, first, length in each_group(e, depth, step):
                ahead = first * (width * size), length * (width * size)
                for strip in block.strips():
                    for tile, rows, column in block.tiles(strip, HEIGHTS, ahead):
                        right = [panel.cast(kind) + at for panel, at in block.vectors(column, tile.width)]
                        sums = tile.load()
                        for k in e.range(first, first + length):
                            place = e.pointer(places, I32)[k]
                            line = [(vector + k * width).load(e.lanes).to(F32) for vector in right]
                            add_products(sums, (row.cast(F32)[place] for row in rows), line, KINDS[acc])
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


def _codes(dot: Dot, line: Val, index: int) -> Val:
    return (line >> dot.shift(index)) & (1 << dot.bits) - 1


def _one_row(block: Block, groups: Groups, dot: Dot, zero: str, acc: Kind) -> None:
    """Each weight is used once, so it is decoded in registers."""
    e = block.e
    for strip in block.strips():
        for tile, (row,), column in block.tiles(strip, [1]):
            sums, vectors = tile.load(), block.vectors(column, tile.width)
            for group, first, length in each_group(e, groups.depth, groups.size):
                records = [
                    Record(e, groups, panel + group * groups.record, at, e.lanes) for panel, at in vectors
                ]
                decoders = [Decoder.of(record, zero) for record in records]
                for line in e.range(length // dot.depth):
                    lines = [record.line(line).load(e.lanes) for record in records]
                    for index in range(dot.depth):
                        x = row.cast(F32)[first + line * dot.depth + index]
                        values = [decode(_codes(dot, codes, index)) for decode, codes in zip(decoders, lines)]
                        add_products(sums, [x], values, acc)
            tile.store(sums)


def _many_rows(block: Block, groups: Groups, dot: Dot, zero: str, acc: Kind) -> None:
    """A piece of each strip is decoded once into scratch memory, for all rows to use."""
    e, width = block.e, panel_width(block.e.isa)
    span = DEPTH_BLOCK + 2 * _SLACK
    staged = block.spare.cast(F32) + _SLACK * width
    for _, first, length in each_group(e, groups.depth, e.index(DEPTH_BLOCK)):
        low, high = first // groups.size, (first + length).ceil_div(groups.size)
        ahead = low * groups.record, ((high - low) * groups.record).min(length * width * 2)
        for strip in block.strips():
            for panel in e.range(STRIP // panel_vectors(e.isa)):
                target = staged + (panel * span - first) * width
                for group in e.range(low, high):
                    source = block.panel(strip + panel * width) + group * groups.record
                    _decode(groups, dot, zero, source, target, group * groups.size, first, first + length)
            for tile, rows, column in block.tiles(strip, HEIGHTS, ahead):
                _staged_tile(tile, rows, staged + (column - strip) * span, span, first, length, acc)


def _decode(
    groups: Groups, dot: Dot, zero: str, source: Ptr, target: Ptr, origin: Val, first: Val, stop: Val
) -> None:
    """Writes the rows `first` to `stop` of a panel, as far as the group that begins at `origin` has them."""
    e, width = source.emitter, panel_width(source.emitter.isa)
    low, high = (first - origin).max(0) // dot.depth, (stop - origin).min(groups.size).ceil_div(dot.depth)
    for column in e.range(0, width, e.lanes):
        record = Record(e, groups, source, column, e.lanes)
        decode = Decoder.of(record, zero)
        for line in e.range(low, high):
            codes = record.line(line).cast(U32).load(e.lanes)
            rows = target + ((origin + line * dot.depth) * width + column)
            for index in range(dot.depth):
                (rows + index * width).store(decode(_codes(dot, codes, index)))


def _staged_tile(
    tile: Tile, rows: list[Ptr], panel: Ptr, span: int, first: Val, length: Val, acc: Kind
) -> None:
    e, width = tile.e, panel_width(tile.e.isa)
    places = (divmod(v * e.lanes, width) for v in range(tile.width))
    right = [panel + (index * span * width + at) for index, at in places]
    sums = tile.load()
    for k in e.range(length):
        line = [(vector + k * width).load(e.lanes) for vector in right]
        add_products(sums, (row.cast(F32)[first + k] for row in rows), line, acc)
    tile.store(sums)
