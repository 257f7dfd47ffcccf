"""The spelling of a weight format and its quantiser, such as `int4:g128:asym`."""

import re
from dataclasses import dataclass

from npusim.errors import NpusimError
from npusim.quant.encodings import ENCODINGS, INT4, INT8
from npusim.quant.format import Format, ScaleType, ZeroKind

_OPTIONS = re.compile(r"(:g(?P<group>\d{1,9}))?(?P<asym>:asym)?(:(?P<quantiser>ipex))?")


@dataclass(frozen=True, slots=True)
class Scheme:
    format: Format
    quantiser: str = "default"

    def __str__(self) -> str:
        return str(self.format) + ("" if self.quantiser == "default" else f":{self.quantiser}")


def parse_scheme(text: str, scale: ScaleType = "f16") -> Scheme:
    head, *options = text.strip().lower().split(":")
    options.sort(key=lambda option: (not option.startswith("g"), option))
    parts = _OPTIONS.fullmatch(":".join(["", *options]))
    if not parts or head not in ENCODINGS:
        raise NpusimError(
            f"'{text}' is not a weight format: write one of {', '.join(ENCODINGS)}, "
            "then any of :g<size>, :asym and :ipex, as in int4:g128:asym"
        )
    row, quantiser = ENCODINGS[head], parts["quantiser"] or "default"
    if quantiser == "ipex" and row not in (INT4, INT8):
        raise NpusimError(f"'{text}': ipex makes only int4 and int8")
    zero: ZeroKind = "none"
    if parts["asym"]:
        zero = "offset" if quantiser == "ipex" else "point"
    if zero == "offset" and row == INT8:
        raise NpusimError(f"'{text}': ipex has no asymmetric int8; use int8:ipex or int8:asym")
    group = int(parts["group"]) if parts["group"] else None
    return Scheme(Format(row, zero != "point", group, scale, zero), quantiser)
