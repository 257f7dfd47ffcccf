"""The forms that kernels take, and which of them this host runs."""

import os
from dataclasses import dataclass, replace
from functools import cache

from npusim.errors import NpusimError
from npusim.kernels.isa import host


@dataclass(frozen=True)
class Isa:
    """What a kernel may assume when it lays out data and sizes its register tiles."""

    name: str
    lanes: int  # 32-bit lanes in one vector register
    registers: int
    native: bool  # whether x86 instructions are named, or spelt out in portable arithmetic


VNNI = Isa("vnni", lanes=16, registers=32, native=True)
AVX2 = Isa("avx2", lanes=8, registers=16, native=True)
PORTABLE = Isa("portable", lanes=4, registers=16, native=False)

_AVX2_FEATURES = {"avx2", "fma", "f16c"}
_NEEDS = {
    VNNI: _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"},
    AVX2: _AVX2_FEATURES,
    PORTABLE: set(),
}


@cache
def current_isa() -> Isa:
    """The best form for this CPU, or the one that `NPUSIM_ISA` names.

    A named form that the CPU lacks keeps its lanes, layouts and tiles, and only its special
    instructions are emulated. So any host can check that all forms give the same bits.
    """
    name = os.environ.get("NPUSIM_ISA")
    for isa, needs in _NEEDS.items():
        supported = needs <= host.features()
        if name == isa.name or (supported and not name):
            return isa if supported else replace(isa, native=False)
    raise NpusimError(f"NPUSIM_ISA is {name!r}; expected one of {', '.join(isa.name for isa in _NEEDS)}")
