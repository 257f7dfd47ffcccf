"""Exact dot products of bytes and nibbles.

Weights come in *lines*: a vector whose every 32-bit lane holds consecutive codes of one output
column. Activations are broadcast, so nothing is ever summed across lanes.
"""

from dataclasses import dataclass

from npusim.kernels.codegen.emitter import Ptr, Var
from npusim.kernels.codegen.vector import I8, I16, I32, U8, U16, U32, Kind, Val
from npusim.kernels.isa.portable import Isa


@dataclass(frozen=True)
class Dot:
    """How codes of `bits` bits multiply 8-bit activations."""

    isa: Isa
    bits: int
    signed: bool = False

    @property
    def depth(self) -> int:
        """The codes in one lane of a line."""
        return 32 // self.bits

    @property
    def activation(self) -> Kind:
        """How signed activations are stored."""
        return I16 if self.bits == 8 and not self.isa.multiplies_bytes else I8

    @property
    def partner(self) -> Kind:
        """How activations are stored where 128 may be added to them or taken from them."""
        return self.isa.partner(I8 if self.signed else U8) if self.activation == I8 else I16

    @property
    def narrow(self) -> bool:
        """Whether up to four lines add up in int16 before they widen: 16 * 15 * 128 fits."""
        return self.bits == 4 and self.isa.nibble_sums == I16

    @property
    def steps(self) -> int:
        """How many products use up a line. With two, one takes the even fields and one the odd."""
        return self.depth * self.activation.bits // 32

    def shift(self, index: int) -> int:
        """The lowest bit, within its lane, of the code at `index` along k."""
        step, field = divmod(index, self.depth // self.steps)
        return (field * self.steps + step) * self.bits

    def accumulate(self, sums: list[list[Var]], rows: list[Ptr], lines: list[list[Ptr]]) -> None:
        """Add to `sums[r][v]` the product of the activations at `rows[r]` and each of `lines[:][v]`."""
        e, isa = rows[0].emitter, self.isa
        assert len(lines) <= 4
        zero = e.const(0, I16, 2 * isa.lanes)
        running = [[e.var(zero) for _ in row] for row in sums] if self.narrow else sums
        for index in range(len(lines) * self.steps):
            line, step = divmod(index, self.steps)
            weights = [self._unpack(codes.cast(U32).load(isa.lanes), step) for codes in lines[line]]
            for row, totals in zip(rows, running):
                x = row.cast(I32)[index].splat(isa.lanes).bitcast(row.kind)
                for total, w in zip(totals, weights):
                    total.set(isa.dot(total, w, x).pinned())
        for row_sums, totals in zip(sums, running) if self.narrow else ():
            for total, short in zip(row_sums, totals):
                total.set(isa.dot(total, short, short.like(1)))

    def _unpack(self, line: Val, step: int) -> Val:
        if self.bits == 4:  # These codes are the same numbers under either sign.
            return ((line >> 4 * step) & 0x0F0F0F0F).bitcast(U8 if self.isa.mixed_signs else I8)
        if self.steps == 1:
            return line.bitcast(I8 if self.signed else U8)
        words = line.bitcast(I16 if self.signed else U16)
        return ((words if step else words << 8) >> 8).bitcast(I16)
