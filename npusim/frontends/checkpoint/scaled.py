"""Reads a linear whose codes lie row by row: fp8, plain int8, and the microscaled floats."""

import ml_dtypes
import numpy as np

from npusim.frontends.checkpoint.packings import Packing
from npusim.frontends.checkpoint.stored import by_rows
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import F32, I8, U8, Array, Recipe, Source, TensorType
from npusim.ir.recipes import as_slices
from npusim.quant import Quantised
from npusim.quant.encodings import Encoding


def read_scaled(tensors: CheckpointTensors, name: str, shape: tuple[int, int], packing: Packing) -> Recipe:
    (n, k), row = shape, packing.encoding
    if row.slot == 4:
        codes = tensors.take(f"{name}.weight_packed", (n, -(-k // 2)), U8)
    else:
        codes = tensors.take(f"{name}.weight", shape, I8 if row.affine else None, row.dtype)
    key = next(filter(tensors.__contains__, [f"{name}.weight_scale_inv"]), f"{name}.weight_scale")
    height, probe = packing.rows or n, packing.format(F32)
    scales = read_scales(tensors, key, (-(-n // height), probe.groups(k)), row)
    format = packing.format(scales.type.dtype)
    divisor = (
        read_scales(tensors, f"{name}.weight_global_scale", (1, 1), row) if format.tensor_scaled else None
    )

    def make(rows: slice) -> Quantised:
        steps = (
            scales.array()[np.arange(rows.start, rows.stop) // height] if height > 1 else scales.array(rows)
        )
        steps = steps / divisor.array() if divisor else steps
        return Quantised(format, k, codes.array(rows).view(np.uint8), steps.astype(format.scale_dtype))

    return by_rows(TensorType(shape, format), make)


def read_scales(tensors: CheckpointTensors, name: str, shape: tuple[int, ...], row: Encoding) -> Recipe:
    """As floats, whatever they are stored in. A file may leave out their axes of size 1."""
    stored = tensors[name]
    same = [size for size in stored.type.shape if size > 1] == [size for size in shape if size > 1]
    powers = ml_dtypes.float8_e8m0fnu if stored.type.dtype is U8 and row.scales else None
    minifloat = stored.minifloat or powers
    scales = tensors.take(name, stored.type.shape if same else shape, minifloat=minifloat).reshape(shape)

    def widened(octets: Array) -> Array:
        return octets.view(minifloat).astype(np.float32)

    wide = scales.type.with_element(F32)
    return Source(wide, lambda box: widened(scales.array(*as_slices(box)))) if minifloat else scales
