"""What a groupwise format is, and how many bytes it takes."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from npusim.errors import NpusimError

ScaleType = Literal["f16", "bf16", "f32"]
ZeroKind = Literal["none", "point", "offset"]

_SCALE_DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
}


@dataclass(frozen=True, slots=True)
class Format:
    """Integer codes that share a scale in groups along a tensor's last axis.

    A value is `code * scale`, `(code - point) * scale` or `code * scale + offset`, as `zero` says.
    `group` is None when a whole row is one group. The last group of a row may be shorter.
    """

    bits: int
    signed: bool = True
    group: int | None = None
    scale: ScaleType = "f16"
    zero: ZeroKind = "none"

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise NpusimError(f"codes have 4 or 8 bits, not {self.bits}")
        if self.group is not None and (self.group < 2 or self.group % 2):
            raise NpusimError(f"a group size is even and at least 2, not {self.group}")
        if self.scale not in _SCALE_DTYPES:
            raise NpusimError(f"scales are f16, bf16 or f32, not {self.scale}")
        if self.zero not in ("none", "point", "offset"):
            raise NpusimError(f'zero is "none", "point" or "offset", not "{self.zero}"')

    def __str__(self) -> str:
        group = f":g{self.group}" if self.group else ""
        return f"int{self.bits}{group}{'' if self.zero == 'none' else ':asym'}"

    @property
    def scale_dtype(self) -> np.dtype[Any]:
        return _SCALE_DTYPES[self.scale]

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code."""
        low = -(1 << self.bits - 1) if self.signed else 0
        return low, low + (1 << self.bits) - 1

    def group_size(self, length: int) -> int:
        """The number of values in a full group of a row of this length."""
        return max(1, min(self.group or length, length))

    def groups(self, length: int) -> int:
        return -(-length // self.group_size(length))

    def packed_bytes(self, count: int) -> int:
        """The bytes that a row of this many codes or zero points takes."""
        return (count * self.bits + 7) // 8

    def row_bytes(self, length: int) -> int:
        """The bytes of one row: its codes, its scales and its zero points or offsets."""
        groups = self.groups(length)
        scales = groups * self.scale_dtype.itemsize
        zeros = {"none": 0, "point": self.packed_bytes(groups), "offset": scales}[self.zero]
        return self.packed_bytes(length) + scales + zeros
