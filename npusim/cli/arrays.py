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
from npusim.files import replacing
from npusim.ir import BF16, I4, U4, Array, Data
from npusim.quant import Quantised

# NumPy's file format has no name for these types, so they are saved in the next wider one, exactly.
_SAVED_AS = {BF16.numpy: np.float32, I4.numpy: np.int8, U4.numpy: np.uint8}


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
