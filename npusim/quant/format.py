"""What a groupwise format is, and how many bytes it takes."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

from npusim.errors import NpusimError
from npusim.quant.encodings import Encoding

ScaleType = Literal["f16", "bf16", "f32"]
ZeroKind = Literal["none", "point", "offset"]
ZEROS = get_args(ZeroKind)

_SCALE_DTYPES: dict[str, type[np.generic]] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
}


@dataclass(frozen=True, slots=True)
class Format:
    """Codes that share a scale in groups along a tensor's last axis.

    A value is `code * scale`, `(code - point) * scale` or `code * scale + offset`, as `zero` says.
    The codes of a table or a float are unsigned, stand for their levels, and have no zero.
    An encoding that fixes its scales fills in the other fields.
    `group` is None when a whole row is one group. The last group of a row may be shorter.
    """

    encoding: Encoding
    signed: bool = True
    group: int | None = None
    scale: ScaleType = "f16"
    zero: ZeroKind = "none"

    def __post_init__(self) -> None:
        if self.group is not None and (self.group < 2 or self.group % 2):
            raise NpusimError(f"a group size is even and at least 2, not {self.group}")
        for field, choices in (("scale", _SCALE_DTYPES), ("zero", ZEROS)):
            if (given := getattr(self, field)) not in choices:
                raise NpusimError(f"{field} is one of {', '.join(choices)}, not {given}")
        row, fixed = self.encoding, self.encoding.scales
        zero = "offset" if fixed and fixed.offsets else "none"
        if (fixed or not row.affine) and self.zero not in ("none", zero):
            raise NpusimError(f"{row.name} has no zero point, and only its own offsets")
        if fixed and self.group not in (None, fixed.group):
            raise NpusimError(f"{row.name} always has groups of {fixed.group}; leave the size out")
        if fixed:
            facts = {"signed": not fixed.offsets, "group": fixed.group, "scale": fixed.held, "zero": zero}
            for field, value in facts.items():
                object.__setattr__(self, field, value)
        if not row.affine:
            object.__setattr__(self, "signed", False)

    def __str__(self) -> str:
        options = f"{f':g{self.group}' if self.group else ''}{'' if self.zero == 'none' else ':asym'}"
        return self.encoding.name + ("" if self.encoding.scales else options)

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def scale_dtype(self) -> np.dtype[Any]:
        return np.dtype(_SCALE_DTYPES[self.scale])

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code."""
        low = -(1 << self.bits - 1) if self.signed else 0
        return low, low + (1 << self.bits) - 1

    @property
    def level_range(self) -> tuple[float, float]:
        return self.code_range if self.encoding.affine else self.encoding.range

    def group_size(self, length: int) -> int:
        """The number of values in a full group of a row of this length."""
        return max(1, min(self.group or length, length))

    def groups(self, length: int) -> int:
        return -(-length // self.group_size(length))

    def packed_bytes(self, count: int) -> int:
        """The bytes that a row of this many codes or zero points takes on the host."""
        return (count * self.encoding.slot + 7) // 8

    def row_bytes(self, length: int) -> int:
        """The bytes of one row on a target: its codes, its scales and its zero points or offsets."""
        groups, scale = self.groups(length), 8 * self.scale_dtype.itemsize
        zero = {"none": 0, "point": self.bits, "offset": scale}[self.zero]
        bits = self.encoding.scales.row_bits(length) if self.encoding.scales else groups * (scale + zero)
        return (length * self.bits + 7) // 8 + (bits + 7) // 8

    @property
    def tensor_scaled(self) -> bool:
        """Whether one more f32 scales the whole tensor."""
        return self.encoding.scales is not None and self.encoding.scales.kind == "tensor"
