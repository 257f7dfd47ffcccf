"""Reading target files: `extends`, overrides, and messages that name the key at fault."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.files import read_text, spell_name
from npusim.ir import DType, definitions
from npusim.limits import MAX_TARGET_BYTES
from npusim.target.keys import flatten, nest, owner, stack_names, target_keys, unstacked
from npusim.target.migration import RETIRED, implied, renamed
from npusim.target.scalesim import read_config
from npusim.target.spec import ALL, FORMAT, Target

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the files inside the package, and a checkout beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]i?)(?:b|b/s|hz)?", re.IGNORECASE)


def shipped_targets() -> dict[str, Path]:
    """The targets that come with npusim, by name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def load_target(
    target: str | Path | Target = "generic", overrides: Mapping[str, Any] | None = None
) -> Target:
    """A shipped target, a file or a loaded target, with dotted keys such as `dram.bytes` replaced."""
    if isinstance(target, Target):
        if not overrides:
            return target
        values, where = flatten(target), target.name
    else:
        path = _find(str(target), Path())
        values, where = _read(path, ()), str(target)
    if overrides:
        _apply(values, renamed(flatten(overrides), "--set"), "--set")
        values |= implied(values) if "types.missing" in overrides else {}
        where += " with its overrides"
    built = _build(values, where)
    for name in stack_names(built.stacks):
        stacked(built, name, f"{where}, under the stack {name}")
    return built


def stacked(target: Target, stack: str, where: str) -> Target:
    """A target with the keys of one of its stacks in their places, and without the others."""
    values, own = {}, {"stack.name": stack}
    for name, value in flatten(target).items():
        key = name.removeprefix("sources.")
        if key.startswith(f"stacks.{stack}."):
            own[name.removesuffix(key) + unstacked(key)] = value
        elif not key.startswith("stacks."):
            values[name] = value
    return _build(values | own, where)


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Overrides from `key=value` texts."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise NpusimError(f"--set {setting}: expected key=value, such as cores=4")
        overrides[key.strip()] = parse_value(text)
    return overrides


def parse_value(value: Any) -> Any:
    """Text as a TOML value, a quantity such as `2MiB`, or else a bare word. Numbers pass through."""
    if isinstance(value, str):
        try:
            value = tomllib.loads(f"value = {value}")["value"]
        except (RecursionError, ValueError):
            value = value.strip()
    return _number(value)


def _find(name: str, folder: Path) -> Path:
    shipped = shipped_targets()
    if name.lower() in shipped:
        return shipped[name.lower()]
    path = folder / name
    if path.is_file():
        return path
    if path.suffix or len(Path(name).parts) > 1:
        raise NpusimError(f"there is no target file {path}")
    raise NpusimError(f"unknown target '{name}'; {suggest(name, shipped)}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """A file's dotted keys, laid over those of the file that it extends."""
    if path.resolve() in children:
        raise NpusimError(f"{path} extends itself; remove one `extends` of the circle")
    if path.suffix.lower() == ".cfg":
        return {"name": spell_name(path.stem)} | read_config(path)
    try:
        own = flatten(tomllib.loads(read_text(path, MAX_TARGET_BYTES)))
    except (RecursionError, ValueError) as error:
        raise NpusimError(f"{path} cannot be read as TOML: {error}") from error
    version = own.pop("format", 1)
    if not isinstance(version, int) or version < 1:
        raise NpusimError(f"{path}: format = {version!r}; write format = {FORMAT}, without quotes")
    if version > FORMAT:
        raise NpusimError(
            f"{path} has format {version!r}, and this npusim reads format {FORMAT}; upgrade npusim"
        )
    values: dict[str, Any] = {}
    if (parent := own.pop("extends", None)) is not None:
        values = _read(_find(str(parent), path.parent), (*children, path.resolve()))
    if version == 1:
        own = renamed(own, str(path))
    elif old := [name for name in own if name in RETIRED]:
        raise NpusimError(f"{path}: format 2 has no {old[0]}; list what the chip has in {RETIRED[old[0]]}")
    _apply(values, {"name": spell_name(path.stem)} | own, str(path))
    return values | implied(values) if version == 1 else values


def _apply(values: dict[str, Any], changes: Mapping[str, Any], where: str) -> None:
    """Lay `changes` over `values`. A changed number loses the source that vouched for the old one,
    and holds under every stack."""
    for name in [name for name in values if name != unstacked(name) in changes]:
        del values[name]
        values.pop(f"sources.{name}", None)
    for name, value in changes.items():
        check_key(name, where)
        value = _number(value) if name not in ("name", "description") else value
        if values.get(name, value) != value and not name.startswith("sources."):
            marks = [mark for mark in values if f"sources.{name}.".startswith(mark + ".")]
            if marks and not any(mark in changes for mark in marks):
                values[f"sources.{name}"] = "assumed"
        values[name] = value


def check_key(name: str, where: str) -> None:
    """Refuse a dotted key that no target has, and name the nearest one."""
    keys = target_keys()
    vouched = name.removeprefix("sources.")
    described = unstacked(RETIRED.get(vouched, vouched))
    if vouched != name and any(key.startswith(described + ".") for key in keys):
        return  # the source of a whole table
    if described == name and name.startswith("stacks."):
        raise NpusimError(f"{where}: '{name}' is a table; set one key of it, as in {name}.serves")
    key = owner(described)
    if key is None:
        # A key under the wrong table is nearer to its own last word than to any dotted name.
        misplaced = [known for known in keys if known.split(".")[-1] == described.lower().split(".")[-1]]
        nearest = get_close_matches(described.lower(), keys, n=1, cutoff=0.8) or misplaced
        nearest = nearest or get_close_matches(described.lower(), keys, n=1, cutoff=0.5)
        hint = f"did you mean '{nearest[0]}'?" if nearest else "`npusim targets --keys` lists them all"
        raise NpusimError(f"{where}: unknown key '{name}'; {hint}")
    if key.table and name == key.name:
        raise NpusimError(f"{where}: '{name}' is a table; set one entry of it, as in {name}.NAME")


def _number(value: Any) -> Any:
    """Quantities such as "2MiB" and "51.2 GB/s" as numbers, and NumPy's numbers as Python's."""
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value)):
        return float(match[1]) * _UNITS[match[2].lower()]
    return value.item() if hasattr(value, "item") else value


def _build(values: dict[str, Any], where: str) -> Target:
    keys = target_keys()
    if absent := [name for name, key in keys.items() if key.required and name not in values]:
        raise NpusimError(f'{where} lacks {", ".join(absent)}; state them, or add extends = "generic"')
    try:
        target = msgspec.convert(nest(values), Target, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        name = re.sub(r"^.*\$\.|[\[`].*$", "", place)
        if name not in keys:
            raise NpusimError(f"{where}: {problem}") from error
        shown = f" = {values[name]!r}" if name in values else ""
        key = keys[name]
        hint = f"Choose from {', '.join(key.choices)}." if key.choices else key.description
        raise NpusimError(f"{where}: {name}{shown}: {problem}. {hint}") from error
    _check_names(target, where)
    return target


def _check_names(target: Target, where: str) -> None:
    """An unknown op may be a plugin's, so there only a near miss is taken for a typing slip."""
    for name in (
        *set(target.types.native) - {ALL},
        *target.stack.input_seconds,
        *target.stack.output_seconds,
    ):
        if name not in (*DType,):
            raise NpusimError(f"{where}: there is no type '{name}'; {suggest(name, DType)}")
    known = {ALL, *definitions(), *(op.family for op in definitions().values())}
    named = {"ops.primitives": target.ops.primitives, "ops.composites": target.ops.composites}
    for key, names in (named | {"vector.cycles": tuple(target.vector.cycles)}).items():
        for name in (name for name in names if name not in known):
            swapped = [kind for kind in known if sorted(kind) == sorted(name.lower())]
            if key == "ops.primitives" or swapped or get_close_matches(name.lower(), known, cutoff=0.9):
                raise NpusimError(
                    f"{where}: {key} names the unknown op '{name}'; {suggest(name.lower(), swapped or known)}"
                )
