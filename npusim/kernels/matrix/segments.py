"""Exact products of unsigned bytes with constant int8 weights on AVX2, which has no instruction for them.

Its byte product gives int16 sums of two terms, and widening each of those takes as long again. Real weights are
mostly small, so a panel's lines are cut into *segments*, each of which adds up in int16 and is widened once.
Whatever the activations, a lane's sum stays in a range 255 times as wide as its weights' magnitudes add up to.
The segment's first line is the start that moves this range into int16.

The byte product saturates if two neighbouring weights add up to more than 128. The excess then goes into a
further line at the end of the panel, which meets the same activations.

A matrix begins with an entry for each panel: how far on its lines, its script and its end lie. The lines
begin with the columns' sums and what the starts add to them. For each segment, the script holds the size of a
list, and then the list: where in a row each of its lines finds its activations.
"""

from npusim.kernels.codegen.emitter import Emitter, Ptr, Var
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import I8, I16, I32, I64, U8, Val
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix.blocks import LINE, Lookahead, Product, RegisterTile, open_block
from npusim.kernels.matrix.output_stage import OutputStage
from npusim.kernels.matrix.panels import panel_vectors, panel_width

HEIGHTS = (6, 4, 2, 1)

_FEW_ROWS = 48


@variants(lambda: not current_isa().multiplies_bytes)
def segmented_matmul() -> Kernel:
    @emitted
    def multiply(e: Emitter, product: Product, bias: Val, stage: OutputStage) -> None:
        """`bias` was added to the activations, to make them unsigned."""
        width = panel_width(e.isa)
        with open_block(e, product, I32, stage) as block:
            for strip in block.strips():
                for stack in block.stacks(strip, HEIGHTS, narrow=True, width=panel_vectors(e.isa)):
                    entry = block.panel(stack.column)
                    lines, script, end = ((entry + entry.cast(I64)[i]).cast(I32) for i in range(3))
                    few = block.rows < _FEW_ROWS  # Then the next panel is prefetched line by line.
                    ahead = Lookahead(end, few.select(stack.passes, 1))
                    vectors = (lines + v * e.lanes for v in range(stack.width))
                    excess = [x.load(e.lanes) * bias.to(I32) + (x + width).load(e.lanes) for x in vectors]
                    starts = [x - y for x, y in zip(block.biases(stage, stack), excess)]
                    # The int16 sums take the registers, so the whole ones lie in memory.
                    first, sums = (RegisterTile.on_stack(e, I32, stack.height, stack.width) for _ in range(2))
                    first.store([starts] * stack.height)
                    for tile, rows in block.tiles(stack):
                        with e.when(block.resumed):
                            first.store(tile.load(offsets=starts))
                        for eager in e.either(few):
                            _add_segments(sums, first, rows, lines + 2 * width, script, end, ahead, eager)
                        block.deliver(stage, tile, sums.in_place())

    return multiply


def _add_segments(
    tile: RegisterTile,
    start: RegisterTile,
    rows: list[Ptr],
    lines: Ptr,
    script: Ptr,
    end: Ptr,
    ahead: Lookahead,
    eager: bool,
) -> None:
    e = tile.e
    line, word, earlier = (e.var(x.address) for x in (lines, script, start.corner))

    def next_line() -> list[Val]:
        vectors = [(e.pointer(line, I32) + v * e.lanes).load(e.lanes) for v in range(tile.width)]
        line.set(line + 4 * panel_width(e.isa))
        if eager:
            ahead.advance(LINE)
        return vectors

    def add_line(partial: list[list[Var]], at: Val) -> None:
        place, weights = e.pointer(at, I32)[0], next_line()
        for row, totals in zip(rows, partial):
            x = (row + place).cast(I32)[0].splat(e.lanes).bitcast(U8)
            for total, w in zip(totals, weights):
                total.set(e.isa.dot(total, x, w.bitcast(I8)).pinned())

    for _ in e.repeat(lambda: word < end.address):
        first = word + 4
        word.set(first + e.pointer(word, I32)[0].to(I64))
        starts = next_line()
        partial = [[e.var(start.bitcast(I16)) for start in starts] for _ in rows]
        add_line(partial, first)  # Outside the loop, it needs no copies of the starts.
        for at in e.range(first + 4, word.get(), 4):
            add_line(partial, at)
        so_far = tile._replace(corner=e.pointer(earlier, I32))
        for r, totals in enumerate(partial):
            for v, total in enumerate(totals):
                tile.cell(r, v).store(e.isa.dot(so_far.cell(r, v).load(e.lanes), total, total.like(1)))
        earlier.set(tile.corner.address)
        if not eager:
            ahead.advance(LINE)
