"""SCALE-Sim's .cfg files as target keys."""

import configparser
import re
from pathlib import Path
from typing import Any, get_args

from npusim.errors import NpusimError
from npusim.files import read_text, spell_name
from npusim.limits import MAX_TARGET_BYTES
from npusim.target.sections import UNLIMITED, Operand
from npusim.target.spec import ALL

_CLOCK_HZ = 1e9  # the files state none
_UNBOUNDED_BYTES = 2**60
_DATAFLOWS = {"ws": "weight", "os": "output", "is": "input"}
_UNMODELLED = {
    "SparsitySupport": "sparsity",
    "UseRamulatorTrace": "a Ramulator trace",
    "IfmapCustomLayout": "a custom memory layout",
    "FilterCustomLayout": "a custom memory layout",
}


def read_config(path: Path) -> dict[str, Any]:
    """One systolic array whose folds never overlap. In CALC mode nothing ever stalls it."""
    config = _Config(path)
    for key, feature in _UNMODELLED.items():
        if config.choice(key, ("true", "false"), "false") == "true":
            raise NpusimError(f"{path}: {feature} is not modelled; set {key} to false")
    keys = {
        "description": f"a SCALE-Sim array, from {spell_name(path.name)}",
        "clock_hz": _CLOCK_HZ,
        "cores": 1,
        "matrix.rows": config.number("ArrayHeight"),
        "matrix.columns": config.number("ArrayWidth"),
        "matrix.dataflow": _DATAFLOWS[config.choice("Dataflow", tuple(_DATAFLOWS))],
        "matrix.overlap": "none",
        **{f"matrix.rate.{operand}": 1 for operand in get_args(Operand)},  # it counts words of any width
        "types.native": [ALL],
        "weights.formats": [{"encoding": ALL}],
        "vector.bytes_per_cycle": UNLIMITED,
        "scratchpad.bytes": _UNBOUNDED_BYTES,
        "dram.bytes_per_second": UNLIMITED,
        "dma.prefetch": False,  # it simulates each layer alone
    }
    if config.choice("InterfaceBandwidth", ("calc", "user"), "calc") == "user":
        sizes = (config.number(f"{name}SramSzkB") for name in ("Ifmap", "Filter", "Ofmap"))
        keys["scratchpad.bytes"] = 1024 * sum(sizes)
        keys["dram.bytes_per_second"] = config.number("Bandwidth") * _CLOCK_HZ
    return keys


class _Config:
    """The keys of all sections together: no key that matters here has a namesake in another."""

    def __init__(self, path: Path) -> None:
        parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
        try:
            parser.read_string(read_text(path, MAX_TARGET_BYTES), str(path))
        except configparser.Error as error:
            raise NpusimError(f"{path} is not a SCALE-Sim config: {error}") from None
        self.path = path
        self.values = {key: value.strip() for section in parser.values() for key, value in section.items()}

    def number(self, key: str) -> int:
        text = self._text(key, None)
        # Only Bandwidth may be a list, of which the first entry counts.
        first = text.split(",")[0].strip() if key == "Bandwidth" else text
        if not re.fullmatch(r"[1-9][0-9]{0,11}", first):
            raise NpusimError(f"{self.path}: {key} is {text!r}; expected a positive whole number")
        return int(first)

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        text = self._text(key, default)
        if text.lower() not in choices:
            raise NpusimError(f"{self.path}: {key} is {text!r}; expected {' or '.join(choices)}")
        return text.lower()

    def _text(self, key: str, default: str | None) -> str:
        text = self.values.get(key.lower(), default)
        if text is None:
            raise NpusimError(f"{self.path} lacks {key}; add it under [architecture_presets]")
        return text
