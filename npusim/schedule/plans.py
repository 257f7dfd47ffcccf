"""The choices that fix a routine, and a user's pins on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.ir import Op

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**44)]


class Tiled(NamedTuple):
    dim: str
    step: int
    cores: int


class LoopNest(NamedTuple):
    loops: tuple[Tiled, ...]
    """Outermost first. Dimensions that are not cut have none."""
    buffers: int


class Pin(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """Choices that the scheduler must keep to for an op. It makes those that are left out."""

    tile: dict[str, Positive] = {}
    """The size of a tile along some dimensions."""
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

    @property
    def dims(self) -> set[str]:
        return {*self.tile, *self.order, *(self.cores or ())}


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


def match_pins(pins: Pins, ops: Sequence[Op], dims_of: Callable[[Op], Iterable[str]]) -> dict[Op, Pin]:
    """The pin of each op that has one. Of several ops with a name, it is for those that have its dimensions."""
    matched: dict[Op, Pin] = {}
    for pattern, given in pins.items():
        pin, found = _checked(pattern, given), _named(pattern, ops)
        suited = [op for op in found if pin.dims.issubset(dims_of(op))]
        matched = dict.fromkeys(suited or found, pin) | matched
    return matched


def require_matches(pins: Pins, ops: Sequence[Op]) -> None:
    for pattern in pins:
        if not _named(pattern, ops):
            raise NpusimError(
                f"the pin '{pattern}' matches no op; {suggest(pattern, [op.name for op in ops[:1000]])}"
            )


def _named(pattern: str, ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if any(x == pattern or fnmatchcase(x, pattern) for x in (op.name, *op.sources))]


def _checked(pattern: str, pin: Pin | Mapping[str, Any]) -> Pin:
    try:
        return msgspec.convert(msgspec.to_builtins(pin), Pin, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        fields = ", ".join(Pin.__struct_fields__)
        raise NpusimError(f"the pin '{pattern}' is wrong: {error}. A pin has {fields}") from None
