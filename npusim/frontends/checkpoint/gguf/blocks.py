"""GGUF's blocks, taken apart into codes and scales. No number changes."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from npusim.frontends.checkpoint.stored import Stored
from npusim.ir import Array, Box, Data
from npusim.ir.recipes import as_slices
from npusim.quant import Format, Quantised, integer
from npusim.quant.encodings import encoding

Parts = tuple[Array, Array, Array | None]  # each block's codes, scales and offsets


def _fields(octets: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds that many neighbours in its lowest bits, the next ones above them, and so on."""
    runs = octets.reshape(len(octets), octets.shape[1] // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return np.asarray(fields.reshape(len(octets), octets.shape[1] * 8 // bits))


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _nibbles(blocks: Array) -> Array:
    return _fields(blocks[:, -16:], 4, 16)


def _five_bits(blocks: Array) -> Array:
    return np.asarray(_nibbles(blocks) | _fields(blocks[:, -20:-16], 1, 1) << 4)


def _q2_k(blocks: Array) -> Parts:
    steps = blocks[:, :16]
    return (
        _fields(blocks[:, 16:80], 2, 32),
        _half(blocks, 80) * (steps & 15),
        -_half(blocks, 82) * (steps >> 4),
    )


def _q3_k(blocks: Array) -> Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes - 4, _half(blocks, 108) * (steps.view(np.int8) - 32), None


def _q4_k(blocks: Array) -> Parts:
    """Of the eight scales and the eight offsets, four have a byte each, and lend its top to the other four."""
    own, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    first, second = own & 63, rest | own >> 6 << 4
    scales, offsets = (np.hstack([first[:, at : at + 4], second[:, at : at + 4]]) for at in (0, 4))
    return _fields(blocks[:, -128:], 4, 32), _half(blocks, 0) * scales, -_half(blocks, 2) * offsets


def _q5_k(blocks: Array) -> Parts:
    codes, scales, offsets = _q4_k(blocks)
    return codes | _fields(blocks[:, 16:48], 1, 32) << 4, scales, offsets


def _q6_k(blocks: Array) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _mxfp4(blocks: Array) -> Parts:
    return _nibbles(blocks), blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32), None


BLOCK_TYPES: dict[str, tuple[Format, Callable[[Array], Parts]]] = {
    "Q4_0": (Format(integer(4), group=32), lambda x: (_nibbles(x) - 8, _half(x, 0), None)),
    "Q4_1": (Format(integer(4), False, 32, zero="offset"), lambda x: (_nibbles(x), _half(x, 0), _half(x, 2))),
    "Q5_0": (Format(integer(5), group=32), lambda x: (_five_bits(x) - 16, _half(x, 0), None)),
    "Q5_1": (
        Format(integer(5), False, 32, zero="offset"),
        lambda x: (_five_bits(x), _half(x, 0), _half(x, 2)),
    ),
    "Q8_0": (Format(integer(8), group=32), lambda x: (x[:, 2:], _half(x, 0), None)),
    "Q2_K": (Format(encoding("q2_k")), _q2_k),
    "Q3_K": (Format(encoding("q3_k")), _q3_k),
    "Q4_K": (Format(encoding("q4_k")), _q4_k),
    "Q5_K": (Format(encoding("q5_k")), _q5_k),
    "Q6_K": (Format(encoding("q6_k")), _q6_k),
    "IQ4_NL": (Format(encoding("iq4_nl"), group=32), lambda x: (_nibbles(x), _half(x, 0), None)),
    "MXFP4": (Format(encoding("mxfp4")), _mxfp4),
}


@dataclass(frozen=True, kw_only=True)
class StoredBlocks(Stored):
    """A quantised tensor. `octets` has its bytes as `[..., blocks, bytes]`."""

    octets: Stored
    split: Callable[[Array], Parts]

    def fetch(self, box: Box) -> Data:
        blocks = self.octets.read(box[:-1])
        rows = blocks.shape[:-2]
        codes, scales, offsets = (
            None if part is None else part.reshape(*rows, blocks.shape[-2] * part.shape[1])
            for part in self.split(blocks.reshape(-1, blocks.shape[-1]))
        )
        assert codes is not None and scales is not None
        whole = Quantised.from_codes(self.type.format, codes, scales, offsets)
        return whole[(*[slice(None)] * len(rows), as_slices(box)[-1])]
