"""The designs of a sweep: keys, their values, and every combination."""

import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import product
from math import isfinite, prod
from typing import Any

from npusim.errors import NpusimError
from npusim.limits import MAX_DESIGNS
from npusim.spelling import spelled
from npusim.target import check_key, parse_value

COMPILE_KEYS = ("target", "weights", "activations", "amp")
TOKEN_KEYS = ("prompt_tokens", "new_tokens", "batch", "max_prompt", "max_context", "kv_cache")
SHAPE, LAYER, MODEL = "shape.", "weights:", "model"

Design = dict[str, Any]
Axes = dict[str, list[Any]]

_RANGE = re.compile(r"(?P<first>\d[^:]*?)\.\.(?P<last>[^:]*)(:(?P<kind>[x+]?)(?P<step>.*))?")
_COMMA = re.compile(r",(?![^\[]*\])")  # one that is not inside a TOML list


def is_target_key(key: str) -> bool:
    return key not in (*COMPILE_KEYS, *TOKEN_KEYS, MODEL) and not key.startswith((SHAPE, LAYER))


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def key_of(design: Design) -> tuple[str, ...]:
    return tuple(map(spelled, design.values()))


def chip_key(design: Design) -> tuple[str, ...]:
    """The same for the rows of one design, whatever their model."""
    return tuple(spelled(value) for key, value in design.items() if key != MODEL)


def read_axes(vary: Mapping[str, Any]) -> Axes:
    """Each key's distinct values, from a list or from text such as `1,2,4` or `256KiB..4MiB:x2`."""
    if not vary:
        raise NpusimError("a sweep needs a key to vary, as in --vary cores=1,2,4")
    axes = {}
    for key, given in vary.items():
        if is_target_key(key) or key == MODEL:
            check_key(key, "--vary")
        axes[key] = list({spelled(value): value for value in _values(key, given)}.values())
        if not axes[key]:
            raise NpusimError(f"--vary {key}: give at least one value")
    return axes


def designs(axes: Axes) -> list[Design]:
    """Every combination. The last key changes fastest."""
    _check_size(prod(map(len, axes.values())))
    return [dict(zip(axes, values)) for values in product(*axes.values())]


def _check_size(count: int) -> None:
    if count > MAX_DESIGNS:
        raise NpusimError(
            f"the sweep is past the limit of {MAX_DESIGNS:,} designs; take fewer values, or search with --budget"
        )


def _values(key: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        given = [item.strip() for item in _COMMA.split(given) if item.strip()]
    values = []
    for item in given if isinstance(given, Iterable) else [given]:
        if isinstance(item, str) and (span := _RANGE.fullmatch(item.replace(" ", ""))):
            values += _range(key, span)
        else:
            values.append(_value(key, item))
        _check_size(len(values))
    return values


def _value(key: str, item: Any) -> Any:
    """One spelling for each value, so that `1MiB` and 1048576 are the same design."""
    if key.startswith(SHAPE) and isinstance(item, tuple | list):
        return "x".join(map(str, item))
    if key.startswith(SHAPE) and "x" in str(item):
        return item  # TOML would read 0x16 as a number
    if key.startswith(LAYER):
        return str(item).lower()
    if item is None or key in (*COMPILE_KEYS, "kv_cache"):
        return None if str(item).lower() == "none" else str(item)
    value = parse_value(item)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _range(key: str, span: re.Match[str]) -> list[Any]:
    numbers = [parse_value(text) for text in (span["first"], span["last"], span["step"] or "1")]
    geometric = span["kind"] == "x"
    finite = all(is_number(number) and isfinite(number) for number in numbers)
    first, last, step = numbers
    if (
        not finite
        or span["kind"] == ""
        or first > last
        or (step <= 1 or first == 0 if geometric else step <= 0)
    ):
        raise NpusimError(
            f"--vary {key}={span[0]}: expected a rising range, such as 1..8, 16GB..64GB:+16GB or 1MiB..8MiB:x2"
        )
    # Fractions, because three steps of 0.1 must reach 0.3.
    value, last, step = (Fraction(str(number)) for number in numbers)
    values = []
    while value <= last:
        values.append(_value(key, float(value)))
        _check_size(len(values))
        value = Fraction(str(float(value * step))) if geometric else value + step
    return values
