"""The safetensors file that holds a program's constants."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from npusim.errors import MissingWeights, NpusimError, suggest
from npusim.files import check_unnamed, note_input
from npusim.ir.recipes import Box, Recipe, Source, as_slices
from npusim.ir.types import I4, I8, U4, U8, Array, Data, TensorType
from npusim.quant import Quantised
from npusim.weight_files import WeightFile

_BYTE_WIDE = {I4: I8, U4: U8}  # safetensors has no 4-bit integers


def _layout(name: str, type: TensorType) -> dict[str, TensorType]:
    """The tensors in the file that make up one constant."""
    if not type.quantised:
        return {name: TensorType(type.capacity, _BYTE_WIDE.get(type.dtype, type.dtype))}
    parts = type.with_shape(type.capacity).parts
    return {f"{name}.{role}": part for role, part in zip(("codes", "scales", "zeros"), parts)}


def weights_path(text: str | Path) -> Path:
    """Where the weights of this IR file go. Any other file in that place, such as a checkpoint's, is refused."""

    def is_ours(path: Path) -> bool:
        try:
            with safe_open(path, framework="np") as file:
                return bool(file.metadata() == _mark(text))
        except (SafetensorError, OSError):
            return False

    path = Path(text).with_suffix(".safetensors")
    if path == Path(text):
        raise NpusimError(f"the weights take the name {path}; end the name of the text with .mlir")
    check_unnamed(path, is_ours, f"the weights of {text}")
    return path


def _mark(text: str | Path) -> dict[str, str]:
    """The suffix alone names the owner, so that the two files can be renamed together."""
    return {"npusim.weights_of": ascii(Path(text).suffix)}


def write_weights(constants: Mapping[str, Recipe], path: Path, text: str | Path) -> None:
    tensors = {}
    for name, recipe in constants.items():
        arrays = _arrays(recipe)
        for (key, type), array in zip(_layout(name, recipe.type).items(), arrays, strict=True):
            tensors[key] = np.asarray(array, type.dtype.numpy, order="C")
    try:
        save_file(tensors, path, _mark(text))
    except SafetensorError as error:
        raise NpusimError(f"cannot write the weights: {error}") from None


def _arrays(recipe: Recipe) -> tuple[Array, ...]:
    if not recipe.type.quantised:
        return (recipe.array(),)
    # In blocks, so that the float values behind a large matrix are never held at once.
    rows = recipe.type.shape[0]
    step = max(1, 2**22 * rows // max(recipe.type.size, 1))
    blocks = [recipe.read(slice(i, i + step)) for i in range(0, rows, step)] if recipe.type.rank > 1 else []
    packed = [block for block in blocks or [recipe.read()] if isinstance(block, Quantised)]
    return Quantised.concatenate(packed).arrays


class WeightsFile:
    """Checks constants against the file's header at once, and reads their values when they are needed."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        note_input(path or "")

    @cached_property
    def _watched(self) -> WeightFile | None:
        return WeightFile(self.path) if self.path and self.path.exists() else None

    @cached_property
    def _file(self) -> Any:
        try:
            return self._watched and safe_open(self._watched.path, framework="np")
        except (SafetensorError, OSError) as error:
            raise NpusimError(
                f"{self.path} is not a whole safetensors file ({error}); write it again"
            ) from None

    @cached_property
    def _keys(self) -> set[str]:
        return set(self._file.keys())

    def recipe(self, name: str, type: TensorType) -> Recipe:
        layout = _layout(name, type)
        if self._file is not None:
            for key, expected in layout.items():
                self._check(key, expected)

        def fetch(box: Box) -> Data:
            if self._watched is None:
                raise MissingWeights(
                    f"running needs the weights file {self.path}; only estimates work without it"
                )
            rows = None
            if type.rank > type.quantised and type.size and box[0] and box[0].step == 1:
                rows, box = box[0], (range(len(box[0])), *box[1:])
            with self._watched.unchanged(held_open=True):
                arrays = [self._read(key, rows) for key in layout]
            data = type.from_parts(arrays)[as_slices(box)]
            return data if type.quantised else np.asarray(data, type.dtype.numpy)

        return Source(type, fetch)

    def _check(self, key: str, expected: TensorType) -> None:
        if key not in self._keys:
            raise NpusimError(f"{self.path} has no tensor '{key}'; {suggest(key, self._keys)}")
        stored = self._file.get_slice(key)
        found, wanted = (
            (stored.get_dtype(), stored.get_shape()),
            (expected.dtype.upper(), list(expected.shape)),
        )
        if found != wanted:
            raise NpusimError(
                f"expected '{key}' in {self.path} to be {wanted[0]} {wanted[1]}, found {found[0]} {found[1]}"
            )

    def _read(self, key: str, rows: range | None) -> Any:
        return (
            self._file.get_tensor(key) if rows is None else self._file.get_slice(key)[rows.start : rows.stop]
        )
