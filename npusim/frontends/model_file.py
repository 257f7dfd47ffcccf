"""The file of a model that holds its own weights, which stay there until they are needed."""

import mmap
from math import prod
from pathlib import Path

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Box, Held, Recipe, Source, TensorType, require
from npusim.ir.graph import SMALL
from npusim.ir.recipes import as_slices
from npusim.quant import unpack
from npusim.weight_files import Buffer, WeightFile

_READ_WHOLE = 4 * 2**20  # bytes: a shorter file is read, so that it may be overwritten afterwards


class ModelFile:
    def __init__(self, path: Path) -> None:
        try:
            require(path.is_file(), "there is no such file")
            self.file = WeightFile(path)
            self._data = self.file.path.read_bytes() if self.file.size < _READ_WHOLE else self.file.mapped()
        except OSError as error:
            raise NpusimError(error.strerror) from None

    @property
    def data(self) -> Buffer:
        if isinstance(self._data, mmap.mmap):
            self.file.check(held_open=True)
        return self._data

    def recipe(self, offset: int, length: int, type: TensorType) -> Recipe:
        """A row-major tensor that lies in these bytes. Two 4-bit codes share a byte, the low half first."""
        require(
            offset + length <= len(self._data), "its data lies past the end of the file; download it again"
        )
        require(length >= type.nbytes, f"it has {length} bytes of data, but {type} takes {type.nbytes}")
        stored = Source(type, lambda box: stored_box(self.data, offset, type, box))
        return Held(np.array(stored.array())) if type.size <= SMALL else stored


def stored_box(data: Buffer, offset: int, type: TensorType, box: Box) -> Array:
    """Part of the tensor that starts at `offset`."""
    octets, shape, dtype = np.frombuffer(data, np.uint8, type.nbytes, offset), type.shape, type.dtype
    if dtype.bits > 4:
        # Nothing aligns a tensor inside its file.
        return np.require(octets.view(dtype.numpy).reshape(shape)[as_slices(box)], requirements="A")
    if not shape or shape[-1] % 2:  # rows do not start on a byte
        return np.asarray(
            unpack(octets, 4, False, prod(shape)).view(dtype.numpy).reshape(shape)[as_slices(box)]
        )
    rows = octets.reshape(*shape[:-1], shape[-1] // 2)[as_slices(box[:-1])]
    columns = np.array(box[-1], np.intp)
    codes: Array = rows[..., columns >> 1] >> (columns % 2 * 4).astype(np.uint8) & 15
    return codes.view(dtype.numpy)
