"""The encodings of quantised values. Each is one row, which everything else in npusim asks."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.errors import NpusimError, suggest

BLOCK = 256  # values in a super-block of GGUF's K-quants

Compute = Literal["i8", "f8", "f16"]


@dataclass(frozen=True)
class Scales:
    """Groups and scales that an encoding fixes. The host holds the number that both levels of a scale multiply to."""

    kind: Literal["power", "tensor", "block"]
    """A power of two; an fp8 number times an f32 for the whole tensor; or an integer times an f16 for each `BLOCK`."""
    group: int
    bits: int
    offsets: bool = False
    """Whether codes are unsigned, and each group has an offset that is stored like its scale."""

    @property
    def held(self) -> Literal["bf16", "f32"]:
        return "bf16" if self.kind == "power" else "f32"

    def row_bits(self, length: int) -> int:
        blocks = -(-length // BLOCK) if self.kind == "block" else 0
        return (-(-length // self.group) * self.bits + blocks * 16) * (1 + self.offsets)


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
    scales: Scales | None = None
    """None leaves the groups and the type of the scales to the format."""

    def __post_init__(self) -> None:
        if self.decoding == "table" and not len(self.table) == 1 << self.bits <= 16:
            raise NpusimError(f"the table {self.name} needs a level for each code, and at most 4 bits")
        # Kernels read a wider float as the leading bits of an f16.
        if self.dtype and (
            self.bits > 8 or ml_dtypes.finfo(self.dtype).nexp > 5 or self.levels[1 << self.bits - 1]
        ):
            raise NpusimError(
                f"the float {self.name} needs a signed zero, and at most 8 bits with 5 of exponent"
            )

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


def affine(name: str, bits: int, scales: Scales | None = None) -> Encoding:
    return Encoding(name, bits, "affine", "i8", scales=scales)


def table(name: str, levels: tuple[float, ...], compute: Compute) -> Encoding:
    return Encoding(name, len(levels).bit_length() - 1, "table", compute, table=levels)


def minifloat(name: str, dtype: Any, compute: Compute, scales: Scales | None = None) -> Encoding:
    return Encoding(name, ml_dtypes.finfo(dtype).bits, "float", compute, dtype=dtype, scales=scales)


# NormalFloat, from the QLoRA paper: quantiles of a normal distribution, with an exact zero.
_NORMAL_FLOAT = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_MX = Scales("power", 32, 8)

_ROWS = (
    *(affine(f"int{bits}", bits) for bits in (2, 3, 4, 5, 6, 8)),
    table("nf4", _NORMAL_FLOAT, "f16"),
    minifloat("fp4", ml_dtypes.float4_e2m1fn, "f8"),
    minifloat("fp8", ml_dtypes.float8_e4m3fn, "f8"),
    minifloat("fp8_e5m2", ml_dtypes.float8_e5m2, "f8"),
    minifloat("mxfp4", ml_dtypes.float4_e2m1fn, "f8", _MX),
    minifloat("mxfp8", ml_dtypes.float8_e4m3fn, "f8", _MX),
    minifloat("nvfp4", ml_dtypes.float4_e2m1fn, "f8", Scales("tensor", 16, 8)),
    # GGUF's own. Its Q4_0, Q5_1, Q8_0 and so on are integers in groups of 32.
    table("iq4_nl", _IQ4, "i8"),
    affine("q2_k", 2, Scales("block", 16, 4, offsets=True)),
    affine("q3_k", 3, Scales("block", 16, 6)),
    affine("q4_k", 4, Scales("block", 32, 6, offsets=True)),
    affine("q5_k", 5, Scales("block", 32, 6, offsets=True)),
    affine("q6_k", 6, Scales("block", 16, 8)),
)
ENCODINGS = {row.name: row for row in _ROWS}
INT4, INT8 = ENCODINGS["int4"], ENCODINGS["int8"]


def encoding(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise NpusimError(f"there is no encoding '{name}'; {suggest(name, ENCODINGS)}")
    return ENCODINGS[name]


def integer(bits: int) -> Encoding:
    return encoding(f"int{bits}")
