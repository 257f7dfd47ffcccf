"""How dtypes, strings and numbers are written. The printer and the parser both follow it."""

import math
import re
import struct

from npusim.ir.types import BOOL, U4, U8, U16, DType

VERSION = 1

DTYPE_NAMES = {dtype: str(dtype) for dtype in DType} | {U4: "ui4", U8: "ui8", U16: "ui16", BOOL: "i1"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_UNSAFE = re.compile(rb"[^ !#-\[\]-~]")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_NAMED = {b"n": b"\n", b"t": b"\t"}


def quote(text: str) -> str:
    """An MLIR string. All but printable ASCII is escaped, so a name cannot disturb a terminal."""
    return (
        '"' + _UNSAFE.sub(lambda match: b"\\%02X" % match[0][0], text.encode(errors="replace")).decode() + '"'
    )


def unquote(token: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 16)]) if len(match[1]) == 2 else _NAMED.get(match[1], match[1])

    return _ESCAPE.sub(byte, token[1:-1].encode(errors="replace")).decode(errors="replace")


def spell_float(number: float) -> str:
    """MLIR wants a point in every float, and has only hexadecimal for inf and NaN."""
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()} : f64"
    digits, mark, exponent = repr(number).partition("e")
    return digits + ("" if "." in digits else ".0") + mark + exponent
