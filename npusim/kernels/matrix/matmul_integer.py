"""Products of 8-bit activations with integer or quantised weights."""

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.vector import F32, I32, I64, U64, Val
from npusim.kernels.matrix.blocks import LINE, Product, RegisterTile, open_block
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.output_stage import OutputStage
from npusim.kernels.matrix.panels import ROW_HEADER, RUNS, Groups, Record, each_group, panel_width
from npusim.quant.format import ZEROS


def heights(dot: Dot) -> tuple[int, ...]:
    """The rows of the tiles. Unpacking weights takes registers that whole bytes leave to the sums."""
    return (6, 4, 2, 1) if dot.steps == 1 and dot.isa.registers > 16 else (4, 2, 1)


@variants(signed=(True, False))
def integer_matmul(signed: bool) -> Kernel:
    @emitted
    def multiply(
        e: Emitter, product: Product, lines: Val, places: Val, spans: Val, bias: Val, stage: OutputStage
    ) -> None:
        """`places` holds, as int32, where each four values of k lie in a row.

        `spans` is 0, or holds for a tile from each row on the first line that is not all zeros, and the end.
        `bias` was added to the activations, to give them the signedness that the dot product wants.
        """
        dot, width = Dot(e.isa, 8, signed), panel_width(e.isa)
        with open_block(e, product, I32, stage) as block:
            for strip in block.strips():
                for tile, rows, _, vectors, ahead in block.sites(strip, heights(dot), narrow=True):
                    right = [panel.cast(I32) + at for panel, at in vectors]
                    starts = (
                        x - y.load(e.lanes) * bias.to(I32) for x, y in zip(block.biases(stage, tile), right)
                    )
                    sums = tile.load(block.resumed, list(starts))
                    first, end = e.var(0), e.var(lines)
                    with e.when(spans.ne(0)):
                        span = e.pointer(spans, I32) + (block.first_row + tile.row) * 2
                        first.set(span[0].to(I64))
                        end.set(span[1].to(I64))
                    size, many = 4 * tile.width * e.lanes, ahead.passes >= tile.width
                    # Over enough passes, one prefetch for each line of weights keeps up.
                    for sparing in e.either(many) if tile.height > 4 and size > LINE else [False]:
                        for line in e.range(first.get(), end.get()):
                            place = e.pointer(places, I32)[line]
                            left = [row.cast(dot.partner) + place for row in rows]
                            dot.accumulate(sums, left, [[vector + (line + 1) * width for vector in right]])
                            ahead.advance(*((LINE, size // LINE) if sparing else (size, 1)))
                    block.deliver(stage, tile, sums)

    return multiply


@variants(bits=(4, 8), zero=ZEROS, run=RUNS, group=("run", "runs", "row"))
def quantised_matmul(bits: int, zero: str, run: int, group: str) -> Kernel:
    """Each group's exact dot product is scaled by the product of its two scales, in one multiply-add.

    A `group` of just one run needs no inner loop, and its sums stay in registers. If it is the whole
    row, the accumulator is the integer, which is left unscaled if `raw`.
    """

    @emitted
    def multiply(e: Emitter, product: Product, groups: Groups, raw: Val) -> None:
        dot = Dot(e.isa, bits)
        with open_block(e, product, I32 if group == "row" else F32) as block:
            for strip in block.strips():
                for stack in block.stacks(strip, heights(dot)):
                    records = block.records(stack.column, stack.width, groups, bits)
                    (following,) = block.records(stack.column + stack.width * e.lanes, 1, groups, bits)
                    turn = e.var(0)
                    for tile, rows in block.tiles(stack):
                        # Each tall tile prefetches one stream of the next stack.
                        ahead = following.beside(turn & (stack.width - 1), product.apart)
                        turn.set(turn + 1)
                        with tile.close_by(block.resumed) as near:
                            fill(near, rows, records, ahead, raw)

    def fill(tile: RegisterTile, rows: list[Ptr], records: list[Record], ahead: Record, raw: Val) -> None:
        e, groups, dot = tile.e, ahead.groups, Dot(tile.e.isa, bits)
        for number, _, length in each_group(e, groups.depth, groups.size):
            step = _Group(tile, rows, records, dot, zero, number, late=dot.narrow and group == "run")
            streams = step.records if tile.height <= 2 else [ahead.later(number)]
            for k in [e.index(0)] if group == "run" else e.range(0, length, run):
                step.add_run(k, run, streams)
            if group == "row":
                step.finish_channel(raw)
            else:
                step.add_scaled()

    return multiply


class _Group:
    """The integer sums of one group of one tile.

    They start from minus the zero point times the sum of the activations, so the point costs nothing.
    That is added `late` instead where int16 sums need the registers meanwhile.
    """

    def __init__(
        self,
        tile: RegisterTile,
        rows: list[Ptr],
        records: list[Record],
        dot: Dot,
        zero: str,
        number: Val,
        late: bool,
    ) -> None:
        self.e = e = tile.e
        self.tile, self.dot, self.zero, self.late = tile, dot, zero, late
        stride = records[0].groups.padded * (dot.activation.bits // 8) + ROW_HEADER
        self.rows = [row + number * stride for row in rows]
        self.records = [record.later(number) for record in records]
        if tile.height <= 2:
            self.records[0].prefetch_header()
        self.sums = [[e.var(e.const(0, I32, e.lanes)) for _ in self.records] for _ in self.rows]
        if not late:
            points = self._points()
            for r in range(self.tile.height):
                self._remove(points, r)

    def _points(self) -> list[Val | int]:
        """The header of a row has minus its sum of codes, already times the zero point if that is fixed."""
        return [record.points() if self.zero == "point" else 1 for record in self.records]

    def _remove(self, points: list[Val | int], r: int) -> None:
        less = self.rows[r].cast(I32)[1]
        for point, total in zip(points, self.sums[r]):
            total.set(total + less * point)

    def add_run(self, k: Val, run: int, prefetched: list[Record]) -> None:
        dot = self.dot
        first, count = (k.bitcast(U64) // dot.depth).bitcast(I64), run // dot.depth
        for part in range(0, count, 4):
            left = [(row + ROW_HEADER).cast(dot.activation) + (k + part * dot.depth) for row in self.rows]
            lines = range(part, min(part + 4, count))
            dot.accumulate(self.sums, left, [[x.line(first + i) for x in self.records] for i in lines])
        for record in prefetched:
            record.prefetch_lines(first, count)

    def add_scaled(self, fresh: bool = False) -> None:
        scales = [record.scales() for record in self.records]
        offsets = [record.offsets() for record in self.records if self.zero == "offset"]
        points = self._points() if self.late else []
        for r, row in enumerate(self.rows):
            self._remove(points, r)
            scale, total = row.cast(F32)[0], row.cast(F32)[2]
            for v, dots in enumerate(self.sums[r]):
                cell = self.tile.cell(r, v).cast(F32)
                result = dots.to(F32).fma(scales[v] * scale, 0 if fresh else cell.load(dots.lanes))
                cell.store(offsets[v].fma(total, result) if offsets else result)

    def finish_channel(self, raw: Val) -> None:
        for row, earlier in zip(self.sums, self.tile.load()):
            for total, start in zip(row, earlier):
                total.set(total + start)
        for unscaled in self.e.either(raw.ne(0)):
            if unscaled:
                self.tile.store(self.sums)
            else:
                self.add_scaled(fresh=True)
