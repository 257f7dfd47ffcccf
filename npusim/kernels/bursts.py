"""Exact products of unsigned bytes with constant int8 weights on AVX2, which has no instruction for them.

Its byte product gives int16 sums of two terms, and widening each of those takes as long again. Real weights are
mostly small, so a panel's lines are cut into *bursts*, each of which adds up in int16 and is widened once.
Whatever the activations, a lane's sum stays in a range 255 times as wide as its weights' magnitudes add up to.
The burst's first line is the start that moves this range into int16.

The byte product saturates if two neighbouring weights add up to more than 128. The excess then goes into a
further line at the end of the panel, which meets the same activations.

A matrix begins with an entry for each panel: how far on its lines, its script and its end lie. The lines
begin with the columns' sums and what the starts add to them. For each burst, the script holds the size of a
list, and then the list: where in a row each of its lines finds its activations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from npusim.kernels.blocks import LINE, Lookahead, Product, Tile, open_block
from npusim.kernels.dots import Dot, byte_pairs, pair_sums
from npusim.kernels.isa import AVX2
from npusim.kernels.jit import emitted, only_for
from npusim.kernels.panels import panel_vectors, panel_width, round_up
from npusim.kernels.simd import Emitter, Ptr, Var
from npusim.kernels.vector import I8, I16, I32, I64, U32, Val

HEIGHTS = (6, 4, 2, 1)
ENTRY_BYTES = 24

_BUDGET = 0xFFFF // 255  # for the magnitudes of one lane's weights in a burst
_LONGEST = 64  # lines
_WINDOW = 64  # lines that are tried for the last place in a burst
_FEW_ROWS = 48

Bytes = npt.NDArray[Any]


@only_for(AVX2)
@emitted
def burst_matmul(e: Emitter, chunk: Val, scratch: Val, product: Product, bias: Val) -> None:
    """`bias` was added to the activations, to make them unsigned."""
    width = panel_width(e.isa)
    with open_block(e, chunk, scratch, product, I32) as block:
        for strip in block.strips():
            for stack in block.stacks(strip, HEIGHTS, narrow=True, width=panel_vectors(e.isa)):
                entry = block.panel(stack.column)
                lines, script, end = ((entry + entry.cast(I64)[i]).cast(I32) for i in range(3))
                few = block.rows < _FEW_ROWS  # Then the next panel is prefetched line by line.
                ahead = Lookahead(end, few.select(stack.passes, 1))
                for tile, rows in block.tiles(stack):
                    sums = tile.load(block.resumed)
                    for v in range(tile.width):
                        totals, starts = ((lines + (i * width + v * e.lanes)).load(e.lanes) for i in range(2))
                        for row in sums:
                            row[v].set(row[v] - (totals * bias.to(I32) + starts))
                    tile.store(sums)
                    for eager in e.either(few):
                        _add_bursts(tile, rows, lines + 2 * width, script, end, ahead, eager)


def _add_bursts(
    tile: Tile, rows: list[Ptr], lines: Ptr, script: Ptr, end: Ptr, ahead: Lookahead, eager: bool
) -> None:
    e = tile.e
    line, word = e.var(lines.address), e.var(script.address)

    def next_line() -> list[Val]:
        vectors = [(e.pointer(line, I32) + v * e.lanes).load(e.lanes) for v in range(tile.width)]
        line.set(line + 4 * panel_width(e.isa))
        if eager:
            ahead.advance(LINE)
        return vectors

    def add_line(partial: list[list[Var]], at: Val) -> None:
        place, weights = e.pointer(at, I32)[0], next_line()
        for row, totals in zip(rows, partial):
            x = (row + place).cast(I32)[0].splat(e.lanes)
            for total, w in zip(totals, weights):
                total.set((total + byte_pairs(x, w)).pinned())

    for _ in e.repeat(lambda: word < end.address):
        first = word + 4
        word.set(first + e.pointer(word, I32)[0].to(I64))
        starts = next_line()
        partial = [[e.var(start.bitcast(I16)) for start in starts] for _ in rows]
        add_line(partial, first)  # Outside the loop, it needs no copies of the starts.
        for at in e.range(first + 4, word.get(), 4):
            add_line(partial, at)
        for r, totals in enumerate(partial):
            for v, total in enumerate(totals):
                tile.cell(r, v).store(tile.cell(r, v).load(e.lanes) + pair_sums(total))
        if not eager:
            ahead.advance(LINE)


def cut(panels: Bytes, places: npt.NDArray[np.int32]) -> list[tuple[Bytes, Bytes]]:
    """The lines and the script for each of some plain panels."""
    most, sizes = 4 * len(places) + 2, np.empty(2, np.int64)  # Each line may split, and each part be a burst.
    lines, script = np.empty(most * LINE, np.uint8), np.empty(most * 4, np.uint8)
    arrays: dict[str, Bytes] = {"places": places, "lines": lines, "script": script, "sizes": sizes}
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    made = []
    for panel in panels:
        cut_panel.run(
            1, (LINE + 12) * 2 * len(places) + 8, panel=panel.ctypes.data, count=len(places), **addresses
        )
        made.append((lines[: sizes[0]].copy(), script[: sizes[1]].copy()))
    return made


def gathered(panels: list[tuple[Bytes, Bytes]], allocate: Callable[[int], Bytes]) -> Bytes:
    """The entries of these panels, and then the panels."""
    table = round_up(len(panels) * ENTRY_BYTES, LINE)
    memory = allocate(table + sum(len(lines) + round_up(len(script), LINE) for lines, script in panels))
    entries, at = memory[: len(panels) * ENTRY_BYTES].view(np.int64).reshape(-1, 3), table
    for index, (lines, script) in enumerate(panels):
        middle, end = at + len(lines), at + len(lines) + len(script)
        memory[at:middle], memory[middle:end] = lines, script
        entries[index] = [place - index * ENTRY_BYTES for place in (at, middle, end)]
        at = round_up(end, LINE)
    return memory


@only_for(AVX2)
@emitted
def cut_panel(
    e: Emitter,
    chunk: Val,
    scratch: Val,
    panel: Val,
    places: Val,
    count: Val,
    lines: Val,
    script: Val,
    sizes: Val,
) -> None:
    """Writes the `lines` and the `script` of a plain panel of `count` lines, and their `sizes` in bytes."""
    width, source, queue = panel_width(e.isa), e.pointer(panel, U32), e.pointer(scratch, U32)
    queued_places = (queue + count * (2 * width)).cast(I32)
    ends, target = (queued_places + count * 2).cast(I64), e.pointer(lines, U32)
    length = _split_pairs(source + width, e.pointer(places, I32), count, queue, queued_places)
    bursts = _fill_bursts(queue, queued_places, length, ends)
    added = _write_bursts(queue, queued_places, ends, bursts, target + 2 * width, e.pointer(script, I32))
    target.store(source.load(width))
    (target + width).store(added.bitcast(U32))
    written = length + bursts
    e.pointer(sizes, I64)[0], e.pointer(sizes, I64)[1] = (written + 2) * (4 * width), written * 4


def _split_pairs(source: Ptr, places: Ptr, count: Val, queue: Ptr, queued_places: Ptr) -> Val:
    """Queues lines that cannot saturate, and gives their number."""
    e = source.emitter
    width, dot, length = panel_width(e.isa), Dot(e.isa, 8, signed=True), e.var(count)
    for index in e.range(count):
        line = (source + index * width).load(width)
        codes = [(line >> dot.shift(i)).to(I8).to(I32) for i in range(4)]
        kept = [codes[i] if i % 2 == 0 else _beside(codes[i - 1], codes[i]) for i in range(4)]
        excess = _joined([code - part for code, part in zip(codes, kept)])
        (queue + index * width).store(_joined(kept))
        queued_places[index] = places[index]
        with e.when(excess.reduce(Val.__or__).ne(0)):
            (queue + length * width).store(excess)
            queued_places[length] = queued_places[index]
            length.set(length + 1)
    return length.get()


def _fill_bursts(queue: Ptr, places: Ptr, count: Val, ends: Ptr) -> Val:
    """Reorders the queue into full bursts. Writes 0 and then their `ends`, and gives their number."""
    e = queue.emitter
    width, bursts, taken = panel_width(e.isa), e.var(0), e.var(0)
    ends[0] = 0
    spent, index = e.var(e.const(0, I16, 2 * width)), e.var(0)
    for _ in e.repeat(lambda: taken < count):
        spent.set(0)
        index.set(taken)
        for _ in e.repeat(lambda: (index < count.min(taken + _WINDOW)) & (taken - ends[bursts] < _LONGEST)):
            here, there = queue + taken * width, queue + index * width
            line, place = there.load(width), places[index]
            total = spent + _pairwise(abs(line.bitcast(I8).to(I16)))
            with e.when(total.reduce(Val.max) <= _BUDGET):
                there.store(here.load(width))
                here.store(line)
                places[index], places[taken] = places[taken], place
                spent.set(total)
                taken.set(taken + 1)
            index.set(index + 1)
        bursts.set(bursts + 1)
        ends[bursts] = taken
    return bursts.get()


def _write_bursts(queue: Ptr, places: Ptr, ends: Ptr, bursts: Val, target: Ptr, script: Ptr) -> Val:
    """Writes them in order of length, so that the processor can guess where each ends. Gives their starts' sum."""
    e = queue.emitter
    width = panel_width(e.isa)
    at, added = e.var(0), e.var(e.const(0, I32, width))  # A burst has a word of script for each line.
    for length in e.range(1, _LONGEST + 1):
        for burst in e.range(bursts):
            with e.when((ends[burst + 1] - ends[burst]).eq(length)):
                start = e.var(e.const(-0x8000, I16, 2 * width))
                for i in e.range(length):
                    line = (queue + (ends[burst] + i) * width).load(width)
                    (target + (at + 1 + i) * width).store(line)
                    script[at + 1 + i] = places[ends[burst] + i]
                    start.set(start - _pairwise(line.bitcast(I8).to(I16).min(0)) * 255)
                (target + at * width).store(start.bitcast(U32))
                script[at] = (length * 4).to(I32)
                added.set(added + _pairwise(start.to(I32)))
                at.set(at + 1 + length)
    return added.get()


def _beside(first: Val, second: Val) -> Val:
    """As much of `second` as the byte product can take beside `first`."""
    return second.min(128 - first.max(0)).max(-128 - first.min(0))


def _joined(codes: list[Val]) -> Val:
    first, second, third, fourth = ((code & 0xFF).bitcast(U32) << 8 * i for i, code in enumerate(codes))
    return first | second | third | fourth


def _pairwise(values: Val) -> Val:
    return values.shuffle(range(0, values.lanes, 2)) + values.shuffle(range(1, values.lanes, 2))
