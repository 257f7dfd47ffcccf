"""Requantises a tile's sums while they are in registers, as the output stage of an NPU does.

A layer has a table with a word for each column in each row: the fields of its `Estimate`, then the parameters
of its chain. The tile knows just the estimate, and calls a kernel of the chain for the few codes in doubt.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr, emitter_of
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import F32, I32, I64, MASK, U8, Kind, Val
from npusim.kernels.elementwise.chains import REQUANTISERS, SUMS
from npusim.kernels.elementwise.elementary import lane_bits
from npusim.kernels.elementwise.estimates import TOGETHER, Estimate
from npusim.kernels.elementwise.terms import STORAGE, Term

_FIELDS = (F32, F32, F32, I32, U8, U8, U8)
_DOUBT = _FIELDS.index(I32)
_PLAIN = len(_FIELDS)  # One word: whether no column minds the sign of its sum or has limits of its own.
ESTIMATE_ROWS = _PLAIN + 1
_RAW, _BIAS = SUMS.terms


class Table(NamedTuple):
    address: Val
    pitch: Val  # in bytes

    def row(self, number: int, kind: Kind, column: Val) -> Ptr:
        return emitter_of(column).pointer(self.address + self.pitch * number, kind) + column

    def parameters(self, chain: Term, column: Val) -> dict[Term, Val]:
        rows = enumerate(chain.operands[1:], ESTIMATE_ROWS)
        return {
            x: self.row(number, STORAGE[x.dtype], column).load(column.code.isa.lanes) for number, x in rows
        }


class OutputStage(NamedTuple):
    """All is 0 for a product that has none."""

    table: Table
    settle: Val  # the address of `settle` for the chain
    arguments: Val  # and of its arguments
    target: Val  # where the codes go, or 0 if an epilogue takes them
    stride: Val

    @property
    def present(self) -> Val:
        return self.settle.ne(0)

    def bias(self, column: Val) -> Val:
        """What a vector of sums starts from."""
        e = emitter_of(column)
        bias = e.var(e.const(0, I32, e.lanes))
        with e.when(self.present):
            bias.set(self.table.row(ESTIMATE_ROWS, I32, column).load(e.lanes))
        return bias.get()

    def corner(self, row: Val, column: Val, block: Ptr, stride: Val) -> tuple[Ptr, Val]:
        """Where the codes from this row and column on go, and their stride. `block` is for those of an epilogue."""
        direct, place = self.target.ne(0), self.target + row * self.stride + column
        return block.emitter.pointer(direct.select(place, block.address), U8), direct.select(
            self.stride, stride
        )

    def store(
        self, sums: Sequence[Sequence[Val]], target: Ptr, stride: Val, column: Val, rows: Index, columns: Val
    ) -> None:
        """Stores the codes of a tile, as far as it lies within so many `rows` and `columns`."""
        e, width = target.emitter, len(sums[0])
        kept, doubts = e.stack(I32, len(sums) * TOGETHER * e.lanes), e.var(0)
        for plain in e.either(self.table.row(_PLAIN, I64, e.index(0))[0].ne(0)):
            for first, vectors in [(0, 2), (2, 1)] if width == 3 else [(0, width)]:
                at, lanes, height = first * e.lanes, vectors * e.lanes, TOGETHER // vectors
                for top in range(0, len(sums), height):
                    if top == 0 or (len(sums) - top + height) * width > 16:  # Registers are still short.
                        estimate = self._estimate(column + at, lanes, plain)
                    part = [row[first : first + vectors] for row in sums[top : top + height]]
                    pieces = [[joined(list(row))] for row in part]
                    codes, doubtful = estimate.codes((pieces + pieces[-1:] * height)[:height])
                    for r in range(len(part)):
                        with e.when(e.index(rows) > top + r, likely=True):
                            piece = codes.shuffle(range(r * lanes, (r + 1) * lanes))
                            (target + (stride * (top + r) + at)).store(piece, columns - at)
                    with e.when(doubtful, likely=False):
                        for r, row in enumerate(part, top):
                            for place, total in enumerate(row, r * TOGETHER + first):
                                (kept + place * e.lanes).store(total)
                                doubts.set(doubts | 1 << place)
        with e.when(doubts.ne(0), likely=False):
            request = e.stack(I64, 6)
            doubts.set(doubts & (e.index(1) << e.index(rows).min(len(sums)) * TOGETHER) - 1)
            for index, word in enumerate(
                (doubts.get(), kept.address, target.address, stride, column, columns)
            ):
                request[index] = word
            e.call_at(self.settle, self.arguments, request.address, e.scratch)

    def _estimate(self, column: Val, lanes: int, plain: bool) -> Estimate:
        slope, negative, start, doubt, low, high, moved = (
            self.table.row(number, kind, column).load(column.code.isa.lanes if number == _DOUBT else lanes)
            for number, kind in enumerate(_FIELDS)
        )
        if plain:
            low, high = low.like(0), high.like(255)
        return Estimate([slope], [start] if plain else [negative, start], doubt, low, high, moved).ready(
            hold=False
        )


@variants(chain=REQUANTISERS)
def draw_lines(chain: Term) -> Kernel:
    @emitted
    def draw(e: Emitter, table: Table, columns: Val) -> None:
        """Fills in the estimate's rows from those of the parameters."""
        special = e.var(e.const(0, MASK, e.lanes))
        for column in e.range(0, columns, e.lanes):
            _, ((slope,), starts, doubt, low, high, moved) = Estimate.of(
                chain, table.parameters(chain, column)
            )
            for number, field in enumerate((slope, starts[0], starts[-1], doubt, low, high, moved)):
                table.row(number, field.kind, column).store(field)
            special.set(special | (abs(starts[0] - starts[-1]) > 0) | (low > 0) | (high < 255))
        table.row(_PLAIN, I64, e.index(0))[0] = lane_bits(special).eq(0).to(I64)
        # Each doubt then serves all the vectors that a tile may have from there on.
        for column in e.range(0, columns - (TOGETHER - 1) * e.lanes, e.lanes):
            doubts = [table.row(_DOUBT, I32, column + v * e.lanes) for v in range(TOGETHER)]
            doubts[0].store(reduce(Val.max, (x.load(e.lanes) for x in doubts)))

    return draw


@variants(chain=REQUANTISERS)
def settle(chain: Term) -> Kernel:
    @emitted
    def run(e: Emitter, table: Table) -> None:
        """Its chunk is the address of a request from `OutputStage.store`."""
        doubts, kept, target, stride, column, columns = (e.pointer(e.chunk, I64)[i] for i in range(6))
        left = e.var(doubts)
        for _ in e.while_(lambda: left.ne(0)):
            place = left.trailing_zeros()
            left.set(left & left - 1)
            at = place % TOGETHER * e.lanes
            sums = (e.pointer(kept, I32) + place * e.lanes).load(e.lanes)
            codes = chain.evaluate(table.parameters(chain, column + at) | {_RAW: sums, _BIAS: sums.like(0)})
            e.pointer(target + place // TOGETHER * stride + at, codes.kind).store(codes, columns - at)

    return run
