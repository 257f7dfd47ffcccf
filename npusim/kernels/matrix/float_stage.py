"""Finishes a tile of floats while it is in registers: a bias, a residual and a clamp, then the store."""

from collections.abc import Sequence
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Index, emitter_of
from npusim.kernels.codegen.jit import Float
from npusim.kernels.codegen.vector import F32, U8, Val


class FloatStage(NamedTuple):
    """All is 0 for a product that has none. Strides are in bytes, from row to row."""

    target: Val
    stride: Val
    bias: Val  # with whole vectors for any tile
    residual: Val  # or 0
    residual_stride: Val
    low: Float  # A value that equals a limit is kept, which matters only for the sign of a zero.
    high: Float

    @property
    def present(self) -> Val:
        return self.target.ne(0)

    def store(self, sums: Sequence[Sequence[Val]], row: Val, column: Val, rows: Index, columns: Val) -> None:
        """Stores a tile, as far as it lies within so many `rows` and `columns`."""
        e, width = emitter_of(row), len(sums[0]) * sums[0][0].lanes
        target, residual = (
            e.pointer(address + row * stride, F32) + column
            for address, stride in ((self.target, self.stride), (self.residual, self.residual_stride))
        )
        biases = [
            (e.pointer(self.bias, F32) + (column + at)).load(e.lanes) for at in range(0, width, e.lanes)
        ]

        def finish(x: Val, r: Index, at: Index, added: bool, count: Val | None = None) -> None:
            if added:
                x += ((residual.cast(U8) + self.residual_stride * r).cast(F32) + at).load(e.lanes, count)
            x = x.like(self.high).min(x.like(self.low).max(x))  # This way round, a NaN gets through.
            ((target.cast(U8) + self.stride * r).cast(F32) + at).store(x, count)

        cells = [
            (x + biases[v], r, v * e.lanes) for r, totals in enumerate(sums) for v, x in enumerate(totals)
        ]
        kept = e.stack(F32, len(sums) * width)
        for whole in e.either((columns >= width) & (e.index(rows) >= len(sums))):
            for added in e.either(self.residual.ne(0)) if whole else ():
                for x, r, at in cells:
                    finish(x, r, at, added)
            if not whole:
                for x, r, at in cells:
                    (kept + (r * width + at)).store(x)
                for added in e.either(self.residual.ne(0)):
                    for left in e.range(0, columns.min(width), e.lanes):
                        for top in e.range(e.index(rows).min(len(sums))):
                            finish(
                                (kept + (top * width + left)).load(e.lanes), top, left, added, columns - left
                            )
