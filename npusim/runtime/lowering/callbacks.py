"""Ops whose bits a plugin's own Python function gives. The driver calls it as it would a kernel."""

import ctypes
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Builder, Graph, Op, Value, definition, require
from npusim.ir.rewrite import Match, op
from npusim.kernels import driver
from npusim.kernels.codegen.jit import C_SIGNATURE, Kernel
from npusim.ops.reference import own_result
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.views import View


@host_op
def callback(b: Builder, *operands: Value, body: Graph) -> Value:
    """The one op of `body`. Wrapping gives every plugin's ops one kind, and so one lowering."""
    return b.inline(body, operands)[0]


@host_rule(op(None).where(lambda x: definition(x.kind).arithmetic))
def wrap(b: Builder, m: Match) -> Value:
    root, inner = m.root, Builder()
    require(len(root.results) == 1, f"{root!r} has an arithmetic of its own, and so must have one result")
    inputs = [inner.input(f"in{index}", x.shape, x.dtype) for index, x in enumerate(root.operands)]
    body = inner.build({"out": inner.copy(root, inputs).result})
    return b.emit(callback, root.operands, {"body": body}).result


class _Callback(Kernel):
    """Its arguments are the run's status, then the address and the valid sizes of each tensor."""

    def __init__(self, op: Op, views: list[View], plan: Plan) -> None:
        self.name, self._op, self._views, self._problem = op.kind, op, views, ""
        self._thunk = C_SIGNATURE(self._run)
        self._address = ctypes.cast(self._thunk, ctypes.c_void_p).value or 0
        # The plan's faults outlive planning, and so keep this object alive too.
        self._fault = plan.fault(op.name, lambda: self._problem)

    def pack(self, arguments: Mapping[str, Any]) -> list[Any]:
        return [arguments["status"], *(word for view in self._views for word in (view.address, *view.sizes))]

    def _run(self, arguments: int, chunk: int | None, scratch: int | None) -> None:
        words = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_int64))
        try:
            *operands, result = self._tensors(iter(words[1 : 1 + sum(1 + len(x.shape) for x in self._views)]))
            result[...] = own_result(self._op, operands, result.shape)
        except BaseException as error:  # nothing can be raised through machine code
            self._problem = str(error) if isinstance(error, NpusimError) else f"it was stopped by {error!r}"
            ctypes.cast(words[0], ctypes.POINTER(ctypes.c_int64))[driver.FAULT] = self._fault

    def _tensors(self, words: Iterator[int]) -> Iterator[Array]:
        for view in self._views:
            memory = (ctypes.c_char * (prod(view.shape) * view.itemsize)).from_address(next(words))
            whole = np.frombuffer(memoryview(memory), view.dtype.numpy).reshape(view.shape)
            valid = tuple(slice(next(words)) for _ in view.shape)
            yield whole[valid] if valid else whole


@lowers(callback)
def call_back(plan: Plan, op: Op) -> None:
    views = [*map(plan.dense, op.operands), plan.output(op.result)]
    plan.call(
        _Callback(op.attrs["body"].ops[0], views, plan), int(op.result.type.size > 0), status=plan.status
    )
