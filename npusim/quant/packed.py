"""Quantised values in their portable packed form, which is also how files store them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npusim.errors import NpusimError
from npusim.quant.format import Format


def pack(codes: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Packs the last axis. 4-bit codes go low nibble first, and a row is padded to a whole byte."""
    octets = np.ascontiguousarray(codes if codes.itemsize == 1 else codes.astype(np.uint8)).view(np.uint8)
    if bits == 8:
        return octets
    if octets.shape[-1] % 2:
        octets = np.concatenate([octets, np.zeros_like(octets[..., :1])], axis=-1)
    pairs = octets.view("<u2")
    return np.asarray(pairs & 0x0F | pairs >> 4 & 0xF0, np.uint8)


def unpack(packed: NDArray[np.uint8], bits: int, signed: bool, length: int) -> NDArray[Any]:
    """The first `length` codes of each packed row, lowest bits first, as int8 or uint8."""
    dtype = np.int8 if signed else np.uint8
    if bits == 8:
        return packed.view(dtype)[..., :length]
    if bits != 4:  # as other tools pack them: with no gaps, even across bytes
        stream = np.unpackbits(packed, axis=-1, count=length * bits, bitorder="little")
        codes = np.packbits(stream.reshape(*packed.shape[:-1], length, bits), axis=-1, bitorder="little")[
            ..., 0
        ]
        return (codes << 8 - bits).view(dtype) >> 8 - bits
    # Each code goes to the top of a byte, so that the shift back extends its sign.
    pairs = np.stack([packed << 4, packed], axis=-1).view(dtype) >> 4
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])[..., :length]


@dataclass(frozen=True, eq=False)
class Quantised:
    """A tensor in a groupwise format. Zero points are packed like codes; offsets are stored like scales."""

    format: Format
    length: int
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    zeros: NDArray[Any] | None = None

    @classmethod
    def from_codes(
        cls, format: Format, codes: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any] | None = None
    ) -> "Quantised":
        """Packs codes and zero points that are given one to an element."""
        slot, floats = format.encoding.slot, format.scale_dtype
        if zeros is not None:
            zeros = pack(zeros, slot) if format.zero == "point" else zeros.astype(floats)
        return cls(format, codes.shape[-1], pack(codes, slot), scales.astype(floats, order="C"), zeros)

    @classmethod
    def concatenate(cls, parts: Sequence["Quantised"], axis: int = 0) -> "Quantised":
        """Joins tensors of one format along an axis other than the last."""
        arrays = (np.concatenate(same, axis) for same in zip(*(part.arrays for part in parts)))
        return cls(parts[0].format, parts[0].length, *arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.length)

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return (self.codes, self.scales) if self.zeros is None else (self.codes, self.scales, self.zeros)

    def unpacked_codes(self) -> NDArray[Any]:
        return unpack(self.codes, self.format.encoding.slot, self.format.signed, self.length)

    def levels(self) -> NDArray[Any]:
        """What each code stands for, before its zero and its scale."""
        row, codes = self.format.encoding, self.unpacked_codes()
        return codes if row.affine else row.levels[codes]

    def unpacked_zeros(self) -> NDArray[Any] | None:
        """One zero point or offset for each group."""
        if self.zeros is None or self.format.zero == "offset":
            return self.zeros
        return unpack(self.zeros, self.format.encoding.slot, self.format.signed, self.scales.shape[-1])

    def spread(self, per_group: NDArray[Any]) -> NDArray[np.float64]:
        """A number for each group, repeated for each of its values."""
        size = self.format.group_size(self.length)
        return np.repeat(per_group.astype(np.float64), size, axis=-1)[..., : self.length]

    def dequantise(self) -> NDArray[np.float64]:
        codes, scales, zeros = self.levels(), self.spread(self.scales), self.unpacked_zeros()
        if zeros is None:
            return np.asarray(codes * scales)
        zeros = self.spread(zeros)
        return np.asarray((codes - zeros) * scales if self.format.zero == "point" else codes * scales + zeros)

    def __getitem__(self, box: tuple[Any, ...]) -> "Quantised":
        """Indexes the leading axes as NumPy does. The last axis takes a slice that starts a group."""
        leading = box[: self.codes.ndim - 1]
        rows = Quantised(self.format, self.length, *(array[leading] for array in self.arrays))
        if len(box) < self.codes.ndim:
            return rows
        return rows._columns(range(self.length)[box[-1]])

    def _columns(self, columns: range) -> "Quantised":
        if columns == range(self.length):
            return self
        size = self.format.group_size(self.length)
        if columns.step != 1 or (self.format.group and columns.start % size):
            raise NpusimError(f"a slice of {self.format} values must start at a group and have step 1")
        groups = slice(columns.start // size, -(-columns.stop // size))
        zeros = self.unpacked_zeros()
        return Quantised.from_codes(
            self.format,
            self.unpacked_codes()[..., columns.start : columns.stop],
            self.scales[..., groups],
            None if zeros is None else zeros[..., groups],
        )
