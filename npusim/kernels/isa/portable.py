"""What kernels ask of an instruction set, spelt in arithmetic that every CPU has."""

from dataclasses import dataclass
from typing import ClassVar

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import I8, I32, U8, Kind, Val


@dataclass(frozen=True)
class Isa:
    """The fields decide layouts and tile sizes. A subclass overrides what it has an instruction for."""

    name: str
    lanes: int  # 32-bit lanes in one vector register
    registers: int
    mixed_signs: bool = True  # whether its quickest product of bytes has one signed and one unsigned operand

    features: ClassVar[frozenset[str]] = frozenset()  # that the CPU must have, by LLVM's names
    converts_f16: ClassVar[bool] = False
    register_class: ClassVar[str] = ""  # of vectors, as a constraint of inline assembly
    spin_hint: ClassVar[str] = ""  # in assembly
    multiplies_bytes: ClassVar[bool] = True  # exactly. Otherwise full bytes are widened to int16 first.
    nibble_sums: ClassVar[Kind] = I32  # what products of 4-bit codes are best added up in

    def partner(self, weights: Kind) -> Kind:
        """The bytes that these are multiplied by most quickly."""
        return U8 if weights.signed == self.mixed_signs else I8

    def has_masks(self, kind: Kind) -> bool:
        """Whether one instruction loads or stores some of the lanes of a vector of this kind."""
        return False

    def dot(self, total: Val, x: Val, y: Val) -> Val:
        """Adds to each lane of `total` the products of the narrower integers that lie in that lane."""
        for left, right in zip(_fields(x), _fields(y)):
            total += left * right
        return total

    def truncate(self, x: Val) -> Val:
        """Floats as int32. A NaN gives no low bits, and a number out of range either that or the nearest int32."""
        whole = x.code.const(0, I32, x.lanes)
        return whole.instruction(f"llvm.fptosi.sat.{whole.suffix}.{x.suffix}", x)

    def saturated_upper_halves(self, words: list[Val]) -> Val:
        """The upper 16 bits of each lane of four vectors, as one vector of u8."""
        return (joined(words) >> 16).max(0).min(255).to(U8)

    def gather(self, table: Ptr, indices: Val) -> Val:
        """The entries of a table of 256 that `indices` name."""
        found = indices.code.const(0, table.kind, indices.lanes)
        for lane in range(indices.lanes):
            found = found.with_lane(lane, table[indices.lane(lane)])
        return found

    def lookup(self, table: Val, indices: Val) -> Val:
        """The lanes of a register of floats that `indices` name, modulo the number of lanes."""
        found = table
        for index in range(table.lanes):
            found = found.with_lane(index, table.lane(indices.lane(index) & table.lanes - 1))
        return found


def _fields(packed: Val) -> list[Val]:
    """The first narrow integer of each 32-bit lane, the second, and so on."""
    words, bits = packed.bitcast(I32), packed.kind.bits
    return [
        words << 32 - bits - low >> 32 - bits if packed.kind.signed else words >> low & (1 << bits) - 1
        for low in range(0, 32, bits)
    ]


PORTABLE = Isa("portable", lanes=4, registers=16)
