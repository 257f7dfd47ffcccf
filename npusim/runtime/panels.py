"""Puts the right-hand operand of a product into panels: a constant once, anything else on each run."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import I8, U8, Array, Data, DType, Extent, Shape, TensorType, Value
from npusim.kernels import packing
from npusim.kernels.isa import current_isa
from npusim.kernels.jit import Kernel
from npusim.kernels.panels import STRIP, CodeLayout, panel_count, panel_width, round_up
from npusim.quant import Format, Quantised
from npusim.runtime.pages import weight_memory
from npusim.runtime.plan import Plan
from npusim.runtime.steps import nest
from npusim.runtime.views import View, dense_strides
from npusim.runtime.words import Word, ceil_div

_BLOCK_ELEMENTS = 1 << 19  # of a constant at a time, so that quantising it stays within the cache

Reader = Callable[[Shape, slice], Data]
"""Gives, for a batch index, some columns of a constant matrix as `[columns, depth]`."""


class Panels(NamedTuple):
    matrices: View  # where each matrix of the batch starts
    panel_bytes: int  # from one to the next
    pitch: int | None = None  # If they were left in a row-major matrix: the elements from row to row.


@dataclass(frozen=True)
class Form:
    """Matrices of one element type and depth, as panels."""

    element: DType | Format
    depth: int
    small: bool = False  # as for `Dot`

    @property
    def layout(self) -> CodeLayout:
        assert isinstance(self.element, Format)
        return CodeLayout(current_isa(), self.element, self.depth)

    @property
    def panel_bytes(self) -> int:
        if isinstance(self.element, Format):
            return self.layout.panel_bytes
        if self.element in (I8, U8):
            return (4 + round_up(self.depth, 4)) * panel_width(current_isa())
        return self.depth * self.element.numpy.itemsize * panel_width(current_isa())

    def packer(self, parts: list[View]) -> tuple[Kernel, dict[str, Any]]:
        """The kernel that packs the arrays of `[..., columns, depth]`, and its own arguments."""
        if isinstance(self.element, Format):
            strides = (*(part.strides[-2] * part.itemsize for part in _with_zeros(parts)),)
            kernel = packing.pack_codes(self.element.bits, self.element.zero)
            return kernel, {"strides": strides, "groups": self.layout.groups}
        (matrix,) = parts
        plain = (matrix.sizes[-1], *matrix.strides[-2:])
        if self.element in (I8, U8):
            return packing.pack_integers(self.element is I8, self.small), {"plain": plain}
        return packing.pack_floats(self.element.bits), {"plain": plain}


def is_weight(value: Value) -> bool:
    """Whether a value can be packed ahead of time."""
    return value.recipe is not None and not any(isinstance(size, Extent) for size in value.shape)


def matrix_panels(plan: Plan, value: Value, transposed: bool, small: bool = False) -> Panels:
    """The panels of `[..., columns, depth]` if `transposed`, else of `[..., depth, columns]`."""
    order = (*range(value.rank - 2), *((value.rank - 2, value.rank - 1)[:: 1 if transposed else -1]))
    if value.recipe is None or not is_weight(value):
        key = ("panels", value, transposed)
        if key not in plan.memo:
            form = Form(value.type.element, int(value.shape[order[-1]]))
            plan.memo[key] = pack_each_run(plan, form, [part.transpose(order) for part in plan.parts(value)])
        panels: Panels = plan.memo[key]
        return panels
    recipe = value.recipe.transpose(order)

    def read(batch: Shape, columns: slice) -> Data:
        return recipe.read(*(slice(i, i + 1) for i in batch), columns)[(0,) * len(batch)]

    return pack_once(plan, value, transposed, recipe.type, read, small)


def panels_in_place(view: View) -> Panels | None:
    """`[..., depth, columns]` as it lies, if its rows are whole strips."""
    isa, batch = current_isa(), range(len(view.shape) - 2)
    if not view.has_dense_rows or view.shape[-1] % (STRIP * isa.lanes):
        return None
    return Panels(view.transpose(batch), panel_width(isa) * view.itemsize, view.strides[-2])


def pack_each_run(plan: Plan, form: Form, parts: list[View]) -> Panels:
    """Adds a step that packs the arrays of `[..., columns, depth]`."""
    if len(parts) > 1:
        parts = [part if part.has_dense_rows else plan.arranged(part) for part in parts]
    elif not (parts[0].has_dense_rows or parts[0].strides[-2] == 1):
        parts = [plan.arranged(parts[0])]
    *batch, columns, _ = parts[0].shape
    size = panel_count(current_isa(), columns) * form.panel_bytes
    target = _starts(plan.buffer(prod(batch) * size), tuple(batch), size)
    loops, count = nest([*(part.transpose(range(len(batch))) for part in _with_zeros(parts)), target])
    valid = parts[0].sizes[-2]
    panels = ceil_div(valid, panel_width(current_isa()))
    kernel, arguments = form.packer(parts)
    plan.call(kernel, count * panels, job=(loops, valid, panels, form.panel_bytes), **arguments)
    return Panels(target, form.panel_bytes)


def pack_once(plan: Plan, value: Value, key: Hashable, type: TensorType, read: Reader, small: bool) -> Panels:
    """Makes a weight of the matrices that `read` gives, which stand for `value` in the way that `key` names."""
    *batch, columns, depth = type.shape
    form = Form(type.element, depth, small)
    address = plan.weight(value, ("panels", key), partial(_make, form, tuple(batch), columns, read))
    size = panel_count(current_isa(), columns) * form.panel_bytes
    return Panels(_starts(address, tuple(batch), size), form.panel_bytes)


def _starts(address: Word, batch: Shape, size: int) -> View:
    return View(address, U8, batch, tuple(size * stride for stride in dense_strides(batch)), batch)


def _with_zeros(parts: list[View]) -> list[View]:
    """A format without zeros never reads them, so its scales can stand in."""
    return [*parts, parts[1]] if len(parts) == 2 else parts


def _make(form: Form, batch: Shape, columns: int, read: Reader) -> Array:
    isa = current_isa()
    width, step = panel_width(isa), round_up(max(1, _BLOCK_ELEMENTS // max(1, form.depth)), STRIP * isa.lanes)
    shape = (*batch, panel_count(isa, columns), form.panel_bytes)
    packed = weight_memory(prod(shape)).reshape(shape)
    packed[..., columns // width :, :] = 0  # Stray subnormals in the padding could slow the arithmetic.
    for index in np.ndindex(batch):
        for first in range(0, columns, step):
            _pack_now(form, read(index, slice(first, first + step)), packed[index][first // width :])
    return packed


def _pack_now(form: Form, block: Data, target: Array) -> None:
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
    panels = -(-columns // panel_width(current_isa()))
    kernel, arguments = form.packer(parts)
    job = ((1, axes.ctypes.data, addresses.ctypes.data), columns, panels, form.panel_bytes)
    kernel.run(panels, job=job, **arguments)
