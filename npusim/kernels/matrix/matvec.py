"""Products of a few rows with a matrix that is read where it lies, since packing it would take longer.

The rows are f32 or i16. Floats meet their terms in order of k, and so get the bits of `float_matmul`.
"""

import operator

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import vectors
from npusim.kernels.codegen.transpose import load_transposed
from npusim.kernels.codegen.vector import F32, FLOATS, I16, I32, KINDS, U64, Val
from npusim.kernels.matrix.blocks import Block, Product, open_block
from npusim.kernels.matrix.packing import Plain

_RUN = 8  # Rows of the matrix that are added to the sums in one pass.
_TURNED = 4  # Values of k that are transposed at a time.
_LAG = 80  # Five cache lines of floats.
_DOTS = 4  # Columns of integers that are read side by side.


@variants(weights=("f32", "f16", "bf16", "i8", "u8"))
def matvec(weights: str) -> Kernel:
    """The sums start from zero."""
    kind = KINDS[weights]

    @emitted
    def multiply(e: Emitter, product: Product, plain: Plain) -> None:
        with open_block(e, product, F32 if kind in FLOATS else I32) as block:
            by_rows = plain.column_stride.eq(1) & (plain.depth_stride.ne(1) | int(kind in FLOATS))
            for along_rows in e.either(by_rows):
                read = _add_rows if along_rows else _turn_columns if kind in FLOATS else _dot_columns
                read(block, block.panel(e.index(0)).cast(kind), plain)

    return multiply


def add_product(total: Val, x: Val, weights: Val) -> Val:
    """In the type of `total`. Floats round once."""
    weights = weights.to(total.kind)
    return weights.fma(x, total) if total.kind == F32 else total + weights * x


def _pair_products(codes: Val, words: Val) -> Val:
    """The i32 sums of the products of each two neighbouring lanes.

    LLVM makes this one instruction, as long as the widening stays beside the product.
    """
    products = codes.to(I32) * words.pinned().to(I32)
    even, odd = (products.shuffle(range(first, products.lanes, 2)) for first in (0, 1))
    return (even + odd).pinned()


def _row(block: Block, row: Val) -> tuple[Ptr, Ptr]:
    """A row of the left matrix, and its sums."""
    left = block.left + (block.first_row + row) * block.product.row_bytes
    return left.cast(F32 if block.sums.kind == F32 else I16), block.sums + row * block.product.block_columns


def _factors(left: Ptr, count: int) -> list[Val]:
    """What `_add_lines` takes for so many values of k. Integers come in pairs."""
    if left.kind == F32 or count == 1:
        return [left[i].to(F32 if left.kind == F32 else I32) for i in range(count)]
    return [left.cast(I32)[i].splat(left.emitter.lanes).bitcast(I16) for i in range(count // 2)]


def _add_lines(total: Val, factors: list[Val], lines: list[Val]) -> Val:
    for i, x in enumerate(factors):
        if x.kind == I16:
            order = (lane // 2 + lane % 2 * total.lanes for lane in range(x.lanes))
            total += _pair_products(lines[2 * i].shuffle(order, lines[2 * i + 1]), x)
        else:
            total = add_product(total, x, lines[i])
    return total


def _add_rows(block: Block, matrix: Ptr, plain: Plain) -> None:
    e, whole = block.e, plain.depth & -_RUN
    for cell in e.range(0, block.rows * block.product.block_columns, e.lanes):
        (block.sums + cell).store(e.const(0, block.sums.kind, e.lanes))
    for first, stop, run in ((e.index(0), whole, _RUN), (whole, plain.depth, 1)):
        for k in e.range(first, stop, run):
            starts = [matrix + (k + i) * plain.depth_stride for i in range(run)]
            # Part of a vector is slow to load, so a ragged end runs on into the later rows.
            later = ((plain.depth - k - run) * plain.depth_stride).max(0)
            for row in e.range(block.rows):
                left, sums = _row(block, row)
                factors = _factors(left + k, run)
                for column, width, count in vectors(e, block.columns, 2 * e.lanes, e.lanes):
                    for at in range(0, width, e.lanes):
                        readable, total = None if count is None else count + later, sums + (column + at)
                        lines = [(start + (column + at)).load(e.lanes, readable) for start in starts]
                        total.store(_add_lines(total.load(e.lanes), factors, lines))


def _columns(block: Block, matrix: Ptr, plain: Plain, first: Val, count: int) -> list[Ptr]:
    """Columns past the end repeat the last one. Their results are never read."""
    return [matrix + (first + i).min(block.columns - 1) * plain.column_stride for i in range(count)]


def _turn_columns(block: Block, matrix: Ptr, plain: Plain) -> None:
    e, whole = block.e, plain.depth & -_TURNED
    streams = max(16, 2 * e.lanes)  # Columns that are read side by side: enough for two sums in flight.
    # Columns that share their cache sets would evict each other, so then each vector of them lags the last.
    lag = (plain.column_stride & 511).eq(0).select(_LAG, 0)
    for column in e.range(0, block.columns, streams):
        starts = _columns(block, matrix, plain, column, streams)
        for row in e.range(block.rows):
            left, sums = _row(block, row)
            totals = {first: e.var(e.const(0, F32, e.lanes)) for first in range(0, streams, e.lanes)}
            for lead in e.range(0, whole + lag * (len(totals) - 1), _TURNED):
                for number, (first, total) in enumerate(totals.items()):
                    k = lead - lag * number
                    with e.when(k.bitcast(U64) < whole.bitcast(U64)):
                        lines = load_transposed(
                            [start + k for start in starts[first : first + e.lanes]], _TURNED
                        )
                        total.set(_add_lines(total, _factors(left + k, _TURNED), lines))
            for first, total in totals.items():
                (sums + (column + first)).store(total)
            for k in e.range(whole, plain.depth):
                for at in e.range(column, block.columns.min(column + streams)):
                    sums[at] = add_product(sums[at], left[k], matrix[at * plain.column_stride + k])


def _dot_columns(block: Block, matrix: Ptr, plain: Plain) -> None:
    """Integers may be added in any order, so k lies in the lanes."""
    e = block.e
    for column in e.range(0, block.columns, _DOTS):
        starts = _columns(block, matrix, plain, column, _DOTS)
        # A ragged end runs on into the later columns, and meets zeros there.
        later = ((block.columns - column - _DOTS).max(0) * plain.column_stride).max(0)
        for row in e.range(block.rows):
            left, sums = _row(block, row)
            totals = [e.var(e.const(0, I32, e.lanes)) for _ in starts]
            for k, lanes, count in vectors(e, plain.depth, 2 * e.lanes):
                x = (left + k).load(lanes, count)
                for total, start in zip(totals, starts):
                    total.set(
                        total
                        + _pair_products((start + k).load(lanes, None if count is None else count + later), x)
                    )
            for i, total in enumerate(totals):
                sums[column + i] = total.reduce(operator.add)
