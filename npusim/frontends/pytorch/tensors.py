"""Tensors of PyTorch as arrays and lazy constants, without a copy."""

from collections.abc import Hashable

import numpy as np
import torch

from npusim.errors import MissingWeights, NpusimError
from npusim.ir import BF16, Array, Box, DType, Recipe, Source, TensorType
from npusim.ir.recipes import as_slices
from npusim.weight_files import WeightFile


def as_array(tensor: torch.Tensor) -> Array:
    plain = tensor.detach().cpu()
    if plain.dtype is torch.bfloat16:
        return np.asarray(plain.view(torch.int16)).view(BF16.numpy)
    return np.asarray(plain)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def version(tensor: torch.Tensor) -> Hashable:
    """What changes whenever a tensor's values do. One that was made in inference mode keeps no count."""
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version


class Weights:
    """Makes the constants of one program. Tied tensors become one."""

    def __init__(self, file: WeightFile | None) -> None:
        self._file = file
        self._made: dict[Hashable, Recipe] = {}

    def recipe(self, name: str, tensor: torch.Tensor) -> Recipe:
        place = id(tensor) if tensor.is_meta else tensor.data_ptr()
        key = place, tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._made:
            self._made[key] = self._source(name, tensor)
        return self._made[key]

    def _source(self, name: str, tensor: torch.Tensor) -> Recipe:
        try:
            dtype = DType.of(as_array(torch.empty(0, dtype=tensor.dtype)).dtype)
        except (TypeError, NpusimError):
            raise NpusimError(
                f"'{name}' holds {tensor.dtype}; convert it to float32 or a half type"
            ) from None
        loaded = version(tensor)

        def fetch(box: Box) -> Array:
            if tensor.is_meta:
                raise MissingWeights(f"'{name}' is on the meta device and has no values; use `estimate`")
            if version(tensor) != loaded:
                raise NpusimError(f"'{name}' has changed since the program was loaded; load it again")
            if self._file:
                self._file.check(held_open=True)
            return np.array(as_array(tensor)[as_slices(box)])

        return Source(TensorType(tuple(tensor.shape), dtype), fetch)
