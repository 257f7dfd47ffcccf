"""Concatenation, gather, scatter and cache updates."""

from math import prod

from npusim.ir import F32, I32, I64, DType, Op, Value
from npusim.kernels import indexing, instructions
from npusim.runtime.lower_quantised import gather_quantised
from npusim.runtime.plan import Plan, lowers
from npusim.runtime.steps import Share, nest, nest_of, share
from npusim.runtime.views import View, axes_of, merged

_SCATTER_COLUMNS = 1024


def computed_in(dtype: DType) -> DType:
    return F32 if dtype.is_float else I64 if dtype is I64 else I32


@lowers("concat")
def concat(plan: Plan, op: Op) -> None:
    whole = plan.view(op.result) if plan.is_placed(op.result) else plan.output(op.result)
    axis, start = op.attrs["axis"], 0
    for operand in op.operands:
        part = plan.view(operand)
        if operand not in plan.joined:
            plan.copy(part, whole.part(axis, start, part))
        start += part.shape[axis]


def _check_indices(plan: Plan, op: Op, axis: int) -> Value:
    """The op's indices as dense i64, counted from the front. One out of range stops the run."""
    given, size = op.operands[1], op.operands[0].shape[axis]
    checked = Value(given.type.with_element(I64), given.name)
    loops, total = nest([plan.view(given), plan.output(checked)])
    each = share(total, 2)
    plan.call(
        indexing.check_indices,
        each.chunks,
        nest=loops,
        share=each,
        wide=int(given.dtype is I64),
        size=plan.size(size),
        status=plan.status,
        fault=plan.fault(repr(op), f"is outside an axis of {size!r} entries"),
    )
    return checked


@lowers("gather")
def gather(plan: Plan, op: Op) -> None:
    table, axis = op.operands[0], op.attrs["axis"]
    checked = _check_indices(plan, op, axis)
    if table.type.quantised:
        gather_quantised(plan, Op(op.kind, (table, checked), op.results, op.attrs, op.name, op.sources))
        return
    x, indices, out = plan.view(table), plan.view(checked), plan.output(op.result)
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    views = [
        out._replace(address=x.address, strides=(*before, *[0] * checked.rank, *after)),
        View(indices.address, I64, out.shape, (*[0] * axis, *indices.strides, *[0] * len(after)), out.sizes),
        out,
    ]
    axes = merged(axes_of(views))
    run = axes.pop() if axes and axes[-1].strides == (x.itemsize, 0, x.itemsize) else None
    loops, total = nest_of(axes, [view.address for view in views])
    each = share(total, run.capacity + 4 if run else 2)
    size = (run.size if run else 1) * x.itemsize
    plan.call(
        indexing.gather, each.chunks, nest=loops, share=each, stride=x.strides[axis] * x.itemsize, run=size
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
        instruction = [instructions.copy(out.itemsize).address, 0, 1, 0, 0]
    else:
        instruction = [instructions.arithmetic(mode, out.dtype.value).address, 0, 0, 1, 0]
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
