"""The encodings of quantised values. Each is one row, which everything else in npusim asks."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.errors import NpusimError, suggest

Compute = Literal["i8", "f16"]


@dataclass(frozen=True)
class Encoding:
    name: str
    bits: int
    decoding: Literal["affine", "table", "float"]
    """How a code becomes its *level*, which its group's scale multiplies. An affine code is its own level."""
    compute: Compute
    """The narrowest operand type of a matrix engine that holds the levels."""
    table: tuple[float, ...] = field(default=(), repr=False)
    """For a table: the level of each code."""
    dtype: Any = field(default=None, repr=False)
    """For a float: its type in ml_dtypes."""

    def __post_init__(self) -> None:
        if not self.affine and not len(self.levels) == 1 << self.bits <= 16:
            raise NpusimError(f"the encoding {self.name} needs a level for each code, and at most 4 bits")

    @property
    def affine(self) -> bool:
        return self.decoding == "affine"

    @property
    def slot(self) -> int:
        """The bits that a code takes in the host's arrays and in weight files: half a byte, or a whole one."""
        return 4 if self.bits <= 4 else 8

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        """The level of each code of a table or a float."""
        codes = np.arange(1 << self.bits, dtype=np.uint8)
        return np.asarray(codes.view(self.dtype) if self.dtype else self.table, np.float32)

    @cached_property
    def range(self) -> tuple[float, float]:
        """The least and the greatest finite level of a table or a float."""
        finite = self.levels[np.isfinite(self.levels)]
        return float(finite.min()), float(finite.max())

    @cached_property
    def steps(self) -> NDArray[np.float32]:
        """For each code of a table or a float, the distance to the further of the two neighbouring levels."""
        rising = np.unique(np.clip(np.nan_to_num(self.levels), *self.range))
        gaps = np.pad(np.diff(rising), 1)
        return np.asarray(np.maximum(gaps[:-1], gaps[1:])[np.searchsorted(rising[:-1], self.levels)])

    def nearest(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """The code of the nearest level. A float's ties round to even, and it saturates."""
        if self.dtype:
            return np.asarray(np.clip(values, *self.range).astype(self.dtype).view(np.uint8))
        order = np.argsort(self.levels).astype(np.uint8)
        rising = self.levels[order]
        return np.asarray(order[np.searchsorted((rising[:-1] + rising[1:]) / 2, values)])


def table(name: str, levels: tuple[float, ...], compute: Compute) -> Encoding:
    return Encoding(name, len(levels).bit_length() - 1, "table", compute, table=levels)


def minifloat(name: str, dtype: Any, compute: Compute) -> Encoding:
    return Encoding(name, ml_dtypes.finfo(dtype).bits, "float", compute, dtype=dtype)


# NormalFloat, from the QLoRA paper: quantiles of a normal distribution, with an exact zero.
_NORMAL_FLOAT = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

INT4, INT8 = Encoding("int4", 4, "affine", "i8"), Encoding("int8", 8, "affine", "i8")
_ROWS = (
    INT4,
    INT8,
    table("nf4", _NORMAL_FLOAT, "f16"),
)
ENCODINGS = {row.name: row for row in _ROWS}


def encoding(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise NpusimError(f"there is no encoding '{name}'; {suggest(name, ENCODINGS)}")
    return ENCODINGS[name]


def integer(bits: int) -> Encoding:
    return encoding(f"int{bits}")
