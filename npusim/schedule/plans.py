"""The choices that fix a routine, and a user's pins on them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.ir import Op

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**44)]


class Cut(NamedTuple):
    dim: str
    step: int
    cores: int


class Plan(NamedTuple):
    loops: tuple[Cut, ...]
    """Outermost first. Dimensions that are not cut have none."""
    buffers: int


class Pin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Choices that the scheduler must keep to for an op. It makes those that are left out."""

    tile: dict[str, Positive] = {}
    """The size of a piece along some dimensions."""
    order: tuple[str, ...] = ()
    """The outermost loops, outermost first."""
    cores: dict[str, Positive] | None = None
    """Over how many cores each dimension is spread. An empty table means one core."""
    buffers: Annotated[int, msgspec.Meta(ge=1, le=4)] | None = None
    """Slots in each buffer: 2 is double buffering."""
    resident: bool | None = None
    """Whether the results stay on chip."""
    prefetch: bool | None = None
    """False keeps the weights from loading during the op before."""


FREE = Pin()
Pins = Mapping[str, Pin | Mapping[str, Any]]
"""By op name, source node name or a glob over either. The first match counts."""


def parse_pins(texts: Iterable[str]) -> dict[str, Pin]:
    """Pins from texts such as `fc1:m=64,k=256,order=n/m,cores.n=2,buffers=1,resident=false`."""
    pins = {}
    for text in texts:
        pattern, colon, choices = text.rpartition(":")
        fields: dict[str, Any] = {}
        for choice in choices.split(","):
            key, equals, value = (part.strip() for part in choice.partition("="))
            if not (colon and equals):
                raise NpusimError(f"--pin {text}: expected OP:key=value,..., such as fc1:m=64,buffers=2")
            if key == "order":
                fields[key] = value.split("/")
            elif key == "cores":
                if value != "1":
                    raise NpusimError(f"--pin {text}: name the dimension to spread, as in cores.n={value}")
                fields[key] = {}
            elif key in ("buffers", "resident", "prefetch"):
                fields[key] = value
            elif key.startswith("cores."):
                fields.setdefault("cores", {})[key.removeprefix("cores.")] = value
            else:
                fields.setdefault("tile", {})[key] = value
        pins[pattern] = _checked(pattern, fields)
    return pins


def match_pins(pins: Pins, ops: Iterable[Op], strict: bool = True) -> dict[Op, Pin]:
    """The pin of each op that has one. If `strict`, every pin must match."""
    matched: dict[Op, Pin] = {}
    names = {op: (op.name, *op.sources) for op in ops} if pins else {}
    for pattern, pin in pins.items():
        pin = _checked(pattern, pin)
        found = [op for op in names if any(x == pattern or fnmatchcase(x, pattern) for x in names[op])]
        if strict and not found:
            known = [op.name for op in names]
            raise NpusimError(f"the pin '{pattern}' matches no op; {suggest(pattern, known[:1000])}")
        matched = dict.fromkeys(found, pin) | matched
    return matched


def _checked(pattern: str, pin: Pin | Mapping[str, Any]) -> Pin:
    try:
        return msgspec.convert(msgspec.to_builtins(pin), Pin, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        fields = ", ".join(Pin.__struct_fields__)
        raise NpusimError(f"the pin '{pattern}' is wrong: {error}. A pin has {fields}") from None
