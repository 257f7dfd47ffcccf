"""Puts the right-hand operand of a product into panels: a constant once, anything else on each run."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import I8, U8, Array, Data, DType, Shape, TensorType, Value
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix import packing
from npusim.kernels.matrix.panels import STRIP, code_layout, panel_count, panel_width, round_up
from npusim.quant import Format, Quantised
from npusim.runtime.pages import streamed_memory
from npusim.runtime.planning.arguments import Argument, ceil_div
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import nest
from npusim.runtime.planning.views import View, dense_strides

_BLOCK_ELEMENTS = 1 << 19  # of a constant at a time, so that quantising it stays within the cache


class Constant(NamedTuple):
    """Matrices of `[..., columns, depth]` that stand for `value` in the way that `key` names."""

    value: Value
    key: Hashable
    type: TensorType
    read: Callable[[Shape, slice], Data]  # some columns of the matrix at a batch index

    def blocks(self) -> Iterator[tuple[Shape, int, Data]]:
        """All columns, in whole strips: each block with its batch index and its first column."""
        *batch, columns, depth = self.type.shape
        step = round_up(max(1, _BLOCK_ELEMENTS // max(1, depth)), STRIP * current_isa().lanes)
        for index in np.ndindex(*batch):
            for first in range(0, columns, step):
                yield index, first, self.read(index, slice(first, first + step))


class Variable(NamedTuple):
    """Matrices of `[..., columns, depth]` that are known only when the graph runs."""

    type: TensorType
    parts: tuple[View, ...]


Matrices = Constant | Variable


class Panels(NamedTuple):
    matrices: View  # where each matrix of the batch starts
    apart: int  # bytes from panel to panel, or from stream to stream


class _Packer(NamedTuple):
    element: DType | Format
    depth: int

    @property
    def chunk_columns(self) -> int:
        return STRIP * current_isa().lanes if isinstance(self.element, Format) else panel_width(current_isa())

    def extent(self, columns: int) -> tuple[int, int]:
        """`Panels.apart`, and the bytes of a matrix."""
        if isinstance(self.element, Format):
            return code_layout(self.element, self.depth).extent(columns)
        column = (
            4 + round_up(self.depth, 4) if self.element in (I8, U8) else self.depth * self.element.bits // 8
        )
        apart = column * panel_width(current_isa())
        return apart, apart * panel_count(current_isa(), columns)

    def packer(self, parts: Sequence[View]) -> tuple[Kernel, dict[str, Any]]:
        """The kernel that packs the arrays of `[..., columns, depth]`, and its own arguments."""
        if isinstance(self.element, Format):
            strides = (*(part.strides[-2] * part.itemsize for part in _with_zeros(parts)),)
            layout = code_layout(self.element, self.depth)
            return packing.pack_codes(layout.dot.bits, self.element.zero), {
                "strides": strides,
                "groups": layout.groups,
            }
        (matrix,) = parts
        plain = (matrix.sizes[-1], *matrix.strides[-2:])
        if self.element in (I8, U8):
            return packing.pack_integers(self.element is I8), {"plain": plain}
        return packing.pack_floats(self.element.bits), {"plain": plain}


def columns_first(rank: int, transposed: bool) -> Shape:
    """The order of axes that turns a right-hand operand into `[..., columns, depth]`."""
    *batch, rows, columns = range(rank)
    return (*batch, rows, columns) if transposed else (*batch, columns, rows)


def matrices_of(plan: Plan, value: Value, transposed: bool) -> Matrices:
    order = columns_first(value.rank, transposed)
    if value.recipe is None or value.shape != value.type.capacity:
        type = value.type.with_shape(tuple(value.type.capacity[axis] for axis in order))
        return Variable(type, tuple(part.transpose(order) for part in plan.parts(value)))
    recipe = value.recipe.transpose(order)

    def read(index: Shape, wanted: slice) -> Data:
        return recipe.read(*(slice(i, i + 1) for i in index), wanted)[(0,) * len(index)]

    return Constant(value, transposed, recipe.type, read)


def pack(plan: Plan, matrices: Matrices) -> Panels:
    """Makes a weight of a constant, or else adds a step."""
    shape = matrices.type.shape
    layout = _Packer(matrices.type.element, shape[-1])
    apart, size = layout.extent(shape[-2])
    if isinstance(matrices, Constant):
        address = plan.weight(matrices.value, ("panels", matrices.key), partial(_make, layout, matrices))
        return Panels(starts(address, shape[:-2], size), apart)
    target = Panels(starts(plan.buffer(prod(shape[:-2]) * size), shape[:-2], size), apart)
    _pack_each_run(plan, layout, readable(plan, matrices.parts), target)
    return target


def packed(block: Array) -> Array:
    """The panels of a plain matrix of `[columns, depth]`, a row of bytes for each."""
    layout = _Packer(DType.of(block.dtype), block.shape[1])
    apart, size = layout.extent(len(block))
    panels = np.zeros(size, np.uint8)
    _pack_now(layout, block, panels, 0, apart)
    return panels.reshape(-1, apart)


def with_dense_rows(plan: Plan, parts: Sequence[View]) -> list[View]:
    return [part if part.has_dense_rows else plan.arranged(part) for part in parts]


def readable(plan: Plan, parts: Sequence[View]) -> Sequence[View]:
    """Packing reads quantised matrices along their depth, and plain ones along either axis."""
    return parts if len(parts) == 1 and parts[0].strides[-2] == 1 else with_dense_rows(plan, parts)


def _pack_each_run(plan: Plan, layout: _Packer, parts: Sequence[View], target: Panels) -> None:
    batch, columns = range(len(target.matrices.shape)), parts[0].sizes[-2]
    loops, count = nest([*(part.transpose(batch) for part in _with_zeros(parts)), target.matrices])
    kernel, arguments = layout.packer(parts)
    chunks = count * ceil_div(columns, layout.chunk_columns)
    plan.call(kernel, chunks, job=(loops, columns, 0, target.apart), **arguments)


def starts(address: Argument, batch: Shape, size: int) -> View:
    """Where each of a batch of matrices of `size` bytes starts."""
    return View(address, U8, batch, tuple(size * stride for stride in dense_strides(batch)), batch)


def _with_zeros(parts: Sequence[View]) -> Sequence[View]:
    """A format without zeros never reads them, so its scales can stand in."""
    return [*parts, parts[1]] if len(parts) == 2 else parts


def _make(layout: _Packer, constant: Constant) -> Array:
    *batch, columns, _ = constant.type.shape
    apart, size = layout.extent(columns)
    matrices = streamed_memory(prod(batch) * size).reshape(*batch, size)
    if not constant.type.quantised:  # Stray subnormals in the padding could slow the arithmetic.
        matrices[..., columns // layout.chunk_columns * apart :] = 0
    for index, first, block in constant.blocks():
        _pack_now(layout, block, matrices[index], first, apart)
    return matrices


def _pack_now(layout: _Packer, block: Data, target: Array, first: int, apart: int) -> None:
    if isinstance(block, Quantised):
        arrays = list(map(np.ascontiguousarray, block.arrays))
    else:
        arrays = [block if block.itemsize in block.strides else np.ascontiguousarray(block)]
    parts = [
        View(x.ctypes.data, DType.of(x.dtype), x.shape, tuple(s // x.itemsize for s in x.strides), x.shape)
        for x in arrays
    ]
    axes = np.array([1, 0, 0, 0, 0], np.int64)
    addresses = np.array([*(part.address for part in _with_zeros(parts)), target.ctypes.data], np.int64)
    columns = block.shape[0]
    kernel, arguments = layout.packer(parts)
    job = ((1, axes.ctypes.data, addresses.ctypes.data), columns, first, apart)
    kernel.run(-(-columns // layout.chunk_columns), job=job, **arguments)
