"""The spelling of a weight format and its quantiser, such as `int4:g128:asym`."""

import re
from dataclasses import dataclass

from npusim.errors import NpusimError
from npusim.quant.format import Format, ScaleType, ZeroKind

_GRAMMAR = re.compile(r"int(?P<bits>[48])(:g(?P<group>\d{1,9}))?(?P<asym>:asym)?(:(?P<quantiser>ipex))?")


@dataclass(frozen=True, slots=True)
class Scheme:
    format: Format
    quantiser: str = "default"

    def __str__(self) -> str:
        return str(self.format) + ("" if self.quantiser == "default" else f":{self.quantiser}")


def parse_scheme(text: str, scale: ScaleType = "f16") -> Scheme:
    head, *options = text.strip().lower().split(":")
    options.sort(key=lambda option: (not option.startswith("g"), option))
    parts = _GRAMMAR.fullmatch(":".join([head, *options]))
    if not parts:
        raise NpusimError(
            f"'{text}' is not a weight format: write int4 or int8, "
            "then any of :g<size>, :asym and :ipex, as in int4:g128:asym"
        )
    bits, quantiser = int(parts["bits"]), parts["quantiser"] or "default"
    zero: ZeroKind = "none"
    if parts["asym"]:
        zero = "offset" if quantiser == "ipex" else "point"
    if zero == "offset" and bits == 8:
        raise NpusimError(f"'{text}': ipex has no asymmetric int8; use int8:ipex or int8:asym")
    group = int(parts["group"]) if parts["group"] else None
    return Scheme(Format(bits, zero != "point", group, scale, zero), quantiser)
