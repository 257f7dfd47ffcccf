"""The encodings of quantised values. Each is one row, which everything else in npusim asks."""

from dataclasses import dataclass
from typing import Literal

from npusim.errors import NpusimError, suggest


@dataclass(frozen=True, slots=True)
class Encoding:
    name: str
    bits: int
    decoding: Literal["affine"]
    """How a code becomes the number that its group's scale multiplies."""
    compute: Literal["i8"]
    """The narrowest operand type of a matrix engine that holds those numbers."""

    @property
    def slot(self) -> int:
        """The bits that a code takes in the host's arrays and in weight files: half a byte, or a whole one."""
        return 4 if self.bits <= 4 else 8


INT4, INT8 = Encoding("int4", 4, "affine", "i8"), Encoding("int8", 8, "affine", "i8")
ENCODINGS = {row.name: row for row in (INT4, INT8)}


def integer(bits: int) -> Encoding:
    if f"int{bits}" not in ENCODINGS:
        raise NpusimError(f"there are no integer codes of {bits} bits; {suggest('', ENCODINGS)}")
    return ENCODINGS[f"int{bits}"]
