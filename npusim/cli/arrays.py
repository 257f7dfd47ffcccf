"""Tensors on the command line: `.npy` and `.npz` files in, `.npz` files out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from npusim.arrays import read_arrays
from npusim.cli.pairs import pairs
from npusim.errors import NpusimError
from npusim.files import note_input, replacing, spell_name
from npusim.ir import BF16, I4, U4, Array, Data
from npusim.quant import Quantised

# NumPy's file format has no name for these types, so they are saved in the next wider one, exactly.
_SAVED_AS = {BF16.numpy: np.float32, I4.numpy: np.int8, U4.numpy: np.uint8}
_RAW = (".bin", ".raw")


def read_inputs(texts: list[str] | None) -> dict[str, Array]:
    """The values of `--input name=file.npy` and `--input file.npz`."""
    inputs: dict[str, Array] = {}
    for text in texts or ():
        if text.lower().endswith(".npz") and "=" not in text:
            inputs |= read_arrays(text)
            continue
        ((name, path),) = pairs([text], "--input", "input_ids=ids.npy")
        arrays = read_arrays(path, name)
        if name not in arrays:
            raise NpusimError(f"{path} holds {', '.join(arrays)}, but no array named '{name}'")
        inputs[name] = arrays[name]
    return inputs


def read_dump(texts: list[str]) -> dict[str, Array | bytes]:
    """The tensors of `--dump`: files, folders of them, and `name=file`. A file of one tensor gives it its name."""
    dump: dict[str, Array | bytes] = {}
    for text in texts:
        name, _, file = ("", "", text) if Path(text).exists() else text.rpartition("=")
        paths = sorted(Path(file).rglob("*")) if Path(file).is_dir() else [Path(file)]
        for path in paths:
            stem = (
                path.relative_to(file).with_suffix("").as_posix() if path != Path(file) else name or path.stem
            )
            if path.suffix.lower() in _RAW:
                note_input(path)
                dump[spell_name(stem)] = path.read_bytes()
            elif path == Path(file) or (path.suffix.lower() in (".npy", ".npz") and path.name[0] != "."):
                dump |= read_arrays(path, spell_name(stem))
    return dump


def read_scales(texts: list[str] | None) -> dict[str, tuple[float, int]]:
    """The values of `--scale name=0.0078,-128`."""
    scales = {}
    for name, text in pairs(texts, "--scale", "input=0.0078,-128"):
        scale, _, zero = text.partition(",")
        try:
            scales[name] = float(scale), int(zero or 0)
        except ValueError:
            raise NpusimError(
                f"--scale {name}: expected a scale and a zero point, as in 0.0078,-128"
            ) from None
    return scales


def read_constants(texts: list[str] | None) -> dict[str, Any]:
    """The values of `--constant name=[1,2]` and `--constant name=file.npy`."""
    constants: dict[str, Any] = {}
    for name, text in pairs(texts, "--constant", "use_cache=false"):
        if text.lower().endswith(".npy"):
            constants |= read_arrays(text, name)
            continue
        try:
            constants[name] = np.array(json.loads(text.lower()))
        except (RecursionError, ValueError):
            raise NpusimError(
                f"--constant {name}: expected a number, a list, true, false or an .npy file"
            ) from None
    return constants


def plain_arrays(outputs: Mapping[str, Data]) -> dict[str, Array]:
    """Outputs as arrays. A quantised one becomes the values that it stands for."""
    return {
        name: data.dequantise().astype(np.float32) if isinstance(data, Quantised) else data
        for name, data in outputs.items()
    }


def write_arrays(path: Path, arrays: Mapping[str, Array], comment: str = "") -> None:
    # numpy.savez would mistake an output named "file" for its own argument.
    with replacing(path) as draft, ZipFile(draft, "w") as archive:
        archive.comment = comment.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, _SAVED_AS.get(array.dtype)))
