"""What the tables of a target file are made of."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Float = Literal["f32", "f16", "bf16"]
Operand = Literal["f32", "f16", "bf16", "f8", "i8", "i16"]
Unit = Literal["matrix", "vector"]

Count = Annotated[int, Meta(ge=1, le=2**20)]
Size = Annotated[int, Meta(ge=0, le=2**60)]
Capacity = Annotated[int, Meta(ge=1, le=2**60)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Rate = Annotated[float, Meta(ge=1e-6)]  # `inf` is legal, and means that the work is free
Speed = Annotated[float, Meta(ge=1e-6, le=1e15)]
Share = Annotated[float, Meta(ge=1e-6, le=1)]

UNLIMITED = float("inf")


def doc(text: str) -> Meta:
    """Describe a key, for `npusim targets --keys` and the manual."""
    return Meta(description=text)


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a target file."""
