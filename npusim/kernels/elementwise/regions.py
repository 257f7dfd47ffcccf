"""Runs a region: a short elementwise program, over blocks that stay in the first-level cache.

A region sees its tensors as rows and columns. The rows may span several axes, and the columns are one.
Its frame and registers lie just below the thread's scratch, so a kernel that calls it sets nothing aside.
"""

from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.jit import emitted
from npusim.kernels.codegen.nest import Share, bands
from npusim.kernels.codegen.vector import I64, U8, Val

FRAME_HEADER_WORDS = 2


class RegionArguments(NamedTuple):
    """The places of a frame are the caller's block, then the tensors, then the registers."""

    depth: Val  # How many axes the rows span; at least 1.
    sizes: Val  # A table of their sizes, innermost first.
    tensor_count: Val
    tensors: Val  # For each: its address, its step from column to column, and its stride on each axis.
    register_count: Val
    registers: Val  # For each: its offset from the frame, and the size of its elements.
    instruction_count: Val
    instructions: Val  # For each: its kernel's address, and that of its places.
    block_size: Val  # In elements.
    block_columns: Val  # The most that a block may have.
    step: Val  # The size of an element of the caller's block.
    frame_offset: Val  # How far below the scratch the frame starts.


def set_place(frame: Ptr, place: Index, address: Val, stride: Index, step: Index) -> None:
    words = frame + FRAME_HEADER_WORDS + place * 3
    words[0], words[1], words[2] = address, stride, step


def finish(
    e: Emitter,
    epilogue: Val,
    block: Ptr,
    stride: Index,
    row: Index,
    rows: Index,
    column: Index,
    columns: Index,
) -> None:
    """Runs a region on these rows and columns, whose results lie in `block`, `stride` bytes a row.

    The region is called through its table, so that it is not compiled into each of its callers.
    """
    request = e.stack(I64, 6)
    for index, word in enumerate((block.address, stride, row, rows, column, columns)):
        request[index] = e.index(word)
    e.call_at(e.pointer(epilogue, I64)[0], epilogue + 8, request.address, e.scratch)


@emitted
def run_region(e: Emitter, region: RegionArguments) -> None:
    """Its chunk is the address of a request from `finish`."""
    block, block_stride, first, rows, column, columns = (e.pointer(e.chunk, I64)[i] for i in range(6))
    frame, sizes = e.pointer(e.scratch - region.frame_offset, I64), e.pointer(region.sizes, I64)
    with e.when((rows > 0) & (columns > 0)):
        width = columns.min(region.block_columns)
        padded = (width + 15) & -16
        height = region.block_size // padded
        for register in e.range(region.register_count):
            offset, size = (e.pointer(region.registers, I64)[register * 2 + i] for i in range(2))
            set_place(frame, region.tensor_count + 1 + register, frame.address + offset, padded * size, size)
        for band, begin, end in bands(e, sizes[0], first, first + rows):
            for row in e.range(begin, end, height):
                frame[0] = (end - row).min(height)
                set_place(
                    frame,
                    0,
                    block + (band * sizes[0] + row - first) * block_stride,
                    block_stride,
                    region.step,
                )
                _place_tensors(e, region, frame, band, row, column)
                for done in e.range(0, columns, width):
                    frame[1] = (columns - done).min(width)
                    for index in e.range(region.instruction_count):
                        instruction = e.pointer(region.instructions, I64) + index * 2
                        e.call_at(instruction[0], (instruction + 1).address, frame.address, e.scratch)
                    for place in e.range(region.tensor_count + 1):
                        stream = frame + FRAME_HEADER_WORDS + place * 3
                        stream[0] = stream[0] + stream[2] * width


def _place_tensors(e: Emitter, region: RegionArguments, frame: Ptr, band: Val, row: Val, column: Val) -> None:
    tensors, sizes = e.pointer(region.tensors, I64), e.pointer(region.sizes, I64)
    for index in e.range(region.tensor_count):
        tensor = tensors + index * (region.depth + 2)
        set_place(frame, index + 1, tensor[0] + column * tensor[1] + row * tensor[2], tensor[2], tensor[1])
    rest = e.var(band)
    for axis in e.range(1, region.depth):
        position = rest % sizes[axis]
        rest.set(rest // sizes[axis])
        for index in e.range(region.tensor_count):
            stream = frame + FRAME_HEADER_WORDS + (index + 1) * 3
            stream[0] = stream[0] + position * tensors[index * (region.depth + 2) + 2 + axis]


@emitted
def elementwise(e: Emitter, region: Val, layers: Val, rows: Share, columns: Share) -> None:
    """A region that stands alone. A chunk takes the same rows of each layer."""
    band, (left, right) = columns.innermost(e.chunk)
    top, bottom = rows.of(band)
    for layer in e.range(layers):
        finish(
            e, region, e.pointer(e.scratch, U8), 0, layer * rows.total + top, bottom - top, left, right - left
        )
