"""Products of float32 rows with panels of floats, by fused multiply-adds in order of k."""

from collections.abc import Iterable, Iterator

from npusim.kernels.blocks import Product, open_block
from npusim.kernels.jit import Kernel, emitted, variants
from npusim.kernels.panels import panel_width
from npusim.kernels.simd import Emitter, Index, Ptr, Var
from npusim.kernels.vector import F32, I32, KINDS, Kind, Val

HEIGHTS = (6, 4, 2, 1)

DEPTH_BLOCK = 256
"""The stretch of k over which a panel stays in the first-level cache."""


def add_products(sums: list[list[Var]], left: Iterable[Val], right: list[Val], acc: Kind = F32) -> None:
    """One step along k: `sums[r][v] += left[r] * right[v]`, rounded to `acc`."""
    for row, x in zip(sums, left):
        for total, w in zip(row, right):
            total.set(w.fma(x, total).to(acc).to(F32).pinned())


def depth_blocks(e: Emitter, depth: Val, size: Index) -> Iterator[tuple[Val, Val]]:
    """A loop over the first k and the length of each. There is one even if it is empty, to clear the sums."""
    for first in e.range(0, depth.max(1), size):
        yield first, (depth - first).min(size)


def load_line(e: Emitter, vectors: list[tuple[Ptr, int]], kind: Kind, k: Val) -> list[Val]:
    offset = k * panel_width(e.isa)
    return [(panel.cast(kind) + (offset + at)).load(e.lanes).to(F32) for panel, at in vectors]


@variants(weights=("f32", "f16", "bf16"), acc=("f32", "f16"))
def float_matmul(weights: str, acc: str) -> Kernel:
    kind = KINDS[weights]

    @emitted
    def multiply(e: Emitter, chunk: Val, scratch: Val, product: Product, depth: Val, places: Val) -> None:
        """`places` holds, as int32, where each k lies in a row. That is how a convolution finds its taps."""
        line_bytes = panel_width(e.isa) * kind.bits // 8
        with open_block(e, chunk, scratch, product, F32) as block:
            # A panel that just one tile reads is best read in one go.
            for first, length in depth_blocks(e, depth, (block.rows > 2).select(DEPTH_BLOCK, depth + 1)):
                piece = first * line_bytes, (first + length) * line_bytes
                for strip in block.strips():
                    for tile, rows, _, vectors, ahead in block.sites(strip, HEIGHTS, piece, narrow=True):
                        sums = tile.load(block.resumed | (first > 0))
                        for k in e.range(first, first + length):
                            place, line = e.pointer(places, I32)[k], load_line(e, vectors, kind, k)
                            add_products(sums, (row.cast(F32)[place] for row in rows), line, KINDS[acc])
                            ahead.advance(tile.width * e.lanes * kind.bits // 8)
                        tile.store(sums)

    return multiply
