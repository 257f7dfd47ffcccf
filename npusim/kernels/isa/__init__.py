"""The instruction sets that kernels are compiled for, one to a module, and which of them this host runs."""

import os
from dataclasses import astuple
from functools import cache

from npusim.errors import NpusimError
from npusim.kernels.isa import host
from npusim.kernels.isa.avx2 import AVX2
from npusim.kernels.isa.avx512 import VNNI
from npusim.kernels.isa.neon import NEON
from npusim.kernels.isa.portable import PORTABLE, Isa

_BEST_FIRST = (VNNI, AVX2, NEON, PORTABLE)


@cache
def current_isa() -> Isa:
    """The best ISA for this CPU, or the one that `NPUSIM_ISA` names.

    A named ISA that the CPU lacks keeps its lanes, layouts and tiles, and gets the portable instructions.
    So any host can check that all give the same bits.
    """
    name = os.environ.get("NPUSIM_ISA")
    for isa in _BEST_FIRST:
        supported = isa.features <= host.features()
        if name == isa.name or (supported and not name):
            return isa if supported else Isa(*astuple(isa))
    raise NpusimError(f"NPUSIM_ISA is {name!r}; expected one of {', '.join(isa.name for isa in _BEST_FIRST)}")
