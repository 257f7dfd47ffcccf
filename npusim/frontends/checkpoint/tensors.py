"""The tensors of a checkpoint's weight files, by name."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.files import weight_files
from npusim.frontends.checkpoint.pickles import pickled_tensors
from npusim.frontends.checkpoint.stored import Stored
from npusim.ir import U8, DType, Recipe, Shape, Source, TensorType, require
from npusim.limits import MAX_TEXT_BYTES
from npusim.weight_files import WeightFile

_MINIFLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip


class CheckpointTensors:
    """Hands out each tensor as a lazy recipe, and keeps track of those that nothing has asked for."""

    def __init__(self, folder: Path, stored: dict[str, Stored]) -> None:
        self.folder, self._stored = folder, stored
        self.unused = set(stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Stored:
        require(name in self, f"{self.folder}: the weights lack '{name}', which config.json calls for")
        return self._stored[name]

    def respell(self, patterns: Mapping[str, str]) -> None:
        """Replaces each pattern in every name, in order."""
        for pattern, ours in patterns.items():
            names = {name: re.sub(pattern, ours, name) for name in self._stored}
            self._stored = {names[name]: stored for name, stored in self._stored.items()}
            self.unused = {names[name] for name in self.unused}

    def rename(self, old: str, new: str) -> None:
        if old in self:
            self._stored[new] = self._stored.pop(old)
            self.unused.discard(old)

    def take(self, name: str, shape: Shape, dtype: DType | None = None, minifloat: Any = None) -> Recipe:
        """A tensor that must have this shape, and this dtype or else a float one. A `minifloat` comes as its bytes."""
        stored = self[name]
        held, wanted = stored.type, minifloat.__name__ if minifloat else dtype or "float"
        fits = (
            held.element is (U8 if minifloat else dtype)
            if dtype or minifloat
            else held.is_float or held.quantised
        )
        found = f"{stored.minifloat.__name__}{list(held.shape)}" if stored.minifloat else held
        require(
            held.shape == shape and fits and stored.minifloat in (None, minifloat),
            f"{stored.file.path}: '{name}' is {found}, but config.json calls for {wanted}{list(shape)}",
        )
        self.unused.discard(name)
        return Source(held, stored.fetch)


def open_tensors(folder: Path) -> CheckpointTensors | None:
    """Reads only the headers. A folder without weight files gives None."""
    stored: dict[str, Stored] = {}
    for path in weight_files(folder):
        try:
            stored |= (_safetensors if path.suffix == ".safetensors" else pickled_tensors)(WeightFile(path))
        except (NpusimError, OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise NpusimError(f"{path} cannot be read: {error}; download or save it again") from None
    return CheckpointTensors(folder, stored) if stored else None


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _safetensors(weights: WeightFile) -> dict[str, Stored]:
    """The header is read here because the library does not tell where a tensor lies."""
    size = weights.size
    with weights.path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        require(0 < length <= min(size - 8, MAX_TEXT_BYTES), "it does not start with a safetensors header")
        header = msgspec.json.decode(file.read(length), type=dict[str, object])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in msgspec.convert(header, dict[str, _Entry]).items():
        dtype = "u8" if entry.dtype in _MINIFLOATS else entry.dtype.lower()
        require(dtype in list(DType), f"{name!r} is {entry.dtype}, which is not implemented")
        start, stop = (8 + length + offset for offset in entry.data_offsets)
        stored = Stored.row_major(weights, TensorType(entry.shape, DType(dtype)), start)
        tensors[name] = replace(stored, minifloat=_MINIFLOATS.get(entry.dtype))
        tensors[name].check_within(min(stop, size))
    return tensors
