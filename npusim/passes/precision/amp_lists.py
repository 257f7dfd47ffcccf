"""The lists of mixed precision: the shipped ones, and a user's changes to them."""

import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.files import read_text
from npusim.ir import definitions

Colour = Literal["white", "gray", "black", "always_black"]
COLOURS: tuple[Colour, ...] = ("white", "gray", "black", "always_black")  # from the least cautious


class _Lists(msgspec.Struct, forbid_unknown_fields=True):
    white: list[str] = []
    gray: list[str] = []
    black: list[str] = []
    always_black: list[str] = []

    def colours(self, where: str, nodes: Collection[str]) -> dict[str, Colour]:
        """By kind of op or by node name."""
        found: dict[str, Colour] = {}
        for colour in COLOURS:
            for entry in getattr(self, colour):
                name = _resolve(entry, where, nodes)
                if found.setdefault(name, colour) != colour:
                    raise NpusimError(
                        f"{where}: '{entry}' is both {found[name]} and {colour}; keep it on one list"
                    )
        return found


class _File(_Lists, forbid_unknown_fields=True):
    inherit: bool = True
    fp16: _Lists = msgspec.field(default_factory=_Lists)
    bf16: _Lists = msgspec.field(default_factory=_Lists)


def _resolve(entry: str, where: str, nodes: Collection[str]) -> str:
    """A node's name as it is, or a kind, which may be spelled as in `LayerNorm` or `LayerNormalization`."""
    if entry in definitions():
        return entry
    word = entry.strip().lower().replace("_", "").replace("normalization", "norm")
    kinds = [kind for kind in definitions() if kind.replace("_", "") == word]
    if entry in nodes or kinds:
        return entry if entry in nodes else kinds[0]
    raise NpusimError(
        f"{where}: '{entry}' is neither a kind of op nor a node of the model; "
        + suggest(entry, [*definitions(), *get_close_matches(entry, nodes)])
    )


def _parse(lists: str | Path | Mapping[str, Any], where: str) -> _File:
    try:
        return msgspec.convert(
            lists if isinstance(lists, Mapping) else tomllib.loads(read_text(lists)), _File
        )
    except (tomllib.TOMLDecodeError, RecursionError, msgspec.ValidationError) as error:
        raise NpusimError(
            f'{where}: {error}. Expected TOML such as white = ["layer_norm"], with the keys '
            f"{', '.join(COLOURS)} and inherit, and the tables fp16 and bf16"
        ) from None


def _colours(file: _File, precision: str, where: str, nodes: Collection[str]) -> dict[str, Colour]:
    own = {"fp16": file.fp16.colours(where, nodes), "bf16": file.bf16.colours(where, nodes)}
    return file.colours(where, nodes) | own[precision]


@cache
def shipped_colours(precision: str) -> Mapping[str, Colour]:
    path = Path(__file__).with_suffix(".toml")
    return _colours(_parse(path, path.name), precision, path.name, ())


def load_colours(
    lists: str | Path | Mapping[str, Any] | None, precision: str, level: str, nodes: Collection[str]
) -> dict[str, Colour]:
    """The list that each kind or node is on, for "fp16" or "bf16". O2 ignores the shipped black list."""
    shipped = {name: c for name, c in shipped_colours(precision).items() if (level, c) != ("O2", "black")}
    if lists is None:
        return shipped
    where = "amp_lists" if isinstance(lists, Mapping) else str(lists)
    file = _parse(lists, where)
    if file == _File() and not isinstance(lists, Mapping):
        raise NpusimError(f"{where} moves nothing; add an entry, or write inherit = false for empty lists")
    return (shipped if file.inherit else {}) | _colours(file, precision, where, nodes)
