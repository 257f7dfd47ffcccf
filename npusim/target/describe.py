"""Targets and their keys in words, for the command line and the manual."""

import json
from math import isfinite
from typing import Any

from npusim.target.keys import Key, flatten, target_keys
from npusim.target.spec import Target


def peaks(target: Target) -> dict[str, str]:
    """What follows from a target's numbers. Hold these against the data sheet."""
    found, bandwidth = dict[str, str](), target.dram_bytes_per_cycle
    for operand in target.matrix.rate:
        macs = target.macs_per_cycle(operand)
        ridge = f"; limited by DRAM below {macs / bandwidth:.4g} MACs a byte" if isfinite(bandwidth) else ""
        found[operand] = f"{2 * macs * target.clock_hz / 1e12:.4g} TOPS, {macs:,.12g} MACs a cycle{ridge}"
    found["dram"] = f"{bandwidth * target.clock_hz / 1e9:.4g} GB/s, {bandwidth:.4g} bytes a cycle"
    found["scratchpad"] = f"{target.cores} x {target.scratchpad.bytes / 1024:,.12g} KiB"
    found["weights"] = "; ".join(map(str, target.weights.formats)) or "no quantised formats"
    return found


def settings(target: Target) -> list[tuple[str, str, str]]:
    """Every key with its value and its source."""
    shown = {key: value for key, value in flatten(target).items() if not key.startswith(_WORDS)}
    return [(key, _literal(value), target.source(key)) for key, value in shown.items()]


def key_reference() -> list[tuple[str, str, str]]:
    """Every key with its default and its meaning."""
    return [(key.name, _default(key), key.description + _choices(key)) for key in target_keys().values()]


_WORDS = ("name", "description", "calibration.", "sources.")


def _literal(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else json.dumps(value)


def _default(key: Key) -> str:
    if key.required and key.name != "name":
        return "required"
    return "" if key.default is None or len(_literal(key.default)) > 12 else _literal(key.default)


def _choices(key: Key) -> str:
    return f" ({', '.join(key.choices)})" if key.choices else ""
