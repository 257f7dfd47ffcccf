"""Products of float32 rows with panels of floats, by fused multiply-adds in order of k."""

from collections.abc import Iterable, Iterator

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr, Var
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import F32, I32, KINDS, Kind, Val
from npusim.kernels.matrix.blocks import Product, Site, open_block
from npusim.kernels.matrix.float_stage import FloatStage
from npusim.kernels.matrix.panels import panel_width

HEIGHTS = (6, 4, 2, 1)
_UNROLL = 4

DEPTH_BLOCK = 768
"""The stretch of k over which a panel and a block's rows stay in the second-level cache."""


def add_products(sums: list[list[Var]], left: Iterable[Val], right: list[Val], acc: Kind = F32) -> None:
    """One step along k: `sums[r][v] += left[r] * right[v]`, rounded to `acc`."""
    for row, x in zip(sums, left):
        for total, w in zip(row, right):
            total.set((total + w * x if acc == I32 else w.fma(x, total).to(acc).to(F32)).pinned())


def depth_blocks(e: Emitter, depth: Val, size: Index) -> Iterator[tuple[Val, Val]]:
    """A loop over the first k and the length of each. There is one even if it is empty, to clear the sums."""
    for first in e.range(0, depth.max(1), size):
        yield first, (depth - first).min(size)


def load_line(e: Emitter, vectors: list[tuple[Ptr, int]], kind: Kind, k: Val) -> list[Val]:
    offset = k * panel_width(e.isa)
    return [
        (panel.cast(kind) + (offset + at)).load(e.lanes).to(I32 if kind == I32 else F32)
        for panel, at in vectors
    ]


@variants(
    lambda weights, acc: (weights == "i32") == (acc == "i32"),
    weights=("f32", "f16", "bf16", "i32"),
    acc=("f32", "f16", "i32"),
)
def float_matmul(weights: str, acc: str) -> Kernel:
    """Integers of 32 bits have the layout of floats, so it takes those too."""
    kind, wide = KINDS[weights], I32 if acc == "i32" else F32

    @emitted
    def multiply(e: Emitter, product: Product, depth: Val, places: Val, stage: FloatStage) -> None:
        """`places` holds, as int32, where each k lies in a row. That is how a convolution finds its taps."""
        line_bytes = panel_width(e.isa) * kind.bits // 8
        with open_block(e, product, wide) as block:
            # A panel that just one tile reads is best read in one go.
            for first, length in depth_blocks(e, depth, (block.rows > 2).select(DEPTH_BLOCK, depth + 1)):
                piece = first * line_bytes, (first + length) * line_bytes
                for strip in block.strips():
                    for site in block.sites(strip, HEIGHTS, piece, narrow=True):
                        sums, stop = site.tile.load(block.resumed | (first > 0)), first + length
                        middle = first
                        if site.tile.height == HEIGHTS[0] and acc == "f32":  # Loads are what holds it back.
                            middle += (site.ahead.passes >= _UNROLL).select(length & -_UNROLL, 0)
                            add_run(site, sums, e.pointer(places, I32), first, middle, _UNROLL)
                        add_run(site, sums, e.pointer(places, I32), middle, stop, 1)
                        for last in e.either(stage.present & (stop >= depth)) if wide == F32 else [False]:
                            if last:
                                row, column = block.corner[0] + site.tile.row, block.corner[1] + site.column
                                stage.store(sums, row, column, len(sums), block.columns - site.column)
                            else:
                                site.tile.store(sums)

    def add_run(site: Site, sums: list[list[Var]], places: Ptr, first: Val, stop: Val, unroll: int) -> None:
        e = places.emitter
        for k in e.range(first, stop, unroll):
            for i in range(unroll):
                place, line = places[k + i], load_line(e, site.vectors, kind, k + i)
                add_products(sums, (row.cast(wide)[place] for row in site.rows), line, KINDS[acc])
            site.ahead.advance(site.tile.width * e.lanes * kind.bits // 8, unroll)

    return multiply
