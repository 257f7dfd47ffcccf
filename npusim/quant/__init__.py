"""Groupwise formats: describe them, quantise to them, pack them and count their bytes."""

from npusim.quant.encodings import INT4, INT8, integer
from npusim.quant.format import Format
from npusim.quant.packed import Quantised, pack, unpack
from npusim.quant.quantisers import quantise
from npusim.quant.scheme import Scheme, parse_scheme

__all__ = [
    "INT4", "INT8", "Format", "Quantised", "Scheme", "integer", "pack", "parse_scheme", "quantise", "unpack",
]  # fmt: skip
