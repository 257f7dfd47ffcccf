"""x86 with AVX-512 and its VNNI dot products."""

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.vector import I16, I32, Kind, Val
from npusim.kernels.isa.avx2 import Avx2
from npusim.kernels.isa.portable import Isa


class Vnni(Isa):
    features = Avx2.features | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
    converts_f16 = True
    register_class = "v"

    def has_masks(self, kind: Kind) -> bool:
        return True

    def dot(self, total: Val, x: Val, y: Val) -> Val:
        if x.kind == I16:
            return total.instruction("llvm.x86.avx512.vpdpwssd.512", total, x, y)
        return total.instruction(
            "llvm.x86.avx512.vpdpbusd.512", total, *((y, x) if x.kind.signed else (x, y))
        )

    def gather(self, table: Ptr, indices: Val) -> Val:
        """Bytes fit four registers, which two permutes search."""
        if table.kind.bits > 8:
            return super().gather(table, indices)
        parts = [(table.cast(I32) + first).load(16) for first in range(0, 64, 16)]
        low, high = (
            indices.instruction("llvm.x86.avx512.vpermi2var.d.512", first, indices >> 2, second)
            for first, second in (parts[:2], parts[2:])
        )
        return ((indices < 128).select(low, high) >> (indices << 3 & 24)).to(table.kind)

    def lookup(self, table: Val, indices: Val) -> Val:
        return table.instruction("llvm.x86.avx512.permvar.sf.512", table, indices)


VNNI = Vnni("vnni", lanes=16, registers=32)
