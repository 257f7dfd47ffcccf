"""The arrays that go into a run and come out of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import Array, Data, DType, Extent, Graph, TensorType
from npusim.kernels import driver
from npusim.quant import Quantised
from npusim.runtime.planning.arguments import Formula, Placeholder

# A call is given each array's `id`, and the driver reads the data pointer that follows the object's header,
# as NumPy's C API does. Asking Python for it would take longer than a small run.
_DATA_OFFSET = object.__basicsize__


def as_dict(inputs: Any) -> dict[str, Any]:
    """Reads each input once, since a mapping such as an `.npz` file makes a new array each time."""
    if not isinstance(inputs, Mapping):
        raise NpusimError(f"inputs must be a dict from names to arrays, not a {type(inputs).__name__}")
    return dict(inputs)


def check_input_names(inputs: Mapping[str, Any], graph: Graph) -> None:
    for name in inputs:
        if name not in graph.inputs:
            raise NpusimError(f"the graph has no input '{name}'; {suggest(str(name), graph.inputs)}")
    if missing := [f"'{name}' ({value.type})" for name, value in graph.inputs.items() if name not in inputs]:
        raise NpusimError(f"no values were given for the inputs {', '.join(missing)}")


class Port:
    """An input or an output, and the slots for its arrays: one, or the parts of a quantised tensor."""

    def __init__(self, name: str, type: TensorType, is_state: bool = False) -> None:
        self.name, self.type, self.is_state = name, type, is_state
        self._types = type.parts
        self.layouts = [(part.capacity, part.dtype.numpy) for part in self._types]
        self.slots = [Placeholder() for _ in self._types]
        self.addresses = [Formula(driver.LOAD, slot, _DATA_OFFSET) for slot in self.slots]
        self.is_plain = not type.quantised
        self.is_simple = self.is_plain and not any(isinstance(size, Extent) for size in type.shape)

    def accept(self, given: Any, extents: Mapping[str, int]) -> list[Array]:
        """The arrays for an input, as kernels read them. They are the caller's own wherever possible."""
        if not self.type.quantised:
            return [self._fit(given, self.type, extents)]
        wanted = self.type.format, self.type.shape[-1]
        if not isinstance(given, Quantised) or (given.format, given.length) != wanted:
            raise NpusimError(f"the input '{self.name}' must be a Quantised of {self.type}")
        return [
            self._fit(array, part, extents) for array, part in zip(given.arrays, self._types, strict=True)
        ]

    def present(self, arrays: list[Array], extents: Mapping[str, int]) -> Data:
        """The value that arrays hold: its valid entries, or for a state all of them."""
        if not (self.is_state or self.is_simple):
            valid = tuple(
                slice(extents[size.name] if isinstance(size, Extent) else None) for size in self.type.shape
            )
            arrays = [array[valid] for array in arrays]
        return self.type.from_parts(arrays)

    def _fit(self, given: Any, type: TensorType, extents: Mapping[str, int]) -> Array:
        array, capacity = self._convert(given, type.dtype), type.capacity
        if array.shape == capacity:
            usable = array.flags.c_contiguous and (array.flags.writeable or not self.is_state)
            return array if usable else array.copy()
        valid = tuple(extents[size.name] if isinstance(size, Extent) else size for size in type.shape)
        if array.ndim != type.rank or not all(
            low <= n <= high for low, n, high in zip(valid, array.shape, capacity)
        ):
            expected = f"{list(valid)}" + (f", or up to {list(capacity)}" if valid != capacity else "")
            raise NpusimError(
                f"the input '{self.name}' has the shape {list(array.shape)}; expected {expected}"
            )
        padded = np.empty(capacity, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _convert(self, given: Any, dtype: DType) -> Array:
        """Floats may come at any width, and so may integers that fit."""
        try:
            array = np.asarray(given)
        except ValueError:
            raise NpusimError(f"the input '{self.name}' is not a rectangular array") from None
        if array.dtype == dtype.numpy:
            return array
        floats, whole = "float" in array.dtype.name, "int" in array.dtype.name
        if dtype.is_float and (floats or (whole and not isinstance(given, np.ndarray))):
            with np.errstate(over="ignore"):
                return array.astype(dtype.numpy)
        if not (dtype.is_integer and whole):
            raise NpusimError(f"the input '{self.name}' holds {array.dtype}; expected {dtype.numpy}")
        low, high = dtype.range
        if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
            raise NpusimError(f"the input '{self.name}' has values outside the range of {dtype.numpy}")
        return array.astype(np.int64).astype(dtype.numpy)
