"""A fitted target as a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from npusim.errors import NpusimError
from npusim.files import check_output, read_text, write_text
from npusim.target import load_target, shipped_targets
from npusim.target.keys import owner
from npusim.target.spec import FORMAT, Calibration


def check_target_output(base: str | Path, output: Path) -> None:
    """Refuse what would fail after the fit, before it."""
    if output.suffix.lower() != ".toml":
        raise NpusimError(f"a target file is TOML; name it {output.stem}.toml")
    _document(base, output)
    check_output(output, _is_base(base, output))


def write_target(
    base: str | Path,
    output: Path,
    values: Mapping[str, Any],
    sources: Mapping[str, str],
    calibration: Calibration,
) -> None:
    """A file that extends `base`. If `output` is the base itself, it is updated and keeps its comments."""
    document = _document(base, output)
    for name, value in values.items():
        _state(document, name, value)
    evidence = tomlkit.aot()
    for entry in calibration.evidence:
        evidence.append(msgspec.to_builtins(entry))
    document.setdefault("sources", tomlkit.table()).update(sources)
    document.pop("calibration", None)
    document["calibration"] = table = tomlkit.table()
    table.comment("written by `npusim calibrate`; each error is of rows that took no part in the fit")
    table.update({"statement": calibration.statement} if not evidence else {})
    table.update({"fingerprint": calibration.fingerprint, "evidence": evidence or []})
    write_text(output, tomlkit.dumps(document), _is_base(base, output))


def _is_base(base: str | Path, output: Path) -> bool:
    return shipped_targets().get(str(base).lower(), Path(base)).resolve() == output.resolve()


def _document(base: str | Path, output: Path) -> tomlkit.TOMLDocument:
    shipped = shipped_targets().get(str(base).lower())
    if _is_base(base, output):
        return tomlkit.parse(read_text(output))
    if output.resolve() in _ancestors(shipped or Path(base)):
        raise NpusimError(f"{base} extends {output}, which cannot also extend it; choose another --output")
    document = tomlkit.document()
    document.add(tomlkit.comment(f"{load_target(base).name}, with keys fitted to measurements."))
    parent = str(base) if shipped else Path(os.path.relpath(base, output.resolve().parent)).as_posix()
    document.update({"format": FORMAT, "extends": parent})
    return document


def _ancestors(path: Path) -> list[Path]:
    parent = tomlkit.parse(read_text(path)).get("extends") if path.suffix.lower() != ".cfg" else None
    if parent is None:
        return []
    above = shipped_targets().get(parent.lower(), path.parent / parent)
    return [above.resolve(), *_ancestors(above)]


def _state(document: tomlkit.TOMLDocument, name: str, value: Any) -> None:
    *path, last = name.split(".", 1 if name.startswith("sources.") else -1)
    table: Any = document
    for part in path:
        if part not in table:
            table[part] = tomlkit.table() if table is document else tomlkit.inline_table()
        table = table[part]
    whole = isinstance(value, float) and value.is_integer() and value < 2**53
    item, key = tomlkit.item(int(value) if whole else value), owner(name)
    if last not in table and key and not key.table:
        item.comment(key.description)
    table[last] = item
