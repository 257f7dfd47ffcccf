"""Dotted keys, read off the structs so that checks and the manual cannot drift from them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from npusim.target.spec import Target

STACK_TABLES = ("policy.", "ops.", "types.", "weights.")  # the tables in which stacks may differ


@dataclass(frozen=True)
class Key:
    """A key of a target file. Under a `table`, the file chooses the names."""

    name: str
    description: str
    required: bool
    default: Any
    type: inspect.Type

    @property
    def table(self) -> bool:
        return isinstance(self.type, inspect.DictType)

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that its value, or the name of an entry, is one of."""
        type = self.type.key_type if isinstance(self.type, inspect.DictType) else self.type
        type = type.types[0] if isinstance(type, inspect.UnionType) else type
        return tuple(map(str, type.values)) if isinstance(type, inspect.LiteralType) else ()


@cache
def target_keys() -> dict[str, Key]:
    """Every key, by its dotted name."""
    return {key.name: key for key in _keys(inspect.type_info(Target), "")}


def _keys(section: inspect.Type, prefix: str) -> Iterator[Key]:
    if isinstance(section, inspect.UnionType):  # an optional section
        section = section.types[0]
    assert isinstance(section, inspect.StructType)
    for field in section.fields:
        if isinstance(field.type, inspect.Metadata):
            description = (field.type.extra_json_schema or {})["description"]
            default = None if field.default is msgspec.NODEFAULT else msgspec.to_builtins(field.default)
            yield Key(prefix + field.name, description, field.required, default, field.type.type)
        else:
            yield from _keys(field.type, f"{prefix}{field.name}.")


def flatten(tables: Mapping[str, Any] | Target, prefix: str = "") -> dict[str, Any]:
    """Nested tables, or a whole target, as dotted keys."""
    if isinstance(tables, Target):
        return flatten(msgspec.to_builtins(tables))
    flat = {}
    for name, value in tables.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        elif value is not None:
            flat[prefix + name] = value
    return flat


def owner(name: str) -> Key | None:
    """The key that a dotted name sets: itself, or the table that it is an entry of."""
    keys = target_keys()
    if name in keys:
        return keys[name]
    table = name
    while table and table not in keys:
        table = table.rpartition(".")[0]
    return keys[table] if table and keys[table].table else None


def stack_names(stacks: Iterable[str]) -> list[str]:
    """The stacks that the entries of the table `stacks` belong to."""
    return list(dict.fromkeys(entry.partition(".")[0] for entry in stacks))


def unstacked(name: str) -> str:
    """The key that one under `stacks.NAME` stands for. Any other key is itself."""
    if not name.startswith("stacks.") or name.count(".") < 2:
        return name
    rest = name.split(".", 2)[2]
    return rest if f"{rest}.".startswith(STACK_TABLES) else f"stack.{rest}"


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Known dotted keys as nested tables."""
    tables: dict[str, Any] = {}
    for name, value in flat.items():
        key = owner(name)
        assert key is not None
        *path, last = key.name.split(".") + ([name[len(key.name) + 1 :]] if name != key.name else [])
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[last] = value
    return tables
