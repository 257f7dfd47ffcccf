"""Cuts panels of int8 weights into the segments that `segments` describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import I8, I16, I32, I64, U32, Val
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix.blocks import LINE
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.panels import panel_width, round_up

ENTRY_BYTES = 24

_BUDGET = 0xFFFF // 255  # for the magnitudes of one lane's weights in a segment
_LONGEST = 64  # lines
_WINDOW = 64  # lines that are tried for the last place in a segment

Bytes = npt.NDArray[Any]


def cut(panels: Bytes, places: npt.NDArray[np.int32]) -> list[tuple[Bytes, Bytes]]:
    """The lines and the script for each of some plain panels."""
    most, sizes = (
        4 * len(places) + 2,
        np.empty(2, np.int64),
    )  # Each line may split, and each part be a segment.
    lines, script = np.empty(most * LINE, np.uint8), np.empty(most * 4, np.uint8)
    arrays: dict[str, Bytes] = {"places": places, "lines": lines, "script": script, "sizes": sizes}
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    made = []
    for panel in panels:
        cut_panel().run(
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


@variants(lambda: not current_isa().multiplies_bytes)
def cut_panel() -> Kernel:
    @emitted
    def cut(e: Emitter, panel: Val, places: Val, count: Val, lines: Val, script: Val, sizes: Val) -> None:
        """Writes the `lines` and the `script` of a plain panel of `count` lines, and their `sizes` in bytes."""
        width, source, queue = panel_width(e.isa), e.pointer(panel, U32), e.pointer(e.scratch, U32)
        queued_places = (queue + count * (2 * width)).cast(I32)
        ends, target = (queued_places + count * 2).cast(I64), e.pointer(lines, U32)
        length = _split_pairs(source + width, e.pointer(places, I32), count, queue, queued_places)
        segments = _fill_segments(queue, queued_places, length, ends)
        added = _write_segments(
            queue, queued_places, ends, segments, target + 2 * width, e.pointer(script, I32)
        )
        target.store(source.load(width))
        (target + width).store(added.bitcast(U32))
        written = length + segments
        e.pointer(sizes, I64)[0], e.pointer(sizes, I64)[1] = (written + 2) * (4 * width), written * 4

    return cut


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


def _fill_segments(queue: Ptr, places: Ptr, count: Val, ends: Ptr) -> Val:
    """Reorders the queue into full segments. Writes 0 and then their `ends`, and gives their number."""
    e = queue.emitter
    width, segments, taken = panel_width(e.isa), e.var(0), e.var(0)
    ends[0] = 0
    spent, index = e.var(e.const(0, I16, 2 * width)), e.var(0)
    for _ in e.repeat(lambda: taken < count):
        spent.set(0)
        index.set(taken)
        for _ in e.repeat(lambda: (index < count.min(taken + _WINDOW)) & (taken - ends[segments] < _LONGEST)):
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
        segments.set(segments + 1)
        ends[segments] = taken
    return segments.get()


def _write_segments(queue: Ptr, places: Ptr, ends: Ptr, segments: Val, target: Ptr, script: Ptr) -> Val:
    """Writes them in order of length, so that the processor can guess where each ends. Gives their starts' sum."""
    e = queue.emitter
    width = panel_width(e.isa)
    at, added = e.var(0), e.var(e.const(0, I32, width))  # A segment has a word of script for each line.
    for length in e.range(1, _LONGEST + 1):
        for segment in e.range(segments):
            with e.when((ends[segment + 1] - ends[segment]).eq(length)):
                start = e.var(e.const(-0x8000, I16, 2 * width))
                for i in e.range(length):
                    line = (queue + (ends[segment] + i) * width).load(width)
                    (target + (at + 1 + i) * width).store(line)
                    script[at + 1 + i] = places[ends[segment] + i]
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
