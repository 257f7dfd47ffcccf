"""Gather, scatter and blends of gathers, and the check that makes their indices safe."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, Walk, covering, first_that_holds
from npusim.kernels.codegen.vector import F32, I32, I64, KINDS, MASK, U8, U32, U64, Kind, Val
from npusim.kernels.driver import DETAIL, FAULT
from npusim.kernels.elementwise.elementary import lane_bits
from npusim.kernels.rows.reductions import COMBINE

_MOST_WINDOWS = 3  # With more, loading each lane by itself is as quick.
_REDUCTIONS = {"add": "sum", "mul": "prod"}


class Bounds(NamedTuple):
    """The size of an indexed axis, and how to report an index outside it."""

    size: Val
    status: Val
    fault: Val

    def from_front(self, e: Emitter, index: Val) -> Val:
        """An index that is outside stops the run after this step, and counts as 0 until then."""
        index = index.to(I64)
        checked, size = e.var(index), self.size.bitcast(U64)
        with e.when(index.bitcast(U64) >= size):
            checked.set(index + (index >> 63 & self.size))
            with e.when(checked.bitcast(U64) >= size):
                report = e.pointer(self.status, I64)
                report[DETAIL], report[FAULT] = index, self.fault
                checked.set(0)
        return checked.get()


@variants(dtype=("i32", "i64"))
def check_indices(dtype: str) -> Kernel:
    """Copies indices as i64 that count from the front."""

    @emitted
    def kernel(e: Emitter, rows: Walk, bounds: Bounds) -> None:
        for source, target in rows.each(e, 2):
            e.pointer(target, I64)[0] = bounds.from_front(e, e.pointer(source, KINDS[dtype])[0])

    return kernel


@variants(dtype=("i32", "i64"))
def gather(dtype: str) -> Kernel:
    """The nest walks the table, the indices and the result. Each position takes `run` bytes."""

    @emitted
    def kernel(e: Emitter, rows: Walk, bounds: Bounds, stride: Val, run: Val) -> None:
        for size in e.switch(((run & run - 1).eq(0) & (run <= 8)).select(run, 0), [0, 1, 2, 4, 8]):
            for table, index, out in rows.each(e, 3):
                source = table + bounds.from_front(e, e.pointer(index, KINDS[dtype])[0]) * stride
                if size:
                    kind = KINDS[f"u{8 * size}"]
                    e.pointer(out, kind)[0] = e.pointer(source, kind)[0]
                else:
                    operands = e.pointer(out, U8), e.pointer(source, U8), run, e.const(0, MASK)
                    e.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *(operand.ir for operand in operands))

    return kernel


class Columns(NamedTuple):
    """Rows of `length` that each give `taken` results. The nest walks the table and the result."""

    rows: Walk
    length: Val
    taken: Val


def _take_columns(
    e: Emitter, columns: Columns, kind: Kind, tables: list[Val], combine: Callable[..., Val]
) -> None:
    """Stores `combine` of a vector's first column and what each table of checked indices names there.

    Indices that lie close together, as in resizing and padding, are looked up within loaded vectors.
    """
    (rows, length, count), lanes = columns, e.lanes

    def nearby(row: Ptr, wanted: Val, low: Val, windows: int) -> Val:
        offsets, found = (wanted - low).to(I32), e.const(0, F32, lanes)
        for first in range(0, windows * lanes, lanes):
            window = (row + low + first).load(lanes, length - low - first).to(U32).bitcast(F32)
            looked_up = e.isa.lookup(window, offsets)
            found = (offsets >= first).select(looked_up, found) if first else looked_up
        return found.bitcast(U32).to(kind)

    def scattered(row: Ptr, wanted: Val) -> Val:
        found = e.const(0, kind, lanes)
        for lane in range(lanes):
            found = found.with_lane(lane, row[wanted.lane(lane)])
        return found

    for column in covering(e, count, lanes):
        starts = [e.pointer(table, I64) + column for table in tables]
        taps = [start.load(lanes, count, fill=start[0]) for start in starts]
        low, high = (reduce(extreme, taps).reduce(extreme) for extreme in (Val.min, Val.max))
        options = [(high - low < n * lanes, n) for n in range(1, _MOST_WINDOWS + 1)]
        for windows in first_that_holds(e, options, 0):
            first = low.min(length - windows * lanes).max(0)
            for table, out in rows.each(e, 2):
                row = e.pointer(table, kind)
                found = (nearby(row, tap, first, windows) if windows else scattered(row, tap) for tap in taps)
                (e.pointer(out, kind) + column).store(combine(column, *found), count)


@variants(size=(1, 2, 4))
def gather_columns(size: int) -> Kernel:
    """Takes the same indices from every row."""

    @emitted
    def kernel(e: Emitter, columns: Columns, indices: Val) -> None:
        _take_columns(e, columns, KINDS[f"u{8 * size}"], [indices], lambda _, found: found)

    return kernel


class Tap(NamedTuple):
    """For each result along an axis: the checked index of an f32 entry, and its weight."""

    indices: Val
    weights: Val
    counts: Val  # 0, or a byte that says whether the tap adds anything


@emitted
def blend_columns(e: Emitter, columns: Columns, first: Tap, second: Tap) -> None:
    def blend(column: Val, x: Val, y: Val) -> Val:
        a, b = (
            (e.pointer(tap.weights, F32) + column).load(e.lanes, columns.taken) for tap in (first, second)
        )
        return (x.bitcast(F32) * a + y.bitcast(F32) * b).bitcast(U32)

    _take_columns(e, columns, U32, [first.indices, second.indices], blend)


@emitted
def blend_rows(e: Emitter, rows: Walk, length: Val, taps: Val, count: Val) -> None:
    """The nest walks the table, the place among the indices, and the result. Rows are dense, and `length` long."""
    size = len(Tap._fields)
    widths = [(length >= vectors * e.lanes, vectors * e.lanes) for vectors in (4, 2, 1)]
    for width in first_that_holds(e, widths, 0):
        lanes, readable = width or e.lanes, None if width else length
        for table, place, out in rows.each(e, 3):
            for i in covering(e, length, lanes):
                total = e.var(e.const(-0.0, F32, lanes))
                for first in e.range(0, count * size, size):
                    tap = Tap(*(e.pointer(taps, I64)[first + word] for word in range(size)))
                    row = e.pointer(table, F32) + e.pointer(tap.indices, I64)[place] * length
                    term = e.var((row + i).load(lanes, readable) * e.pointer(tap.weights, F32)[place])
                    with (
                        e.when(tap.counts.ne(0)),
                        e.when(e.pointer(tap.counts, U8)[place].eq(0), likely=False),
                    ):
                        term.set(0)
                    total.set(total + term)
                (e.pointer(out, F32) + i).store(total, readable)


@variants(
    lambda mode, dtype: dtype != "f32" if mode == "set" else dtype not in ("i8", "i16"),
    mode=("set", "add", "mul", "max", "min"),
    dtype=("i8", "i16", "i32", "i64", "f32"),
)
def scatter(mode: str, dtype: str) -> Kernel:
    """Writes each of `rows` to the row of `out` that it names, or combines the two.

    Chunks are cut by column, since rows with one index must be taken in order.
    """
    kind, reduction = KINDS[dtype], _REDUCTIONS.get(mode, mode)

    @emitted
    def kernel(e: Emitter, out: Val, indices: Val, rows: Val, count: Val, columns: Share) -> None:
        left, right = columns.of(e.chunk)
        whole = left + (right - left & -e.lanes)

        def put(target: Ptr, source: Ptr, lanes: int) -> None:
            new = source.load(lanes)
            target.store(new if mode == "set" else COMBINE[reduction](target.load(lanes), new))

        for row in e.range(count):
            target = e.pointer(out, kind) + e.pointer(indices, I64)[row] * columns.total
            source = e.pointer(rows, kind) + row * columns.total
            for first, end, lanes in ((left, whole, e.lanes), (whole, right, 1)):
                for column in e.range(first, end, lanes):
                    put(target + column, source + column, lanes)

    return kernel


@variants(mode=("add", "mul", "max", "min"))
def scatter_columns(mode: str) -> Kernel:
    """`scatter` of f32 where both tensors lie transposed. Indices that count upwards move as vectors."""

    def combined(target: Ptr, source: Ptr, lanes: int) -> Val:
        return COMBINE[_REDUCTIONS.get(mode, mode)](target.load(lanes), source.load(lanes))

    @emitted
    def kernel(e: Emitter, out: Val, size: Val, indices: Val, rows: Val, count: Val, columns: Share) -> None:
        first, end, breaks, table = e.var(0), e.var(0), e.var(0), e.pointer(indices, I64)
        for _ in e.while_(lambda: first < count):
            for _ in e.repeat(lambda: breaks.eq(0)):
                places = (table + end).load(e.lanes, count - end, fill=-1) - e.iota(e.lanes, I64)
                breaks.set(lane_bits(places.ne(table[first] + end - first)).to(I64))
                end.set(end + e.lanes)
            end.set(end - e.lanes + breaks.trailing_zeros())
            for column in e.range(*columns.of(e.chunk)):
                target = e.pointer(out, F32) + (column * size + table[first])
                source = e.pointer(rows, F32) + (column * count + first)
                for lanes in first_that_holds(e, [(end - first >= e.lanes, e.lanes)], 1):
                    # The last vector may overlap the one before, so it is made first and stored last.
                    last = end - first - lanes
                    tail = combined(target + last, source + last, lanes)
                    for at in e.range(0, last, lanes):
                        (target + at).store(combined(target + at, source + at, lanes))
                    (target + last).store(tail)
            first.set(end)

    return kernel
