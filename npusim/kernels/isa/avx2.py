"""x86 with AVX2, FMA and F16C. Its product of bytes adds pairs into int16, where full bytes saturate."""

from npusim.kernels.codegen.vector import I16, I32, Kind, Val
from npusim.kernels.isa.portable import Isa


class Avx2(Isa):
    features = frozenset({"avx2", "fma", "f16c"})
    converts_f16 = True
    register_class = "v"
    spin_hint = "pause"
    multiplies_bytes = False
    nibble_sums = I16

    def has_masks(self, kind: Kind) -> bool:
        return kind.bits >= 32

    def dot(self, total: Val, x: Val, y: Val) -> Val:
        if total.kind == I32:
            return total + total.instruction("llvm.x86.avx2.pmadd.wd", x, y)
        return total + total.instruction("llvm.x86.avx2.pmadd.ub.sw", *((y, x) if x.kind.signed else (x, y)))

    def lookup(self, table: Val, indices: Val) -> Val:
        return table.instruction("llvm.x86.avx2.permps", table, indices)


AVX2 = Avx2("avx2", lanes=8, registers=16)
