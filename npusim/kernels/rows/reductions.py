"""Reductions and running sums. The order of operations depends on an element's index alone."""

import operator
from collections.abc import Callable

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, Walk, covering, vectors
from npusim.kernels.codegen.vector import F16, F32, I32, KINDS, Kind, Val
from npusim.kernels.elementwise import operations

LANES = 16
_BAND_BYTES, _LEAST_BAND = 8192, 4
Combine = Callable[[Val, Val], Val]

COMBINE: dict[str, Combine] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": operations.maximum,
    "min": operations.minimum,
}
EXTREMES = ("max", "min")  # Within a lane, these may be grouped in any way without changing a bit.
BYTES = ("i8", "u8")  # These are read as they are, and accumulate in i32.
_VARIANTS = ("f32", "f16", "i32", "i64", *BYTES)


def _arithmetic(kind: str, variant: str) -> tuple[Kind, Kind, Combine]:
    """The types that elements and accumulators are held in, and the step. "f16" only rounds as a half."""
    if variant == "f16":
        return F32, F32, lambda total, x: COMBINE[kind](total, x).to(F16).to(F32)
    return KINDS[variant], I32 if variant in BYTES else KINDS[variant], COMBINE[kind]


def folded(lanes: Val, combine: Combine) -> Val:
    """`Val.reduce`, but all in vectors: LLVM would test a scalar for NaN with a branch, and compare after it."""
    while lanes.lanes * lanes.kind.bits > 128:
        lanes = combine(*lanes.halves())
    for distance in (2, 1)[-lanes.lanes // 2 :]:
        lanes = combine(lanes, lanes.shuffle(i ^ distance for i in range(lanes.lanes))).pinned()
    return lanes.lane(0)


@variants(kind=tuple(COMBINE), variant=_VARIANTS)
def reduce_rows(kind: str, variant: str) -> Kernel:
    """Over the last axis. The nest walks the input, the lanes to start from, and the result."""
    given, element, combine = _arithmetic(kind, variant)

    @emitted
    def reduce(e: Emitter, rows: Walk, length: Val, raw: Val) -> None:
        for addresses in rows.each(e, 3):
            x, start, out = map(e.pointer, addresses, (given, element, element))
            total = e.var(start.load(LANES))
            ahead = length & -4 * LANES if kind in EXTREMES else e.index(0)
            for i in e.range(0, ahead, 4 * LANES) if kind in EXTREMES else ():
                a, b, c, d = ((x + (i + j * LANES)).load(LANES).to(element) for j in range(4))
                total.set(combine(total, combine(combine(a, b), combine(c, d))))
            for i, lanes, count in vectors(e, length - ahead, LANES):
                step = combine(total, (x + (ahead + i)).load(lanes, count).to(element))
                total.set(step if count is None else (e.iota(lanes, count.kind) < count).select(step, total))
            for unfolded in e.either(raw.ne(0)):
                out.store(total if unfolded else folded(total, combine))

    return reduce


@emitted
def both_extremes(e: Emitter, rows: Walk, length: Val) -> None:
    """The lanes of `reduce_rows` for each of `EXTREMES` in one pass, over long f32 rows of whole lanes."""
    for source, *targets in rows.each(e, 3):
        x = e.pointer(source, F32)
        totals = [e.var(x.load(LANES)) for _ in EXTREMES]
        for i in covering(e, length, 4 * LANES):
            a, b, c, d = ((x + (i + j * LANES)).load(LANES) for j in range(4))
            for total, combine in zip(totals, map(COMBINE.__getitem__, EXTREMES)):
                total.set(combine(total, combine(combine(a, b), combine(c, d))))
        for target, total in zip(targets, totals):
            e.pointer(target, F32).store(total)


@variants(kind=tuple(COMBINE), variant=_VARIANTS)
def reduce_columns(kind: str, variant: str) -> Kernel:
    """Over any other axis. The nest walks the input, the values to start from, and the result.

    Entries of the axis lie `stride` bytes apart in the input, and `out_stride` in the result. If that is not
    0, every running value is stored. If `initial` is not 0, all columns start from the value at that address.
    """
    given, element, combine = _arithmetic(kind, variant)

    @emitted
    def reduce(
        e: Emitter, rows: Walk, columns: Share, length: Val, stride: Val, out_stride: Val, initial: Val
    ) -> None:
        band, (left, right) = columns.innermost(e.chunk)
        width = right - left
        # A few rows at a time go across the chunk, so that memory is read in long runs.
        height = (_BAND_BYTES * 8 // given.bits / width).max(_LEAST_BAND)

        def sweep(addresses: list[Val], top: Val, column: Val, lanes: int) -> None:
            x, start, out = (
                at + column * (of.bits // 8) for at, of in zip(addresses, (given, element, element))
            )
            total = e.var(e.const(0, element, lanes))
            for fresh in e.either(top.eq(0) & initial.ne(0)):
                so_far = e.pointer(top.eq(0).select(start, out + (top - 1) * out_stride), element)
                total.set(e.pointer(initial, element)[0] if fresh else so_far.load(lanes))
            for running in e.either(out_stride.ne(0)):
                for i in e.range(top, (top + height).min(length)):
                    total.set(combine(total, e.pointer(x + i * stride, given).load(lanes).to(element)))
                    if running:
                        e.pointer(out + i * out_stride, element).store(total)
                if not running:
                    e.pointer(out, element).store(total)

        # Whole vectors of falling width, since a partial one would be slow in every row.
        widths = [
            8 * e.lanes,
            2 * e.lanes,
            *(e.lanes >> halvings for halvings in range(e.lanes.bit_length())),
        ]
        for single in e.either(width.eq(1)):
            for addresses in rows.each(e, 3, band):
                for top in e.range(0, length.max(1), height):
                    done = e.index(0)
                    for lanes in [1] if single else widths:
                        for offset in [done] if single else e.range(done, width & -lanes, lanes):
                            sweep(addresses, top, left + offset, lanes)
                        done = width & -lanes

    return reduce
