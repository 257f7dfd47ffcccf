"""64-bit Arm with the dot-product extension, whose products of bytes take two operands of one signedness."""

from npusim.kernels.codegen.vector import I8, Val
from npusim.kernels.isa.portable import Isa


class Neon(Isa):
    features = frozenset({"dotprod"})
    converts_f16 = True
    register_class = "w"
    spin_hint = "isb"

    def dot(self, total: Val, x: Val, y: Val) -> Val:
        if x.kind == y.kind:
            return total.instruction(
                f"llvm.aarch64.neon.{'s' if x.kind.signed else 'u'}dot.v4i32.v16i8", total, x, y
            )
        signed, unsigned = (x, y) if x.kind.signed else (y, x)
        # An unsigned byte is the signed one with its top bit flipped, plus 128.
        flipped = self.dot(total, signed, unsigned.bitcast(I8) ^ -128)
        return flipped - self.dot(total.like(0), signed, signed.like(-128))


NEON = Neon("neon", lanes=4, registers=32, mixed_signs=False)
