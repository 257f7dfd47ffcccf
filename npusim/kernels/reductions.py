"""Reductions and running sums. The order of operations depends on an element's index alone."""

import operator
from collections.abc import Callable

from npusim.kernels import scalars
from npusim.kernels.jit import Kernel, emitted, variants
from npusim.kernels.nest import Nest, Share, vectors
from npusim.kernels.simd import Emitter
from npusim.kernels.vector import F16, F32, KINDS, Kind, Val

LANES = 16
_ROWS = 4
Combine = Callable[[Val, Val], Val]

COMBINE: dict[str, Combine] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": scalars.maximum,
    "min": scalars.minimum,
}
_ACCUMULATORS = ("f32", "f16", "i32", "i64")


def _arithmetic(kind: str, acc: str) -> tuple[Kind, Combine]:
    """The type that elements and accumulators are held in, and the step."""
    if acc == "f16":
        return F32, lambda total, x: COMBINE[kind](total, x).to(F16).to(F32)
    return KINDS[acc], COMBINE[kind]


@variants(kind=tuple(COMBINE), acc=_ACCUMULATORS)
def reduce_rows(kind: str, acc: str) -> Kernel:
    """Over the last axis. The nest walks the input, the lanes to start from, and the result."""
    element, combine = _arithmetic(kind, acc)

    @emitted
    def reduce(e: Emitter, chunk: Val, scratch: Val, nest: Nest, rows: Share, length: Val, raw: Val) -> None:
        for addresses in nest.walk(e, 3, *rows.of(chunk)):
            x, start, out = (e.pointer(address, element) for address in addresses)
            total = e.var(start.load(LANES))
            for i, lanes, count in vectors(e, length, LANES):
                step = combine(total, (x + i).load(lanes, count))
                total.set(step if count is None else (e.iota(lanes, count.kind) < count).select(step, total))
            for unfolded in e.either(raw.ne(0)):
                out.store(total if unfolded else total.reduce(combine))

    return reduce


@variants(kind=tuple(COMBINE), acc=_ACCUMULATORS)
def reduce_columns(kind: str, acc: str) -> Kernel:
    """Over any other axis. The nest walks the input, the values to start from, and the result.

    Entries of the axis lie `stride` bytes apart in the input, and `out_stride` in the result. If that is not
    0, every running value is stored. If `initial` is not 0, all columns start from the value at that address.
    """
    element, combine = _arithmetic(kind, acc)

    @emitted
    def reduce(
        e: Emitter,
        chunk: Val,
        scratch: Val,
        nest: Nest,
        rows: Share,
        columns: Share,
        length: Val,
        stride: Val,
        out_stride: Val,
        initial: Val,
    ) -> None:
        across = columns.total.ceil_div(columns.each)
        left, right = columns.of(chunk % across)
        # A few rows at a time go across the chunk, so that memory is read in long runs.
        height = columns.total.eq(1).select(length.max(1), _ROWS)

        def sweep(addresses: list[Val], top: Val, column: Val, lanes: int, count: Val | None) -> None:
            x, start, out = (address + column * (element.bits // 8) for address in addresses)
            total = e.var(e.const(0, element, lanes))
            for fresh in e.either(top.eq(0) & initial.ne(0)):
                so_far = e.pointer(top.eq(0).select(start, out + (top - 1) * out_stride), element)
                total.set(e.pointer(initial, element)[0] if fresh else so_far.load(lanes, count))
            for i in e.range(top, (top + height).min(length)):
                total.set(combine(total, e.pointer(x + i * stride, element).load(lanes, count)))
                with e.when(out_stride.ne(0)):
                    e.pointer(out + i * out_stride, element).store(total, count)
            with e.when(out_stride.eq(0)):
                e.pointer(out, element).store(total, count)

        for addresses in nest.walk(e, 3, *rows.of(chunk // across)):
            for top in e.range(0, length.max(1), height):
                for single in e.either(columns.total.eq(1)):
                    pieces = [(0, 1, None)] if single else vectors(e, right - left, 8 * e.lanes, e.lanes)
                    for offset, lanes, count in pieces:
                        sweep(addresses, top, left + offset, lanes, count)

    return reduce
