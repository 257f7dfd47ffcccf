"""x86 with AVX-512 and its VNNI dot products."""

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.vector import I16, I32, I64, U8, Kind, Val
from npusim.kernels.isa import host
from npusim.kernels.isa.avx2 import Avx2
from npusim.kernels.isa.portable import Isa


class Vnni(Isa):
    features = Avx2.features | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
    converts_f16 = True
    register_class = "v"
    spin_hint = "pause"

    def has_masks(self, kind: Kind) -> bool:
        return True

    def dot(self, total: Val, x: Val, y: Val) -> Val:
        if x.kind == I16:
            return total.instruction("llvm.x86.avx512.vpdpwssd.512", total, x, y)
        return total.instruction(
            "llvm.x86.avx512.vpdpbusd.512", total, *((y, x) if x.kind.signed else (x, y))
        )

    def truncate(self, x: Val) -> Val:
        whole, every, as_usual = x.bitcast(I32), x.code.const(-1, I16), x.code.const(4, I32)
        return whole.instruction("llvm.x86.avx512.mask.cvttps2dq.512", x, whole, every, as_usual)

    def saturated_upper_halves(self, words: list[Val]) -> Val:
        a, b, c, d = (x.bitcast(I16) for x in words)
        halves = (x.shuffle(range(1, 64, 2), y).pinned() for x, y in ((a, b), (c, d)))
        packed = a.bitcast(U8).instruction("llvm.x86.avx512.packuswb.512", *halves)
        return packed.bitcast(I64).shuffle((0, 2, 4, 6, 1, 3, 5, 7)).bitcast(U8)  # It packs within 128 bits.

    def gather(self, table: Ptr, indices: Val) -> Val:
        """Bytes fit four registers, which two of VBMI's permutes search."""
        if table.kind.bits > 8 or "avx512vbmi" not in host.features():
            return super().gather(table, indices)
        wanted = indices.to(U8).shuffle(lane % indices.lanes for lane in range(64))
        parts = [(table + first).load(64) for first in range(0, 256, 64)]
        low, high = (
            first.instruction("llvm.x86.avx512.vpermi2var.qi.512", first, wanted, second)
            for first, second in (parts[:2], parts[2:])
        )
        return (wanted < 128).select(low, high).shuffle(range(indices.lanes))

    def lookup(self, table: Val, indices: Val) -> Val:
        return table.instruction("llvm.x86.avx512.permvar.sf.512", table, indices)


VNNI = Vnni("vnni", lanes=16, registers=32)
