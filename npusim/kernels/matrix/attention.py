"""Attention with an online softmax. A chunk takes some tokens of all the heads that share one key head.

Each score is a chain of multiply-adds along the head, and each output a chain along the keys. A key's
weight is summed in the lane of its place in its key block. Hidden keys add nothing, so one token
decoded alone gets the bits that it gets within a prompt.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr, Var
from npusim.kernels.codegen.jit import Float, Kernel, emitted, variants
from npusim.kernels.codegen.nest import Nest, vectors
from npusim.kernels.codegen.transpose import transpose
from npusim.kernels.codegen.vector import F32, I8, I32, KINDS, U8, Kind, Val
from npusim.kernels.elementwise.elementary import exp, tanh, weight
from npusim.kernels.elementwise.regions import finish
from npusim.kernels.matrix.blocks import LINE, RegisterTile, row_ranges, tile_width
from npusim.kernels.matrix.matmul_float import add_products
from npusim.kernels.matrix.panels import STRIP, each_group, round_up

LANES = 16  # of the sum of weights, on any host
_HEIGHTS = (6, 4, 3, 2, 1)  # Three heads often share a key head.
_FEW_ROWS = 8
_HEAD_START, _LEAD = 8192, 1536  # in bytes: of fetching over computing, and of prefetches over loads
_KEYS = 64  # staged at a time
_LOWEST = -float.fromhex("0x1.fffffep127")  # Stands in for the peak of a row that has seen no key.
_COLUMNS = 32  # Values are padded to a multiple of this.


class Cache(NamedTuple):
    """The keys or the values of one head. Strides are in bytes."""

    size: Val
    stride: Val
    group: Val  # for int8: the whole size, or a multiple of 16
    scales_stride: Val


class Strides(NamedTuple):
    """Bytes from head to head, and from token to token."""

    head: Val
    token: Val


class Sight(NamedTuple):
    """Token `t` sees the keys from `t + behind` up to `t + ahead`, as far as they exist."""

    behind: Val
    ahead: Val
    keys: Val

    def first(self, token: Val) -> Val:
        return (token + self.behind).max(0).min(self.keys)

    def end(self, token: Val) -> Val:
        return (token + self.ahead).max(0).min(self.keys)


class Scratch(NamedTuple):
    """Where the parts of the scratch start, and the lengths of their rows, all in floats."""

    sums: Val
    peaks: Val
    totals: Val
    factors: Val
    staged: Val
    scores: Val
    sums_stride: Val
    scores_stride: Val


def plan_workspace(rows: int, key_size: int, value_size: int, key_block: int) -> tuple[tuple[int, ...], int]:
    """A `Scratch`, and its size in bytes. The queries come first, and the results reuse the scores."""
    sums_stride = round_up(value_size, _COLUMNS)
    scores_stride = (
        round_up(max(key_block, value_size + 2), _KEYS) + LANES
    )  # odd in lines, for the cache's sake
    staged = _KEYS * max(round_up(key_size, LANES), sums_stride)
    ends = [0]
    for size in (rows * key_size, rows * sums_stride, rows, rows, rows, staged, rows * scores_stride):
        ends.append(ends[-1] + round_up(size, LANES))
    return (*ends[1:-1], sums_stride, scores_stride), 4 * ends[-1]


class Attention(NamedTuple):
    heads: Nest  # q, k and its scales, v and its scales, mask, start, then the result's row and column
    sharing: Val  # query heads for each key head
    tokens: Val
    chunk_tokens: Val
    queries: Strides
    keys: Cache
    values: Cache
    masked: Val
    mask: Strides
    resume: Val
    start: Strides
    sight: Sight
    key_block: Val
    scale: Float
    softcap: Float
    mask_floor: Float  # NaN if the mask only adds
    raw: Val
    workspace: Scratch
    epilogue: Val


@variants(cache=("f32", "f16", "bf16", "i8"), acc=("f32", "f16"))
def attention(cache: str, acc: str) -> Kernel:
    @emitted
    def attend(e: Emitter, job: Attention) -> None:
        pieces = job.tokens.ceil_div(job.chunk_tokens)
        head = e.chunk // pieces
        for q, k, k_scales, v, v_scales, mask, start, row, column in job.heads.walk(e, 9, head, head + 1):
            keys = _Head(e, job.keys, KINDS[cache], k, k_scales)
            values = _Head(e, job.values, KINDS[cache], v, v_scales)
            work = _Chunk(e, job, e.chunk % pieces * job.chunk_tokens, keys, values, KINDS[acc])
            work.begin(q, start)
            for first, end in work.key_blocks():
                work.score(first, end)
                work.weigh(mask, first, end)
                work.add_values(first, end)
            work.end(row, column)

    return attend


class _Head(NamedTuple):
    e: Emitter
    cache: Cache
    kind: Kind
    codes: Val
    scales: Val

    def row(self, key: Val) -> Ptr:
        return self.e.pointer(self.codes + key * self.cache.stride, self.kind)

    def load(self, key: Val, at: Val, ragged: bool) -> Val:
        values = (self.row(key) + at).load(self.e.lanes, self.cache.size - at if ragged else None).to(F32)
        if self.kind != I8:
            return values
        group = at.min(self.cache.size - 1) // self.cache.group
        return values * self.e.pointer(self.scales + key * self.cache.scales_stride, F32)[group]

    def vectors(self, padded: Val) -> Iterator[tuple[Val, bool]]:
        """Loops over a row, with whether each vector reaches past its end."""
        e, whole = self.e, self.cache.size & -self.e.lanes
        for ragged, first, end in ((False, e.index(0), whole), (True, whole, padded)):
            for at in e.range(first, end, e.lanes):
                yield at, ragged


class _CacheReader:
    """Fetches keys and values ahead of a chunk with few rows, which would otherwise wait for memory.

    It takes both at once, since two streams come faster than one. Loads set its pace: prefetches alone are
    dropped when memory falls behind.
    """

    def __init__(self, keys: _Head, values: _Head, first: Val, end: Val, wanted: Val) -> None:
        self.e = e = keys.e
        self._itemsize = keys.kind.bits // 8
        self._starts = [head.row(first).cast(U8) for head in (keys, values)]
        for head in (keys, values):
            wanted &= head.cache.stride.eq(head.cache.size * self._itemsize)
        self._done = e.var(0)
        self._size = wanted.select((end - first) * keys.cache.stride.min(values.cache.stride), 0)
        for _ in e.range(0, self._size.min(_HEAD_START), LINE):
            self._fetch(LINE)

    def advance(self, elements: int) -> None:
        """Keeps a little ahead of three passes over the elements: turning keys, scoring, and adding values."""
        self._fetch(elements * self._itemsize * 3 // 8)

    def _fetch(self, size: int) -> None:
        with self.e.when(self._done <= self._size - size):
            for at in range(0, size, LINE):
                for start in self._starts:
                    (start + self._done + (at + _LEAD)).prefetch()
                    (start + self._done + at).touch()
            self._done.set(self._done + size)


class _Chunk:
    """The rows of a chunk are its tokens' heads, with the head counting fastest."""

    def __init__(
        self, e: Emitter, job: Attention, first_token: Val, keys: _Head, values: _Head, acc: Kind
    ) -> None:
        self.e, self.job, self.first_token = e, job, first_token
        self.keys, self.values, self.acc = keys, values, acc
        self.tokens = job.chunk_tokens.min(job.tokens - first_token)
        self.rows = self.tokens * job.sharing
        self.queries = e.pointer(e.scratch, F32)
        self.sums, self.peaks, self.totals, self.factors, self.staged, self.scores = (
            self.queries + offset for offset in job.workspace[:6]
        )
        self.sums_stride, self.scores_stride = job.workspace[6:]
        self.reader = _CacheReader(keys, values, *self._seen(0, self.rows), wanted=self.rows <= _FEW_ROWS)

    def _rounded(self, x: Val) -> Val:
        return x.to(self.acc).to(F32)

    def _add(self, x: Val, y: Val) -> Val:
        return self._rounded(x + y)

    def _each_row(self) -> Iterator[tuple[Val, Val, Val]]:
        """A loop that gives each row with its token and its head."""
        for token in self.e.range(self.tokens):
            for head in self.e.range(self.job.sharing):
                yield token * self.job.sharing + head, self.first_token + token, head

    def _at(self, base: Val, strides: Strides, token: Val, head: Val) -> Ptr:
        return self.e.pointer(base + token * strides.token + head * strides.head, F32)

    def _seen(self, row: Index, count: Index) -> tuple[Val, Val]:
        """The range of keys that any of these rows sees."""
        first, last = (self.first_token + self.e.index(r) // self.job.sharing for r in (row, count + row - 1))
        return self.job.sight.first(first), self.job.sight.end(last)

    def begin(self, q: Val, start: Val) -> None:
        e, job, size = self.e, self.job, self.job.values.size
        for row, token, head in self._each_row():
            query, earlier = self._at(q, job.queries, token, head), self._at(start, job.start, token, head)
            for at in e.range(0, job.keys.size, e.lanes):
                count = job.keys.size - at
                (self.queries + (row * job.keys.size + at)).store((query + at).load(e.lanes, count), count)
            for resume in e.either(job.resume.ne(0)):
                for at in e.range(0, self.sums_stride, e.lanes):
                    sums = (earlier + at).load(e.lanes, size - at) if resume else e.const(0, F32, e.lanes)
                    (self.sums + (row * self.sums_stride + at)).store(sums)
                self.peaks[row] = earlier[size] if resume else -math.inf
                self.totals[row] = earlier[size + 1] if resume else 0

    def key_blocks(self) -> Iterator[tuple[Val, Val]]:
        """A loop over the part of each key block that is in sight. Parts start on lane 0."""
        first, end = self._seen(0, self.rows)
        size = self.job.key_block
        for block in self.e.range(first // size * size, end, size):
            yield block + ((first - block).max(0) & -LANES), end.min(block + size)

    def _tiles(self) -> Iterator[tuple[Val, int]]:
        """Loops that give each tile's first row and its height."""
        for height, top, bottom in row_ranges(self.e, self.rows, _HEIGHTS):
            for row in self.e.range(top, bottom, height):
                yield row, height

    def _multiply(
        self, sums: list[list[Var]], rows: list[Ptr], lines: Ptr, stride: Index, depth: Val
    ) -> None:
        e, width = self.e, len(sums[0])
        for k in e.range(depth):
            self.reader.advance(width * e.lanes)
            left = (row[k].splat(e.lanes) for row in rows)
            right = ((lines + (k * stride + v * e.lanes)).load(e.lanes) for v in range(width))
            if len(rows) < width:  # The side with fewer operands is held in registers.
                add_products([list(column) for column in zip(*sums)], right, list(left), self.acc)
            else:
                add_products(sums, left, list(right), self.acc)

    def score(self, first: Val, end: Val) -> None:
        e, keys, size, width = self.e, self.keys, self.job.keys.size, STRIP * self.e.lanes
        for strip in e.range(first, end, width):
            stop = end.min(strip + width)
            for key in e.range(strip, stop, e.lanes):
                for at, ragged in keys.vectors(size):
                    self.reader.advance(e.lanes * e.lanes)
                    square = [keys.load((key + i).min(end - 1), at, ragged) for i in range(e.lanes)]
                    for i, line in enumerate(transpose(square)):
                        (self.staged + ((at + i) * width + key - strip)).store(line)
            for row, height in self._tiles():
                _, seen = self._seen(row, height)
                vectors = tile_width(e.isa, height)
                queries = [self.queries + (row + r) * size for r in range(height)]
                for key in e.range(strip, stop.min(seen), vectors * e.lanes):
                    corner = self.scores + (row * self.scores_stride + key - first)
                    tile = RegisterTile(e, corner, self.scores_stride, height, vectors)
                    sums = tile.zeros()
                    self._multiply(sums, queries, self.staged + (key - strip), width, size)
                    tile.store(sums)

    def weigh(self, mask: Val, first: Val, end: Val) -> None:
        """Turns scores into weights, and scales down what earlier blocks left if the peak has risen."""
        e, job = self.e, self.job
        for row, token, head in self._each_row():
            scores = self.scores + (row * self.scores_stride - first)
            seen = job.sight.first(token), job.sight.end(token).min(end)
            self.factors[row] = self._logits(scores, self._at(mask, job.mask, token, head), first, *seen)
        self._raise_peaks()
        for row, token, _ in self._each_row():
            for at in e.range(0, self.sums_stride, 2 * e.lanes):
                sums = self.sums + (row * self.sums_stride + at)
                sums.store(self._rounded(sums.load(2 * e.lanes) * self.factors[row]))
            scores, level = self.scores + (row * self.scores_stride - first), self.peaks[row].max(_LOWEST)
            total = e.var(e.const(0, F32, LANES))
            length = (job.sight.end(token).min(end) - first).max(0) + (LANES - 1) & -LANES
            for at, lanes, _ in vectors(e, length, 2 * LANES, LANES):
                weights = weight((scores + (first + at)).load(lanes) - level)
                (scores + (first + at)).store(weights)
                for part in range(0, lanes, LANES):
                    total.set(self._add(total, weights.shuffle(range(part, part + LANES))))
            self.totals[row] = self._add(self.totals[row], total.reduce(self._add))

    def _raise_peaks(self) -> None:
        """Takes this block's peaks from `factors`, and leaves there what scales down the earlier sums."""
        e = self.e
        for row in e.range(0, self.rows, e.lanes):
            places = [self.factors + row, self.peaks + row, self.totals + row]
            found, earlier, totals = (place.load(e.lanes, self.rows - row) for place in places)
            peaks = found.max(earlier)
            decay = totals.ne(0).select(exp(earlier - peaks.max(_LOWEST)), 1)
            for place, values in zip(places, (decay, peaks, self._rounded(totals * decay))):
                place.store(values)

    def _masked(self, scores: Val, mask: Val) -> Val:
        return (mask <= self.job.mask_floor).select(mask, scores + mask)

    def _logits(self, scores: Ptr, mask: Ptr, first: Val, low: Val, high: Val) -> Val:
        """Scales and masks one row in place, and gives its maximum. A NaN gets through by way of the sum."""
        e, job = self.e, self.job
        peak = e.var(e.const(-math.inf, F32, LANES))
        # Most keys need neither a cap nor an edge.
        plain = first + ((low <= first) & job.softcap.eq(0)).select((high - first).max(0) & -2 * LANES, 0)
        for masked in e.either(job.masked.ne(0)):
            for key in e.range(first, plain, 2 * LANES):
                scaled = (scores + key).load(2 * LANES) * job.scale
                scaled = self._masked(scaled, (mask + key).load(2 * LANES)) if masked else scaled
                (scores + key).store(scaled)
                peak.set(Val.max(*scaled.halves()).max(peak))
        for key in e.range(plain, high, LANES):
            logits = e.var((scores + key).load(LANES) * job.scale)
            with e.when(job.softcap > 0):
                logits.set(tanh(logits / job.softcap) * job.softcap)
            with e.when(job.masked.ne(0)):
                logits.set(self._masked(logits, (mask + key).load(LANES, high - key)))
            with e.when((key < low) | (key + LANES > high)):
                keys = e.iota(LANES) + key.to(I32)
                logits.set(((keys >= low.to(I32)) & (keys < high.to(I32))).select(logits, -math.inf))
            (scores + key).store(logits)
            peak.set(logits.max(peak))
        return peak.reduce(Val.max)

    def add_values(self, first: Val, end: Val) -> None:
        e, values, stride = self.e, self.values, self.sums_stride
        in_place = (self.rows <= _FEW_ROWS) & stride.eq(values.cache.size) & e.index(values.kind == F32).ne(0)
        for _, done, length in each_group(e, end - first, e.index(_KEYS)):
            base = first + done
            with e.when(~in_place):
                for key in e.range(length):
                    for at, ragged in values.vectors(stride):
                        (self.staged + (key * stride + at)).store(values.load(base + key, at, ragged))
            lines = e.pointer(in_place.select(values.row(base).address, self.staged.address), F32)
            step = in_place.select(values.cache.stride >> 2, stride)
            for row, height in self._tiles():
                self._add_tile(row, height, self.scores + done, lines, step, base, length)

    def _add_tile(
        self, top: Val, height: int, weights: Ptr, lines: Ptr, step: Val, base: Val, length: Val
    ) -> None:
        """Adds `length` values from the key `base` on.

        Keys that only some rows see are added row by row, since a weight of 0 would not hide an infinity.
        """
        e, stride = self.e, self.sums_stride

        def seen(row: Val) -> list[Val]:
            return [(key - base).max(0).min(length) for key in self._seen(row, 1)]

        def add(row: Val, count: int, first: Val, end: Val) -> None:
            vectors = min(2 if count > 3 else STRIP, _COLUMNS // e.lanes)
            rows = [weights + ((row + r) * self.scores_stride + first) for r in range(count)]
            for at in e.range(0, (first < end).select(stride, 0), vectors * e.lanes):
                tile = RegisterTile(e, self.sums + (row * stride + at), stride, count, vectors)
                sums = tile.load()
                self._multiply(sums, rows, lines + (first * step + at), step, end - first)
                tile.store(sums)

        (earliest, high), (low, latest) = seen(top), seen(top + (height - 1))
        high = high.max(low)
        for row in e.range(top, top + (earliest < low).select(e.index(height), 0)):
            first, end = seen(row)
            add(row, 1, first, end.min(low))
        add(top, height, low, high)
        for row in e.range(top, top + (high < latest).select(e.index(height), 0)):
            add(row, 1, high, seen(row)[1])

    def end(self, first_row: Val, first_column: Val) -> None:
        """Hands over a row for each token, with its heads side by side."""
        e, job, size = self.e, self.job, self.job.values.size
        raw = job.raw.ne(0)
        width = raw.select(size + 2, size)
        for row in e.range(self.rows):
            result, total = self.scores + row * width, self.totals[row]
            divisor = (raw | total.eq(0)).select(1, total)
            for at in e.range(0, size, e.lanes):
                sums = (self.sums + (row * self.sums_stride + at)).load(e.lanes)
                (result + at).store((sums + 0) / divisor)  # A sum that underflowed to -0 gives 0.
            result[size], result[size + 1] = self.peaks[row], total
        columns = width * job.sharing
        row = first_row + self.first_token
        finish(e, job.epilogue, self.scores, columns * 4, row, self.tokens, first_column, columns)
