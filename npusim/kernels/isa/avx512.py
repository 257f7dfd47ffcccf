"""x86 with AVX-512 and its VNNI dot products."""

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.vector import I16, U8, Kind, Val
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
