"""ONNX Runtime's blockwise weights, as groupwise tensors."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import F32, I32, U8, Box, Recipe, TensorType, Value, require
from npusim.ir.recipes import as_slices
from npusim.ops.groupwise import Grouped, scale_type
from npusim.ops.idioms import reshaped
from npusim.ops.layout import axis_of
from npusim.ops.matmul import activation_format
from npusim.quant import Format, Quantised, integer, pack, unpack
from npusim.quant.format import ZeroKind

INT8_ACTIVATIONS = 4  # as an accuracy_level


@dataclass(frozen=True)
class _Repacked(Recipe):
    """A groupwise matrix from rows of unsigned packed codes. A table and a head that share them compare equal."""

    result: TensorType
    codes: Recipe
    scales: Recipe
    zeros: Recipe | None
    order: tuple[int, ...] | None  # of the columns

    @property
    def type(self) -> TensorType:
        return self.result

    def make(self, box: Box) -> Quantised:
        (rows, columns), format, length = as_slices(box), self.result.format, self.result.shape[1]
        bits, slot = format.bits, format.encoding.slot
        octets = self.codes.array(rows)[:, : -(-length * bits // 8)]
        scales = self.scales.array(rows).astype(format.scale_dtype)
        zeros = None if self.zeros is None else self.zeros.array(rows)
        if zeros is None:  # takes the default zero point off
            octets = octets ^ np.uint8(255 // ((1 << bits) - 1) << bits - 1)
        elif format.zero == "offset":
            zeros = -zeros.astype(np.float32) * scales
        elif bits != slot:
            zeros = pack(unpack(zeros, bits, False, format.groups(length)), slot)
        if (
            self.order or length * bits % 8 or bits != slot
        ):  # packing anew also clears the nibble after an odd row
            unpacked = unpack(octets, bits, format.signed, length)
            octets = pack(unpacked[:, self.order] if self.order else unpacked, slot)
        return Quantised(format, length, np.ascontiguousarray(octets), scales, zeros)[:, columns]


def packed_matrix(
    b: NodeBuilder,
    shape: tuple[int, int],
    bits: int,
    group: int | None,
    codes: Value,
    scales: Value,
    zeros: Value | None,
    order: tuple[int, ...] | None = None,
) -> Value:
    """Checks ONNX Runtime's layout of a matrix, and gives it as a groupwise constant."""
    require(codes.dtype is U8, f"expected packed u8 codes, not {codes.dtype}")
    fractional = zeros is not None and zeros.type.is_float
    require(zeros is None or fractional or zeros.dtype is U8, "expected packed u8 or float zero points")
    zero: ZeroKind = "none" if zeros is None else "offset" if fractional else "point"
    # An offset is a product, which a half type could not hold exactly.
    scale = scale_type(F32 if fractional else scales.dtype)
    format = Format(integer(bits), zeros is None, group, scale, zero)
    rows, length = shape
    groups, stored = format.groups(length), codes.type.size // max(rows, 1)
    require(
        stored in (-(-length * bits // 8), groups * (group or length) * bits // 8),
        f"the codes {codes.type} do not hold {rows} rows of {length} values of {bits} bits",
    )

    def as_rows(value: Value, role: str, width: int) -> Recipe:
        require(value.type.size == rows * width, f"expected {rows} rows of {width} {role}, not {value.type}")
        return b.recipe(value, role).reshape((rows, width))

    parts = as_rows(codes, "codes", stored), as_rows(scales, "scales", groups)
    points = (
        as_rows(zeros, "zero points", groups if fractional else -(-groups * bits // 8)) if zeros else None
    )
    return b.shared(_Repacked(TensorType(shape, format), *parts, points, order), codes.name)


def _group_order(
    b: NodeBuilder, group_index: Value | None, length: int, group: int
) -> tuple[int, ...] | None:
    """The order of columns that brings each group together, if they are not so already."""
    if group_index is None:
        return None
    groups = b.known(group_index, "g_idx").ravel()[:length]
    order, expected = np.argsort(groups, kind="stable"), np.arange(len(groups)) // group
    require(
        len(groups) == length and np.array_equal(groups[order], expected),
        f"its g_idx must put {group} columns in each group",
    )
    return None if np.array_equal(groups, expected) else tuple(order.tolist())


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
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """2, 4 or 8 bits. `accuracy_level` 4 quantises the activations to int8; the other levels keep their dtype."""
    require(x.type.is_float and x.shape[-1:] == (K,), f"expected float rows of K = {K} values, not {x.type}")
    order = _group_order(b, group_index, K, block_size)
    weights = packed_matrix(b, (N, K), bits, block_size, codes, scales, zeros, order)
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
    bits: Literal[2, 4, 8] = 4,
) -> Value:
    """Rows of a matrix that is quantised along them. An index out of range is an error."""
    require(
        (table.rank, axis_of(gather_axis, table.rank), axis_of(quantize_axis, table.rank)) == (2, 0, 1),
        "only a matrix with gather_axis 0 and quantize_axis 1 is supported",
    )
    if table.dtype is U8:
        rows = packed_matrix(
            b, (table.shape[0], table.shape[1] * 8 // bits), bits, block_size, table, scales, zeros
        )
    else:
        parts = [b.recipe(part, "table") for part in (table, scales, zeros) if part]
        rows = b.constant(Grouped(block_size, *parts), table.name)
    return b.convert(b.gather(rows, indices), scales.dtype)
