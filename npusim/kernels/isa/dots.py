"""Exact dot products of bytes and nibbles: the one place where instruction sets differ.

Weights come in *lines*: a vector whose every 32-bit lane holds consecutive codes of one output
column. Activations are broadcast, so nothing is ever summed across lanes.
"""

from dataclasses import dataclass

from npusim.kernels.codegen.emitter import Ptr, Var
from npusim.kernels.codegen.vector import I8, I16, I32, U8, U16, U32, Kind, Val
from npusim.kernels.isa import AVX2, VNNI, Isa


@dataclass(frozen=True)
class Dot:
    """How codes of `bits` bits multiply 8-bit activations, which must have the other signedness."""

    isa: Isa
    bits: int
    signed: bool = False

    @property
    def depth(self) -> int:
        """The codes in one lane of a line."""
        return 32 // self.bits

    @property
    def activation(self) -> Kind:
        """How activations are stored. AVX2's byte product saturates on full bytes, so it takes words."""
        return I16 if self.isa == AVX2 and self.bits == 8 else I8

    @property
    def narrow(self) -> bool:
        """Whether up to four lines add up in int16 before they widen: 16 * 15 * 128 fits."""
        return self.isa == AVX2 and self.bits == 4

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
        lanes = self.isa.lanes
        assert len(lines) <= 4
        partial: dict[tuple[int, int], Val] = {}
        for index in range(len(lines) * self.steps):
            line, step = divmod(index, self.steps)
            weights = [self._unpack(codes.cast(U32).load(lanes), step) for codes in lines[line]]
            for r, row in enumerate(rows):
                x = row.cast(I32)[index].splat(lanes)
                for v, w in enumerate(weights):
                    if self.narrow:
                        pairs = byte_pairs(w, x)
                        partial[r, v] = (partial[r, v] + pairs if index else pairs).pinned()
                    else:
                        sums[r][v].set(self._add_product(sums[r][v], w, x).pinned())
        for (r, v), pairs in partial.items():
            sums[r][v].set(sums[r][v] + pair_sums(pairs))

    def _unpack(self, line: Val, step: int) -> Val:
        if self.bits == 4:
            return (line >> 4 * step) & 0x0F0F0F0F
        return _widen(line, self.signed)[step] if self.steps == 2 else line

    def _add_product(self, total: Val, weights: Val, x: Val) -> Val:
        if self.activation == I16:
            return total + _word_pairs(weights, x)
        return dot4(total, x, weights) if self.signed else dot4(total, weights, x)


def dot4(total: Val, unsigned: Val, signed: Val) -> Val:
    """`total` plus, in each 32-bit lane, the products of four unsigned and four signed bytes."""
    code = total.code
    if code.isa == VNNI:
        operands = total.ir, unsigned.bitcast(U8).ir, signed.bitcast(I8).ir
        return Val(code, code.call("llvm.x86.avx512.vpdpbusd.512", I32.llvm(16), *operands), I32)
    for left, right in zip(_widen(unsigned, False), _widen(signed, True)):
        products = (left * right).bitcast(I32)  # 255 * -128 still fits in int16
        total += (products << 16 >> 16) + (products >> 16)
    return total


def _widen(octets: Val, signed: bool) -> tuple[Val, Val]:
    """The even and the odd bytes, as int16."""
    words = octets.bitcast(I16 if signed else U16)
    return (words << 8 >> 8).bitcast(I16), (words >> 8).bitcast(I16)


def byte_pairs(unsigned: Val, signed: Val) -> Val:
    """The sums of two neighbouring products as int16, which saturate. Only AVX2 has it."""
    operands = unsigned.bitcast(U8).ir, signed.bitcast(I8).ir
    return Val(signed.code, signed.code.call("llvm.x86.avx2.pmadd.ub.sw", I16.llvm(16), *operands), I16)


def pair_sums(words: Val) -> Val:
    """The sum of the two int16 in each 32-bit lane. Only AVX2 has it."""
    return _word_pairs(words, words.like(1))


def _word_pairs(left: Val, right: Val) -> Val:
    operands = left.bitcast(I16).ir, right.bitcast(I16).ir
    return Val(left.code, left.code.call("llvm.x86.avx2.pmadd.wd", I32.llvm(8), *operands), I32)
