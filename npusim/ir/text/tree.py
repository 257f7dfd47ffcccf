"""What the parser makes of MLIR's generic syntax. An attribute is one of these, or a plain Python value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str


@dataclass(frozen=True, slots=True, repr=False)
class Opaque:
    """An attribute that means nothing to the parser, as most of other dialects do."""

    text: str

    def __repr__(self) -> str:
        return ascii(self.text[:60])


@dataclass(frozen=True, slots=True, repr=False)
class Type:
    """A tensor of `element`s, or else the type that `element` spells."""

    offset: int = field(compare=False)
    element: str
    is_tensor: bool = False
    shape: tuple[int, ...] | None = None  # None without a rank; -1 stands for `?`
    encoding: Any = field(default=None, hash=False)

    def __repr__(self) -> str:
        sizes = ["*"] if self.shape is None else [str(size) if size >= 0 else "?" for size in self.shape]
        element = ascii(self.element[:60])[1:-1]
        return f"tensor<{'x'.join([*sizes, element])}>" if self.is_tensor else element


@dataclass(frozen=True, slots=True, repr=False)
class Dense:
    """`dense<literal>`, or `dense_resource<literal>` with the file's `resources`."""

    literal: str
    type: Type
    resources: Mapping[str, Any] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"dense<...> : {self.type}"


class Location(NamedTuple):
    name: str | None = None
    sources: tuple[str, ...] | None = None

    @property
    def origins(self) -> tuple[str, ...]:
        return self.sources or ((self.name,) if self.name else ())


@dataclass(slots=True)
class Region:
    arguments: list[tuple[str, Type]] = field(default_factory=list)
    body: list["Statement"] = field(default_factory=list)


@dataclass(slots=True)
class Statement:
    """One operation as written. The results of `%0:2` are named `0` and `0#1`."""

    offset: int
    kind: str = ""
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    operand_types: list[Type] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    location: Location = field(default_factory=Location)

    @property
    def body(self) -> list["Statement"]:
        return self.regions[0].body if self.regions else []

    @property
    def own_attrs(self) -> dict[str, Any]:
        """Without those that MLIR lets any pass discard, whose names start with a dialect's, and its counts of
        optional operands."""
        return {
            name: attr
            for name, attr in self.attrs.items()
            if "." not in name and name not in ("operandSegmentSizes", "resultSegmentSizes")
        }
