"""Views, which only change strides, and the two ops that have no operand."""

import numpy as np

from npusim.ir import Op, Source, Value
from npusim.runtime.lowering.registry import lowers
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.views import View


@lowers("reshape", may_alias=True)
def reshape(plan: Plan, op: Op) -> None:
    source, type = op.operands[0], op.result.type
    if view := plan.view(source).reshape(type.capacity, plan.sizes(type.shape)):
        plan.bind(op.result, view)
    else:
        plan.copy(plan.view(source), plan.at(plan.output(op.result).address, source.type))


@lowers("transpose", may_alias=True)
def transpose(plan: Plan, op: Op) -> None:
    plan.bind(op.result, plan.view(op.operands[0]).transpose(op.attrs["perm"]))


@lowers("slice", may_alias=True)
def slice_(plan: Plan, op: Op) -> None:
    x = plan.view(op.operands[0])
    offset = sum(start * stride for start, stride in zip(op.attrs["starts"], x.strides)) * x.itemsize
    strides = tuple(step * stride for step, stride in zip(op.attrs["steps"], x.strides))
    type = op.result.type
    plan.bind(op.result, View(x.address + offset, x.dtype, type.capacity, strides, plan.sizes(type.shape)))


@lowers("broadcast", may_alias=True)
def broadcast(plan: Plan, op: Op) -> None:
    type = op.result.type
    plan.bind(op.result, plan.view(op.operands[0]).broadcast(type.capacity, plan.sizes(type.shape)))


@lowers("iota")
def iota(plan: Plan, op: Op) -> None:
    type = op.result.type
    numbers = Source(
        type, lambda box: np.arange(box[0].start, box[0].stop, box[0].step).astype(type.dtype.numpy)
    )
    plan.bind(op.result, plan.view(Value(type, op.name, recipe=numbers)))


@lowers("extent")
def extent(plan: Plan, op: Op) -> None:
    # The low half of a word comes first on every host that LLVM's JIT and Numba support.
    plan.bind(op.result, plan.at(plan.table([plan.size(op.attrs["of"])]), op.result.type))
