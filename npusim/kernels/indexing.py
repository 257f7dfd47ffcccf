"""Gather and scatter, and the check that makes their indices safe."""

from llvmlite import ir

from npusim.kernels.driver import DETAIL, FAULT
from npusim.kernels.instructions import FRAME_HEADER_WORDS
from npusim.kernels.jit import emitted
from npusim.kernels.nest import Nest, Share
from npusim.kernels.regions import call, set_stream
from npusim.kernels.simd import Emitter
from npusim.kernels.vector import I32, I64, KINDS, MASK, U8, Val


@emitted
def check_indices(
    e: Emitter, chunk: Val, scratch: Val, nest: Nest, share: Share, wide: Val, size: Val, status: Val, fault: Val
) -> None:
    """Copies i32 indices, or i64 if `wide`, as i64 counted from the front. One outside stops the run."""
    for source, target in nest.walk(e, 2, *share.of(chunk)):
        index = e.var(0)
        for is_wide in e.either(wide.ne(0)):
            index.set(e.pointer(source, I64 if is_wide else I32)[0].to(I64))
        with e.when((index < -size) | (index >= size)):
            report = e.pointer(status, I64)
            report[DETAIL], report[FAULT] = index.get(), fault
        e.pointer(target, I64)[0] = (index < 0).select(index + size, index)


@emitted
def gather(e: Emitter, chunk: Val, scratch: Val, nest: Nest, share: Share, stride: Val, run: Val) -> None:
    """The nest walks the table, the indices and the result. Each position takes `run` bytes."""
    for size in e.switch(((run & run - 1).eq(0) & (run <= 8)).select(run, 0), [0, 1, 2, 4, 8]):
        for table, index, out in nest.walk(e, 3, *share.of(chunk)):
            source = table + e.pointer(index, I64)[0] * stride
            if size:
                kind = KINDS[f"u{8 * size}"]
                e.pointer(out, kind)[0] = e.pointer(source, kind)[0]
            else:
                operands = e.pointer(out, U8), e.pointer(source, U8), run, e.const(0, MASK)
                e.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *(operand.ir for operand in operands))


@emitted
def scatter(
    e: Emitter,
    chunk: Val,
    scratch: Val,
    out: Val,
    indices: Val,
    rows: Val,
    count: Val,
    columns: Share,
    size: Val,
    instruction: Val,
) -> None:
    """Runs a region's instruction on each of `rows` (place 1) and the row of `out` that it names (place 0).

    Chunks are cut by column, since rows with one index must be taken in order.
    """
    frame, words = e.stack(I64, FRAME_HEADER_WORDS + 6), e.pointer(instruction, I64)
    left, right = columns.of(chunk)
    frame[0], frame[1] = 1, right - left
    for row in e.range(count):
        set_stream(frame, 0, out + (e.pointer(indices, I64)[row] * columns.total + left) * size, 0, size)
        set_stream(frame, 1, rows + (row * columns.total + left) * size, 0, size)
        call(e, words[0], instruction + 8, frame.address, scratch)
