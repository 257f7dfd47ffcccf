"""ONNX Runtime's blockwise weights, as groupwise tensors."""

from math import prod
from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import axis_of, plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import F32, I32, U8, Array, Box, Recipe, Source, TensorType, Value, require
from npusim.ir.recipes import as_slices
from npusim.ops.groupwise import Grouped, scale_type
from npusim.ops.idioms import reshaped
from npusim.ops.matmul import activation_format
from npusim.quant import Format, Quantised, pack, unpack

INT8_ACTIVATIONS = 4  # as an accuracy_level


def _rows_of(b: NodeBuilder, value: Value, role: str, rows: int, width: int) -> Recipe:
    require(value.type.size == rows * width, f"expected {rows} rows of {width} {role}, not {value.type}")
    return b.recipe(value, role).reshape((rows, width))


def _packed(
    b: NodeBuilder,
    shape: tuple[int, int],
    bits: int,
    group: int,
    codes: Value,
    scales: Value,
    zeros: Value | None,
    order: Array | None = None,
) -> Value:
    """A groupwise matrix from unsigned packed codes, with its columns in the given order."""
    require(codes.dtype is U8, f"expected packed u8 codes, not {codes.dtype}")
    fractional = zeros is not None and zeros.type.is_float
    zero: Literal["none", "point", "offset"] = (
        "none" if zeros is None else "offset" if fractional else "point"
    )
    # An offset is a product, which a half type could not hold exactly.
    format = Format(bits, zeros is None, group, scale_type(F32 if fractional else scales.dtype), zero)
    (rows, length), type = shape, TensorType(shape, format)
    groups, row_bytes = format.groups(length), format.packed_bytes(length)
    stored = codes.type.size // max(rows, 1)
    require(
        stored in (row_bytes, format.packed_bytes(groups * group)),
        f"the codes {codes.type} do not hold {rows} rows of {length} values of {bits} bits",
    )
    code_rows = _rows_of(b, codes, "codes", rows, stored)
    scale_rows = _rows_of(b, scales, "scales", rows, groups)
    require(zeros is None or fractional or zeros.dtype is U8, "expected packed u8 or float zero points")
    zero_width = groups if fractional else format.packed_bytes(groups)
    zero_rows = None if zeros is None else _rows_of(b, zeros, "zero points", rows, zero_width)

    def fetch(box: Box) -> Quantised:
        wanted = as_slices(box)[0]
        octets, steps = (
            code_rows.array(wanted)[:, :row_bytes],
            scale_rows.array(wanted).astype(format.scale_dtype),
        )
        points = None if zero_rows is None else zero_rows.array(wanted)
        if points is None:
            octets = octets ^ np.uint8(0x88 if bits == 4 else 0x80)  # takes the default zero point off
        elif fractional:
            points = -points.astype(np.float32) * steps
        if order is not None or length * bits % 8:
            octets = pack(
                unpack(octets, bits, False, length)[:, slice(None) if order is None else order], bits
            )
        return Quantised(format, length, np.ascontiguousarray(octets), steps, points)[:, as_slices(box)[1]]

    return b.constant(Source(type, fetch), codes.name)


def _group_order(b: NodeBuilder, group_index: Value | None, length: int, group: int) -> Array | None:
    """The order of columns that brings each group together, if they are not so already."""
    if group_index is None:
        return None
    groups = b.known(group_index, "g_idx").ravel()[:length]
    order, expected = np.argsort(groups, kind="stable"), np.arange(len(groups)) // group
    require(
        len(groups) == length and np.array_equal(groups[order], expected),
        f"its g_idx must put {group} columns in each group",
    )
    return None if np.array_equal(groups, expected) else order


@converts("com.microsoft.MatMulNBits")
def matmul_nbits(
    b: NodeBuilder,
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    group_index: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """4 or 8 bits. `accuracy_level` 4 quantises the activations to int8; the other levels keep their dtype."""
    require(x.type.is_float and x.shape[-1:] == (K,), f"expected float rows of K = {K} values, not {x.type}")
    order = _group_order(b, group_index, K, block_size)
    weights = _packed(b, (N, K), bits, block_size, codes, scales, zeros, order)
    rows = reshaped(b, x, (1, K)) if x.rank == 1 else x
    if order is not None:
        rows = b.gather(rows, b.table(order, I32), axis=-1)
    if accuracy_level == INT8_ACTIVATIONS:
        rows = b.quantize(rows, format=activation_format(block_size))
    product = b.matmul(rows, weights, transpose_b=True, to=x.dtype if rows.type.quantised else None)
    return plus(b, reshaped(b, product, (*x.shape[:-1], N)), bias)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: NodeBuilder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: Literal[4, 8] = 4,
) -> Value:
    """Rows of a matrix that is quantised along them. An index out of range is an error."""
    require(
        (table.rank, axis_of(gather_axis, table.rank), axis_of(quantize_axis, table.rank)) == (2, 0, 1),
        "only a matrix with gather_axis 0 and quantize_axis 1 is supported",
    )
    if table.dtype is U8:
        rows = _packed(
            b, (table.shape[0], prod(table.shape[1:]) * 8 // bits), bits, block_size, table, scales, zeros
        )
    else:
        parts = [b.recipe(part, "table") for part in (table, scales, zeros) if part]
        rows = b.constant(Grouped(block_size, *parts), table.name)
    return b.convert(b.gather(rows, indices), scales.dtype)
