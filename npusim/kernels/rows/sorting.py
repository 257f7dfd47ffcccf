"""A stable sort of rows that stops at the first `keep` entries, so that top-k costs little more than a scan."""

from collections.abc import Iterator

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Walk, vectors
from npusim.kernels.codegen.vector import F32, I32, I64, KINDS, Kind, Val
from npusim.kernels.elementwise.elementary import lane_bits

ENTRY_BYTES = 16  # A key and an index, both i64.
_RUN = 256  # Up to this many entries, comparing all pairs in vectors is quicker than merging.


def _key(x: Val) -> Val:
    """An integer that orders as `x` does, with both zeros equal and NaN the greatest."""
    if x.kind != F32:
        return x
    size, sign = x.bitcast(I32) & 0x7FFFFFFF, x.bitcast(I32) >> 31
    return (size > 0x7F800000).select(0x7FFFFFFF, (size ^ sign) - sign)


def _candidates(e: Emitter, x: Ptr, length: Val, flip: Val, worst: Val) -> Iterator[tuple[Val, Val]]:
    """A loop over the index and key of each element that is no worse than `worst` is by then."""
    for first, lanes, count in vectors(e, length, e.lanes):
        keys = _key((x + first).load(lanes, count)) ^ flip
        hits = e.var(lane_bits(keys <= worst).to(I64))
        for _ in e.range(hits.intrinsic("ctpop")):
            lane = ((hits & -hits) - 1).intrinsic("ctpop")
            hits.set(hits & hits - 1)
            with e.when((keys.lane(lane) <= worst) & (first + lane < length)):
                yield first + lane, keys.lane(lane)


def _place_by_rank(e: Emitter, source: Ptr, target: Ptr, count: Val, kind: Kind) -> None:
    """Sorts one run: an entry's place is the number of entries that belong before it. Keys fit in `kind`."""
    lanes = 2 * e.lanes
    keys, ranks = e.stack(kind, _RUN), e.stack(kind, _RUN)
    for i in e.range(count):
        keys[i] = source[i * 2].to(kind)
    for first in e.range(0, count, lanes):
        own, end = (keys + first).load(lanes), (first + lanes).min(count)
        rank, places = e.var(own.like(0)), e.iota(lanes, kind) + first.to(kind)
        for i in e.range(first):
            rank.set(rank + (own >= keys[i]).to(kind))
        for i in e.range(first, end):
            rank.set(rank + ((own > keys[i]) | own.eq(keys[i]) & (places > i.to(kind))).to(kind))
        for i in e.range(end, count):
            rank.set(rank + (own > keys[i]).to(kind))
        (ranks + first).store(rank)
    for i in e.range(count):
        (target + ranks[i].to(I64) * 2).store((source + i * 2).load(2))


def _merge(e: Emitter, source: Ptr, target: Ptr, begin: Val, middle: Val, end: Val) -> None:
    left, right = e.var(begin), e.var(middle)
    for place in e.range(begin, end):
        from_left = (left < middle) & (right.eq(end) | (source[left * 2] <= source[right * 2]))
        (target + place * 2).store((source + from_left.select(left, right) * 2).load(2))
        left.set(left + from_left.to(I64))
        right.set(right + (~from_left).to(I64))


def _sort(e: Emitter, entries: Ptr, spare: Ptr, count: Val, kind: Kind) -> None:
    """Sorts runs, and merges ever longer ones, there and back, so that they end in `entries`."""
    for i in e.range(count):
        (spare + i * 2).store((entries + i * 2).load(2))
    for first in e.range(0, count, _RUN):
        _place_by_rank(e, spare + first * 2, entries + first * 2, (count - first).min(_RUN), kind)
    width = e.var(_RUN)
    for _ in e.range((65 - _leading_zeros((count - 1) // _RUN)) // 2):
        for source, target in ((entries, spare), (spare, entries)):
            for begin in e.range(0, count, width * 2):
                _merge(e, source, target, begin, (begin + width).min(count), (begin + width * 2).min(count))
            width.set(width * 2)


def _leading_zeros(x: Val) -> Val:
    return Val(x.code, x.code.builder.ctlz(x.ir, x.ne(x).ir.type(0)), x.kind)


@variants(dtype=("f32", "i32", "i64"))
def sort(dtype: str) -> Kernel:
    """The nest walks the input, the values and the indices. The scratch holds twice `capacity` + 1 entries."""
    whole = I64 if dtype == "i64" else I32

    @emitted
    def kernel(e: Emitter, rows: Walk, length: Val, keep: Val, capacity: Val, flip: Val) -> None:
        entries = e.pointer(e.scratch, I64)
        spare = entries + (capacity + 1) * 2
        for source, values, indices in rows.each(e, 3):
            x, count = e.pointer(source, KINDS[dtype]), e.var(0)
            worst = e.var(e.const((1 << whole.bits - 1) - 1, whole))
            for i, key in _candidates(e, x, length, flip.to(whole), worst):
                entries[count * 2], entries[count * 2 + 1] = key.to(I64), i
                count.set(count + 1)
                with e.when(count.eq(capacity) & (i + 1 < length)):
                    _sort(e, entries, spare, count.get(), whole)
                    count.set(keep)
                    worst.set(entries[keep * 2 - 2].to(whole))
            _sort(e, entries, spare, count.get(), whole)
            for i in e.range(count.min(keep)):
                e.pointer(indices, I64)[i] = entries[i * 2 + 1]
                e.pointer(values, x.kind)[i] = x[entries[i * 2 + 1]]

    return kernel
