"""ONNX tensors as lazy recipes."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from onnx import TensorProto, numpy_helper

from npusim.errors import NpusimError
from npusim.frontends.model_file import stored_box
from npusim.frontends.onnx.files import ModelFiles
from npusim.frontends.onnx.narrow import NARROW_TYPES, Narrow
from npusim.ir import Array, DType, Held, Recipe, Source, TensorType
from npusim.ir.graph import SMALL
from npusim.ir.recipes import as_slices
from npusim.quant import unpack

DTYPES: dict[int, DType] = {
    TensorProto.FLOAT: DType.F32,
    TensorProto.FLOAT16: DType.F16,
    TensorProto.BFLOAT16: DType.BF16,
    TensorProto.INT4: DType.I4,
    TensorProto.UINT4: DType.U4,
    TensorProto.INT8: DType.I8,
    TensorProto.UINT8: DType.U8,
    TensorProto.INT16: DType.I16,
    TensorProto.UINT16: DType.U16,
    TensorProto.INT32: DType.I32,
    TensorProto.INT64: DType.I64,
    TensorProto.BOOL: DType.BOOL,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(code: int) -> DType:
    if code in DTYPES:
        return DTYPES[code]
    name = {number: name for name, number in TensorProto.DataType.items()}.get(code, str(code))
    raise NpusimError(f"the element type {name.lower()} is not supported; use one of {', '.join(DType)}")


class TensorReader:
    """Makes the recipes of one model."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        # Each access to a tensor inside a message copies it whole, and recipes are read in many blocks.
        self._recent: Callable[[Callable[[], Array]], Array] = lru_cache(maxsize=4)(lambda decode: decode())

    def recipe(self, tensor: TensorProto) -> Recipe:
        type = TensorType(tuple(tensor.dims), dtype_of(tensor.data_type))
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, type)
        if type.size <= SMALL:
            return Held(_decoded(tensor, type))

        def decode() -> Array:
            return _decoded(tensor, type)

        return Source(type, lambda box: self._recent(decode)[as_slices(box)])

    def narrow(self, tensor: TensorProto) -> Narrow:
        bits, type = NARROW_TYPES[tensor.data_type][0], TensorType(tuple(tensor.dims), DType.U8)
        if tensor.data_location != TensorProto.EXTERNAL:

            def decode() -> Array:
                return _decoded(tensor, type).view(np.uint8)

        elif bits > 2:
            held = self._external(tensor, type.with_element(DType.U4) if bits == 4 else type)
            return Narrow(held.cast(DType.U8), tensor.data_type)
        else:
            octets = self._external(tensor, type.with_shape((-(-type.size // 4),)))

            def decode() -> Array:
                return unpack(octets.array(), bits, False, type.size).reshape(type.shape)

        return Narrow(Source(type, lambda box: self._recent(decode)[as_slices(box)]), tensor.data_type)

    def doubles(self, tensor: TensorProto) -> Array:
        """The values of a float64 tensor, which no recipe can hold."""
        type = TensorType(tuple(tensor.dims), DType.I64)  # as wide
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, type).array().view(np.float64)
        return _decoded(tensor, type)

    def _external(self, tensor: TensorProto, type: TensorType) -> Recipe:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, numbers = entries.get("location"), (entries.get("offset", "0"), entries.get("length", "0"))
        if not (isinstance(location, str) and location and all(map(_is_count, numbers))):
            raise NpusimError("its external data needs a location, and whole numbers as offset and length")
        offset, length = map(int, numbers)
        if length not in (0, type.nbytes):
            raise NpusimError(f"it has {length} bytes of data, but {type} takes {type.nbytes}")
        size = self._files.size(location)
        if size is not None and offset + type.nbytes > size:
            raise NpusimError(f"its data lies past the end of {location!r}; copy or download that file again")

        return Source(type, lambda box: stored_box(self._files.contents(location), offset, type, box))


def _is_count(text: object) -> bool:
    return isinstance(text, str) and text.isdecimal() and len(text) < 20


def _decoded(tensor: TensorProto, type: TensorType) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        raise NpusimError(f"the data of tensor {tensor.name!r} does not fit its type {type}") from None
