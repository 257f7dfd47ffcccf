"""Convolution in which each output channel reads one input channel, so channels lie in the lanes."""

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import F32, I16, I32, KINDS, Val
from npusim.kernels.matrix.blocks import Product, open_block
from npusim.kernels.matrix.panels import panel_width


@variants(acc=("f32", "f16", "i32"))
def depthwise(acc: str) -> Kernel:
    """Takes float32 for a float `acc`, or else int16 pixels and int32 filters."""
    pixel, kind = (I16, I32) if acc == "i32" else (F32, F32)

    @emitted
    def convolve(e: Emitter, chunk: Val, scratch: Val, product: Product, depth: Val, places: Val) -> None:
        with open_block(e, chunk, scratch, product, kind) as block:
            for strip in block.strips():
                for tile, rows, column, vectors, _ in block.sites(strip, (2, 1)):
                    filters = [panel.cast(kind) + at for panel, at in vectors]
                    sums = tile.load(block.resumed)
                    for tap in e.range(depth):
                        place = e.pointer(places, I32)[tap].to(column.kind) + block.first_column + column
                        for v, weights in enumerate(filters):
                            w = (weights + tap * panel_width(e.isa)).load(e.lanes)
                            for row, totals in zip(rows, sums):
                                x = (row.cast(pixel) + (place + v * e.lanes)).load(e.lanes).to(kind)
                                total = totals[v]
                                total.set(
                                    total + x * w if kind == I32 else w.fma(x, total).to(KINDS[acc]).to(F32)
                                )
                    tile.store(sums)

    return convolve
