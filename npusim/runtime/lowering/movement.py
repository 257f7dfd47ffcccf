"""Concatenation, gather, scatter and cache updates."""

from collections.abc import Sequence
from math import prod
from typing import Any

from npusim.ir import F32, I64, Builder, Op, Shape, Value
from npusim.ir.rewrite import Match, op, scalar
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.rows import indexing
from npusim.runtime.lowering.quantised import gather_quantised
from npusim.runtime.lowering.registry import host_rule, lowers
from npusim.runtime.planning.arguments import Argument
from npusim.runtime.planning.plan import Plan, memory_order
from npusim.runtime.planning.region import computed_in
from npusim.runtime.planning.steps import (
    Chunking,
    walk,
    walk_of,
    walk_rows,
)
from npusim.runtime.planning.views import View, axes_of, has_extent, merged

_SCATTER_COLUMNS = 1024
_MANY_ROWS = 8  # So many repay a look at how near together their indices lie.


@lowers("concat")
def concat(plan: Plan, op: Op) -> None:
    largest = max(op.operands, key=lambda x: x.type.size)
    whole = plan.concatenation(op.result, layout_like(plan.view(largest)))
    axis, start = op.attrs["axis"], 0
    for operand in op.operands:
        part = plan.view(operand)
        if (op, operand) not in plan.joined:
            plan.copy(part, whole.part(axis, start, part))
        start += part.shape[axis]


@host_rule(
    op("quantize_linear", op("concat").named("joined"), scalar("scale"), scalar("zero")),
    lambda m: m["joined"].shape == m.root.result.shape,
)
def quantise_parts(b: Builder, m: Match) -> Value:
    """Each part is then quantised where it is made, and only codes are moved."""
    concat = m.op("joined")
    return b.concat(*(b.quantize_linear(x, m["scale"], m["zero"]) for x in concat.operands), **concat.attrs)


def _bounds(plan: Plan, op: Op, axis: int) -> tuple[Argument, Argument, Argument]:
    size = op.operands[0].shape[axis]
    return plan.size(size), plan.status, plan.fault(repr(op), f"is outside an axis of {size!r} entries")


def checked_indices(plan: Plan, op: Op, axis: int, operand: int = 1) -> Value:
    """The op's indices as dense i64, counted from the front. One out of range stops the run."""
    given = op.operands[operand]
    checked = Value(given.type.with_element(I64), given.name)
    rows = walk([plan.view(given), plan.output(checked)], 2)
    plan.call(
        indexing.check_indices(given.dtype.value), rows.chunks, rows=rows, bounds=_bounds(plan, op, axis)
    )
    return checked


@lowers("gather")
def gather(plan: Plan, op: Op) -> None:
    (table, indices), axis = op.operands, op.attrs["axis"]
    if table.type.quantised:
        operands = table, checked_indices(plan, op, axis)
        gather_quantised(plan, Op(op.kind, operands, op.results, op.attrs, op.name, op.sources))
        return
    x = plan.view(table)
    if indices.rank > 1 and axis < table.rank - 1 and 4 * op.result.type.size >= table.type.size:
        x = plan.rows(table)  # Whole rows move so much faster that it pays to transpose the table first.
    order = layout_like(x) if indices.rank == 1 else list(range(op.result.rank))
    out, rows = plan.output(op.result, order), prod(x.without(axis).shape)
    along_rows = indices.rank == 1 and order[-1] == axis and x.strides[axis] == 1 and x.shape[axis]
    if along_rows and x.itemsize <= 4 and rows >= _MANY_ROWS:
        checked = plan.view(checked_indices(plan, op, axis)).address
        kernel = indexing.gather_columns(x.itemsize)
        over_columns(plan, kernel, x.transpose(order), out.transpose(order), indices=checked)
        return
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    in_indices = (*[0] * axis, *plan.view(indices).strides, *[0] * len(after))
    _gather(plan, op, x, out, order, (*before, *[0] * indices.rank, *after), in_indices)


def layout_like(x: View) -> list[int]:
    """The order of a result's axes. An image with its channels last stays so, and whole pixels are moved."""
    return memory_order(x) if not x.has_dense_rows and all(x.strides) else list(range(len(x.shape)))


def over_columns(plan: Plan, kernel: Kernel, x: View, out: View, **arguments: Any) -> None:
    rows = walk_rows([x, out], out.shape[-1], _MANY_ROWS)
    plan.call(kernel, rows.chunks, columns=(rows, x.sizes[-1], out.sizes[-1]), **arguments)


@lowers("gather_elements")
def gather_elements(plan: Plan, op: Op) -> None:
    x, indices = map(plan.view, op.operands)
    in_table = tuple(0 if axis == op.attrs["axis"] else stride for axis, stride in enumerate(x.strides))
    _gather(plan, op, x, plan.output(op.result), range(op.result.rank), in_table, indices.strides)


def _gather(
    plan: Plan, op: Op, x: View, out: View, order: Sequence[int], in_table: Shape, in_indices: Shape
) -> None:
    """Takes the strides that each axis of the result has in the table and in the indices."""
    indices, axis = plan.view(op.operands[1]), op.attrs["axis"]
    if 0 in x.shape or 0 in out.shape:  # Nothing is read, but an index may still be wrong.
        checked_indices(plan, op, axis)
        return
    views = [
        out._replace(address=x.address, strides=in_table),
        out._replace(address=indices.address, dtype=indices.dtype, strides=in_indices),
        out,
    ]
    axes = merged(axes_of([view.transpose(order) for view in views]))
    run = axes.pop() if axes and axes[-1].strides == (x.itemsize, 0, x.itemsize) else None
    rows = walk_of(axes, [view.address for view in views], run.capacity + 4 if run else 2)
    sizes = {"stride": x.strides[axis] * x.itemsize, "run": (run.size if run else 1) * x.itemsize}
    plan.call(
        indexing.gather(indices.dtype.value), rows.chunks, rows=rows, bounds=_bounds(plan, op, axis), **sizes
    )


def _writable(plan: Plan, op: Op) -> list[View]:
    """The result, holding the first operand's values for now."""
    old = plan.parts(op.operands[0])
    if op in plan.in_place:
        plan.bind(op.result, *old)
        plan.overwrites += 1
    else:
        for source, target in zip(old, plan.output_parts(op.result)):
            plan.copy(source, target)
    return plan.parts(op.result)


def _lies_transposed(plan: Plan, scatter: Op) -> bool:
    """Whether its f32 rows are columns in memory, as those of `col2im` are."""
    rows = scatter.operands[2]
    if (
        rows.rank != 2
        or rows.dtype is not F32
        or scatter in plan.in_place
        or any(map(has_extent, scatter.operands))
    ):
        return False
    return min(rows.shape) > 1 and plan.view(rows).transpose((1, 0)).is_dense


@lowers("scatter")
def scatter(plan: Plan, op: Op) -> None:
    indices, mode = plan.view(checked_indices(plan, op, 0)), op.attrs["mode"]
    if mode != "set" and _lies_transposed(plan, op):
        out, rows = plan.output(op.result, (1, 0)), plan.view(op.operands[2])
        plan.copy(plan.view(op.operands[0]), out)
        columns = Chunking(out.shape[1], _MANY_ROWS)
        plan.call(
            indexing.scatter_columns(mode), columns.chunks,
            out=out.address, size=out.shape[0], indices=indices.address, rows=rows.address, count=rows.shape[0],
            columns=columns,
        )  # fmt: skip
        return
    (result,) = _writable(plan, op)
    out = result if mode == "set" else plan.arranged(result, computed_in(result.dtype))
    columns = Chunking(prod(out.shape[1:]), _SCATTER_COLUMNS)
    plan.call(
        indexing.scatter(mode, f"i{8 * out.itemsize}" if mode == "set" else out.dtype.value),
        columns.chunks,
        out=out.address,
        indices=indices.address,
        rows=plan.dense(op.operands[2], out.dtype).address,
        count=indices.sizes[0],
        columns=columns,
    )
    if out.dtype is not result.dtype:
        plan.copy(out, result)


@lowers("update")
def update(plan: Plan, op: Op) -> None:
    axis = op.attrs["axis"]
    plan.ordered.setdefault((op.operands[1].shape[axis], op.result.shape[axis]), repr(op))
    for new, cache in zip(plan.parts(op.operands[1]), _writable(plan, op)):
        plan.copy(new, cache.part(axis, cache.sizes[axis] - new.sizes[axis], new))
