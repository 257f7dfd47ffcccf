"""Groupwise formats: describe them, quantise to them, pack them and count their bytes."""

from npusim.quant.format import Format
from npusim.quant.packed import Quantised, pack, unpack
from npusim.quant.quantisers import QUANTISERS, quantise
from npusim.quant.scheme import Scheme, parse_scheme

__all__ = ["QUANTISERS", "Format", "Quantised", "Scheme", "pack", "parse_scheme", "quantise", "unpack"]
