"""Concatenation, gather, scatter and cache updates."""

from math import prod

from npusim.ir import F32, I32, I64, DType, Op, Shape, Value
from npusim.kernels import indexing, instructions
from npusim.runtime.lower_quantised import gather_quantised
from npusim.runtime.plan import Plan, lowers
from npusim.runtime.steps import Share, nest, nest_of, share
from npusim.runtime.views import View, axes_of, merged
from npusim.runtime.words import Word

_SCATTER_COLUMNS = 1024


def computed_in(dtype: DType) -> DType:
    return F32 if dtype.is_float else I64 if dtype is I64 else I32


@lowers("concat")
def concat(plan: Plan, op: Op) -> None:
    whole = plan.concatenation(op.result)
    axis, start = op.attrs["axis"], 0
    for operand in op.operands:
        part = plan.view(operand)
        if operand not in plan.joined:
            plan.copy(part, whole.part(axis, start, part))
        start += part.shape[axis]


def _bounds(plan: Plan, op: Op, axis: int) -> tuple[Word, Word, Word]:
    size = op.operands[0].shape[axis]
    return plan.size(size), plan.status, plan.fault(repr(op), f"is outside an axis of {size!r} entries")


def _check_indices(plan: Plan, op: Op, axis: int) -> Value:
    """The op's indices as dense i64, counted from the front. One out of range stops the run."""
    given = op.operands[1]
    checked = Value(given.type.with_element(I64), given.name)
    loops, total = nest([plan.view(given), plan.output(checked)])
    each, kernel = share(total, 2), indexing.check_indices(given.dtype.value)
    plan.call(kernel, each.chunks, nest=loops, share=each, bounds=_bounds(plan, op, axis))
    return checked


@lowers("gather")
def gather(plan: Plan, op: Op) -> None:
    (table, indices), axis = op.operands, op.attrs["axis"]
    if table.type.quantised:
        operands = table, _check_indices(plan, op, axis)
        gather_quantised(plan, Op(op.kind, operands, op.results, op.attrs, op.name, op.sources))
        return
    strides = plan.view(table).strides
    before, after = strides[:axis], strides[axis + 1 :]
    in_indices = (*[0] * axis, *plan.view(indices).strides, *[0] * len(after))
    _gather(plan, op, (*before, *[0] * indices.rank, *after), in_indices)


@lowers("gather_elements")
def gather_elements(plan: Plan, op: Op) -> None:
    x, indices = map(plan.view, op.operands)
    in_table = tuple(0 if axis == op.attrs["axis"] else stride for axis, stride in enumerate(x.strides))
    _gather(plan, op, in_table, indices.strides)


def _gather(plan: Plan, op: Op, in_table: Shape, in_indices: Shape) -> None:
    """Takes the strides that each axis of the result has in the table and in the indices."""
    (x, indices), out, axis = map(plan.view, op.operands), plan.output(op.result), op.attrs["axis"]
    if 0 in x.shape or 0 in out.shape:  # Nothing is read, but an index may still be wrong.
        _check_indices(plan, op, axis)
        return
    views = [
        out._replace(address=x.address, strides=in_table),
        out._replace(address=indices.address, dtype=indices.dtype, strides=in_indices),
        out,
    ]
    axes = merged(axes_of(views))
    run = axes.pop() if axes and axes[-1].strides == (x.itemsize, 0, x.itemsize) else None
    loops, total = nest_of(axes, [view.address for view in views])
    each = share(total, run.capacity + 4 if run else 2)
    plan.call(
        indexing.gather(indices.dtype.value),
        each.chunks,
        nest=loops,
        share=each,
        bounds=_bounds(plan, op, axis),
        stride=x.strides[axis] * x.itemsize,
        run=(run.size if run else 1) * x.itemsize,
    )


def _writable(plan: Plan, op: Op) -> list[View]:
    """The result, holding the first operand's values for now."""
    old = plan.parts(op.operands[0])
    if op in plan.in_place:
        plan.bind(op.result, *old)
    else:
        for source, target in zip(old, plan.output_parts(op.result)):
            plan.copy(source, target)
    return plan.parts(op.result)


@lowers("scatter")
def scatter(plan: Plan, op: Op) -> None:
    indices, mode = plan.view(_check_indices(plan, op, 0)), op.attrs["mode"]
    (result,) = _writable(plan, op)
    out = result if mode == "set" else plan.arranged(result, computed_in(result.dtype))
    if mode == "set":
        instruction = [instructions.copy(out.itemsize).address, 0, 1, 0, 0, 0]
    else:
        instruction = [instructions.arithmetic(mode, out.dtype.value).address, 0, 0, 1, 0, 0]
    columns = Share(prod(out.shape[1:]), _SCATTER_COLUMNS)
    plan.call(
        indexing.scatter,
        columns.chunks,
        out=out.address,
        indices=indices.address,
        rows=plan.dense(op.operands[2], out.dtype).address,
        count=indices.sizes[0],
        columns=columns,
        size=out.itemsize,
        instruction=plan.table(instruction),
    )
    if out.dtype is not result.dtype:
        plan.copy(out, result)


@lowers("update")
def update(plan: Plan, op: Op) -> None:
    axis = op.attrs["axis"]
    plan.ordered.setdefault((op.operands[1].shape[axis], op.result.shape[axis]), repr(op))
    for new, cache in zip(plan.parts(op.operands[1]), _writable(plan, op)):
        plan.copy(new, cache.part(axis, cache.sizes[axis] - new.sizes[axis], new))
