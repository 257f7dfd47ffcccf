"""Python's arguments as the command line spells them."""

from collections.abc import Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

_FLAGS = {"shapes": "shape", "constants": "constant", "inputs": "cut-input", "outputs": "cut-output"}


def spelled(value: Any) -> str:
    """A key's value as it is written on the command line."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def as_options(arguments: Mapping[str, Any]) -> list[str]:
    """The words for those that are given. Files go by their names alone, and data is left as `...`."""
    words = []
    for name, value in arguments.items():
        flag = f"--{_FLAGS.get(name, name.replace('_', '-'))}"
        if value is None or isinstance(value, bool):
            words += [flag] * bool(value)
            continue
        if name == "passes":
            texts = [",".join(value) or "none"]
        elif isinstance(value, Mapping):
            texts = [f"{key}=" * (key != "*") + _word(each, name == "shapes") for key, each in value.items()]
        else:
            texts = list(map(_word, value if isinstance(value, list | tuple) else [value]))
        words += [word for text in texts for word in (flag, text)]
    return words


def _word(value: Any, shape: bool = False) -> str:
    if isinstance(value, PathLike):
        return Path(value).name
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) if shape else str(list(value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return spelled(value) if isinstance(value, str | Real) else "..."
