"""x86 with AVX2, FMA and F16C. Its product of bytes adds pairs into int16, where full bytes saturate."""

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.vector import I8, I16, I32, U8, Kind, Val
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

    def truncate(self, x: Val) -> Val:
        return x.bitcast(I32).instruction("llvm.x86.avx.cvtt.ps2dq.256", x)

    def saturated_upper_halves(self, words: list[Val]) -> Val:
        a, b, c, d = (x >> 16 for x in words)
        halves = (a.bitcast(I16).instruction("llvm.x86.avx2.packssdw", *pair) for pair in ((a, b), (c, d)))
        packed = a.bitcast(U8).instruction("llvm.x86.avx2.packuswb", *halves)
        return packed.bitcast(I32).shuffle((0, 4, 1, 5, 2, 6, 3, 7)).bitcast(U8)  # It packs within 128 bits.

    def gather(self, table: Ptr, indices: Val) -> Val:
        """A shuffle searches 16 bytes, and gives 0 if the top bit is set. The next three bits choose a shuffle."""
        if table.kind.bits > 8 or indices.lanes < 32:
            return super().gather(table, indices)
        wanted = indices.to(U8).pinned()

        def search(first: int, index: Val) -> Val:
            entries = (table + first).load(16).shuffle([*range(16)] * 2)
            return entries.instruction("llvm.x86.avx2.pshuf.b", entries, index)

        def among(first: int, bit: int) -> Val:
            if bit < 4:
                return search(first, wanted) | search(first + 128, wanted ^ 128)
            upper = (wanted.bitcast(I16) << 7 - bit).bitcast(I8) < 0
            return upper.select(among(first + (1 << bit), bit - 1), among(first, bit - 1)).pinned()

        return among(0, 6)

    def lookup(self, table: Val, indices: Val) -> Val:
        return table.instruction("llvm.x86.avx2.permps", table, indices)


AVX2 = Avx2("avx2", lanes=8, registers=16)
