"""Gather and scatter, and the check that makes their indices safe."""

from typing import NamedTuple

from llvmlite import ir

from npusim.kernels.driver import DETAIL, FAULT
from npusim.kernels.instructions import FRAME_HEADER_WORDS
from npusim.kernels.jit import Kernel, emitted, variants
from npusim.kernels.nest import Nest, Share
from npusim.kernels.regions import call, set_stream
from npusim.kernels.simd import Emitter
from npusim.kernels.vector import I64, KINDS, MASK, U8, U64, Val


class Bounds(NamedTuple):
    """The size of an indexed axis, and how to report an index outside it."""

    size: Val
    status: Val
    fault: Val

    def from_front(self, e: Emitter, index: Val) -> Val:
        """An index that is outside stops the run after this step, and counts as 0 until then."""
        index = index.to(I64)
        checked = e.var(index + (index >> 63 & self.size))
        with e.when(checked.bitcast(U64) >= self.size.bitcast(U64)):
            report = e.pointer(self.status, I64)
            report[DETAIL], report[FAULT] = index, self.fault
            checked.set(0)
        return checked.get()


@variants(dtype=("i32", "i64"))
def check_indices(dtype: str) -> Kernel:
    """Copies indices as i64 that count from the front."""

    @emitted
    def kernel(e: Emitter, chunk: Val, scratch: Val, nest: Nest, share: Share, bounds: Bounds) -> None:
        for source, target in nest.walk(e, 2, *share.of(chunk)):
            e.pointer(target, I64)[0] = bounds.from_front(e, e.pointer(source, KINDS[dtype])[0])

    return kernel


@variants(dtype=("i32", "i64"))
def gather(dtype: str) -> Kernel:
    """The nest walks the table, the indices and the result. Each position takes `run` bytes."""

    @emitted
    def kernel(
        e: Emitter, chunk: Val, scratch: Val, nest: Nest, share: Share, bounds: Bounds, stride: Val, run: Val
    ) -> None:
        for size in e.switch(((run & run - 1).eq(0) & (run <= 8)).select(run, 0), [0, 1, 2, 4, 8]):
            for table, index, out in nest.walk(e, 3, *share.of(chunk)):
                source = table + bounds.from_front(e, e.pointer(index, KINDS[dtype])[0]) * stride
                if size:
                    kind = KINDS[f"u{8 * size}"]
                    e.pointer(out, kind)[0] = e.pointer(source, kind)[0]
                else:
                    operands = e.pointer(out, U8), e.pointer(source, U8), run, e.const(0, MASK)
                    e.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *(operand.ir for operand in operands))

    return kernel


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
