"""Operators that rearrange elements."""

from enum import IntEnum
from typing import Annotated

from npusim.frontends.flatbuffer import UINT32, Int32, Int32s
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_axis, check_rank
from npusim.frontends.tosa.registry import DATA, Ints, converts
from npusim.ir import Value, require
from npusim.ops import layout
from npusim.ops.elements import indexed_rows
from npusim.ops.idioms import reshaped


class BlockSize(IntEnum):
    """Tensors without block scales have blocks of one."""

    UNKNOWN = 0
    BLOCK_SIZE_1 = 1


Unblocked = Annotated[BlockSize, UINT32]


@converts("CONCAT", takes=DATA)
def concat(b: OperatorBuilder, first: Value, *rest: Value, axis: Int32) -> Value:
    check_axis(first, axis)
    return layout.joined(b, [first, *rest], axis)


@converts("PAD", takes=DATA)
def pad(b: OperatorBuilder, x: Value, padding: Ints, pad_const: Value) -> Value:
    require(len(padding) == 2 * x.rank and min(padding) >= 0, f"it needs {2 * x.rank} pads of at least 0")
    require(pad_const.dtype is x.dtype, f"it cannot pad {x.dtype} with {pad_const.dtype}")
    return b.padded(x, list(zip(padding[::2], padding[1::2])), layout.as_scalar(b, pad_const))


@converts("RESHAPE")
def reshape(b: OperatorBuilder, x: Value, shape: Ints) -> Value:
    return layout.flexibly_reshaped(b, x, shape)


@converts("RESHAPE_BLOCK_SCALED", takes=DATA, draft=True)
def reshape_block_scaled(b: OperatorBuilder, x: Value, shape: Ints, *, block_size: Unblocked) -> Value:
    """Only without scales."""
    return reshape(b, x, shape)


@converts("REVERSE", takes=DATA)
def reverse(b: OperatorBuilder, x: Value, *, axis: Int32) -> Value:
    check_axis(x, axis)
    return layout.flipped(b, x, axis)


@converts("SLICE", takes=DATA)
def slice_(b: OperatorBuilder, x: Value, start: Ints, size: Ints) -> Value:
    require(len(start) == len(size) == x.rank, f"{x.type} needs {x.rank} starts and sizes")
    # MLIR writes -1 for the rest of an axis.
    box = [range(at, end if count == -1 else at + count) for at, count, end in zip(start, size, x.shape)]
    inside = all(0 <= taken.start < taken.stop <= end for taken, end in zip(box, x.shape))
    require(inside, f"{list(size)} entries from {list(start)} do not lie inside {x.type}")
    return layout.cropped(b, x, box)


@converts("TILE", takes=DATA)
def tile(b: OperatorBuilder, x: Value, multiples: Ints) -> Value:
    return layout.tiled(b, x, multiples)


@converts("TRANSPOSE")
def transpose(b: OperatorBuilder, x: Value, *, perms: Int32s) -> Value:
    require(sorted(perms) == list(range(x.rank)), f"{list(perms)} is no order of the axes of {x.type}")
    return layout.transposed(b, x, perms)


def _rows(b: OperatorBuilder, values: Value, indices: Value) -> tuple[Value, Value]:
    """`[N, K, C]` as a table of rows, and the row of each of `[N, W]` indices."""
    check_rank(values, 3)
    check_rank(indices, 2, "indices")
    if values.shape[0] == indices.shape[0] == 1:
        return reshaped(b, values, values.shape[1:]), indices
    return indexed_rows(b, values, reshaped(b, indices, (*indices.shape, 1)), 1)


@converts("GATHER", takes=DATA)
def gather(b: OperatorBuilder, values: Value, indices: Value) -> Value:
    return b.gather(*_rows(b, values, indices))


@converts("ROW_GATHER", takes=DATA, draft=True)
def row_gather(b: OperatorBuilder, values: Value, indices: Value, row_count: Ints) -> Value:
    (batch, width), (count,) = indices.shape, row_count
    require(0 < count <= values.shape[1], f"{values.type} has no runs of {count} rows")
    runs = b.add(reshaped(b, indices, (batch, width, 1)), b.iota(size=count, to=indices.dtype))
    return gather(b, values, reshaped(b, runs, (batch, width * count)))


@converts("ROW_GATHER_BLOCK_SCALED", takes=DATA, draft=True)
def row_gather_block_scaled(
    b: OperatorBuilder, values: Value, indices: Value, row_count: Ints, *, block_size: Unblocked
) -> Value:
    """Only without scales."""
    return row_gather(b, values, indices, row_count)


@converts("SCATTER", takes=DATA)
def scatter(b: OperatorBuilder, values: Value, indices: Value, updates: Value) -> Value:
    table, rows = _rows(b, values, indices)
    require(updates.shape == (*indices.shape, values.shape[2]), "it needs a row of its input for each index")
    count = indices.type.size
    written = b.scatter(table, reshaped(b, rows, (count,)), reshaped(b, updates, (count, values.shape[2])))
    return reshaped(b, written, values.shape)
