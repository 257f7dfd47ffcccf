"""Reading NumPy's `.npy` and `.npz` files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npusim.errors import NpusimError
from npusim.files import note_input


def read_arrays(path: str | Path, name: str = "") -> dict[str, NDArray[Any]]:
    """The arrays of an `.npz` file by their own names, or that of an `.npy` file as `name`."""
    note_input(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: np.array(loaded)}
        with loaded:
            return {key: loaded[key].view() for key in loaded}  # a member that is no array has no view
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise NpusimError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # NumPy, zipfile and each decompressor have errors of their own for damaged bytes
        raise NpusimError(
            f"{path} is not a whole .npy or .npz file of numbers; write it with numpy.save"
        ) from None
