"""Codes to floats. A decoder serves a kind of encoding, and learns the particular one when it runs."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple, ParamSpec

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.jit import Kernel, variants
from npusim.kernels.codegen.vector import F16, F32, I32, U16, Val
from npusim.kernels.isa.portable import Isa
from npusim.quant import Format
from npusim.quant.encodings import Encoding
from npusim.quant.format import ZEROS

P = ParamSpec("P")

_TABLE = 16  # levels

# An affine code's decoder is named for its kind of zero. The others read codes in slots of one width.
_SLOTS = {**dict.fromkeys(ZEROS, (4, 8)), "table": (4,), "float": (8,)}


def decoder_name(format: Format) -> str:
    return format.zero if format.encoding.affine else "table" if format.encoding.slot == 4 else "float"


def decoder_variants(**choices: Sequence[Hashable]) -> Callable[[Callable[P, Kernel]], Callable[P, Kernel]]:
    """`variants` for a kernel whose first choices are the `bits` of a slot and a `decoder`."""
    return variants(
        lambda bits, decoder, **_: bits in _SLOTS[decoder], bits=(4, 8), decoder=[*_SLOTS], **choices
    )


@cache
def decoder_constants(encoding: Encoding) -> NDArray[np.float32]:
    """They are kept for good, since plans hold their address."""
    if encoding.affine:
        return np.zeros(0, np.float32)
    if encoding.slot == 4:
        return np.resize(encoding.levels, _TABLE)
    info, bits = ml_dtypes.finfo(encoding.dtype), encoding.bits
    shifts = 32 - bits, 21 - info.nexp  # to the top of a lane, and then down to the places of an f16's fields
    mask = 0x8000 | ((1 << bits - 1) - 1) << 10 - info.nmant
    factor = 2.0 ** (14 + info.minexp)
    # A type without infinities spends its last code on NaN, which an f16 would take for one more step.
    last = (1 << bits - 1) - 1
    past = (
        2 * encoding.levels[last - 1] - encoding.levels[last - 2]
        if np.isnan(encoding.levels[last])
        else np.nan
    )
    return np.array([*shifts, mask, factor, past], np.float32)


class Decoder(NamedTuple):
    """Turns the unsigned codes of one group into the float32 values that they stand for."""

    bits: int
    name: str
    constants: Ptr
    scales: Val
    points: Val
    offsets: Val | None

    def __call__(self, codes: Val) -> Val:
        """Takes the code in the low bits of each lane."""
        decoders: dict[str, Callable[[Val], Val]] = {"table": self._looked_up, "float": self._float}
        levels = decoders.get(self.name, self._affine)(codes.to(I32))
        return levels * self.scales if self.offsets is None else levels.fma(self.scales, self.offsets)

    def _affine(self, codes: Val) -> Val:
        points = self.points.to(I32)
        if self.bits == 4 and codes.lanes == _TABLE:  # One lookup does for masking and converting.
            table = codes.code.vector(range(_TABLE), F32)
            lookup, zero = codes.code.isa.lookup, points.to(F32)
            return lookup(table - zero, codes) if points.lanes == 1 else lookup(table, codes) - zero
        return ((codes & (1 << self.bits) - 1) - points).to(F32)

    def _float(self, codes: Val) -> Val:
        """By way of f16, whose subnormals become float32 at full speed."""
        up, down, mask = (self.constants[index].to(I32) for index in range(3))
        levels = (codes << up >> down & mask).to(U16).bitcast(F16).to(F32) * self.constants[3]
        return abs(levels).eq(self.constants[4]).select(float("nan"), levels)

    def _looked_up(self, codes: Val, first: int = 0, count: int = _TABLE) -> Val:
        """A table that is longer than a register is halved by the code's highest bit."""
        isa = codes.code.isa
        if count == codes.lanes:
            table = (self.constants + first).load(count)
            return isa.lookup(table, codes) if count == isa.lanes else Isa.lookup(isa, table, codes)
        low, high = (self._looked_up(codes, start, count // 2) for start in (first, first + count // 2))
        return (codes & count // 2).ne(0).select(high, low)
