"""Softmax and the norms over trailing axes, which have kernels. Their other forms run as their decompositions.

Each is first rewritten around an op of the host's own on f32 rows. The casts, gamma and beta are then
ordinary elementwise ops, which fuse into their neighbours and the epilogue.
"""

from math import prod
from typing import Any

from npusim.ir import F32, U8, Builder, Extent, Graph, Op, Value, decomposition
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.rows import norms
from npusim.ops.idioms import reshaped
from npusim.runtime.lowering.reductions import by_columns, has_short_rows
from npusim.runtime.planning.plan import Plan, lowers
from npusim.runtime.planning.steps import CHUNK_ELEMENTS, nest, share
from npusim.runtime.planning.views import dense_strides

KINDS = ("softmax", "log_softmax", "layer_norm", "rms_norm")


def host_form(op: Op) -> Graph | None:
    """A graph that gives the bits of one of `KINDS` more quickly than its decomposition, if there is one."""
    source, attrs = op.operands[0], op.attrs
    axes = sorted(attrs["axes"]) if "axes" in attrs else [attrs["axis"]]
    if not (source.rank and axes and source.type.size) or attrs["acc"] is not F32:
        return None
    rows, columns = source.shape[: axes[0]], source.shape[axes[0] :]
    if len(columns) != len(axes) or (len(axes) > 1 and any(isinstance(size, Extent) for size in columns)):
        return None
    b = Builder()
    x, *parameters = (
        b.input(f"in{index}", value.shape, value.dtype) for index, value in enumerate(op.operands)
    )
    if len(axes) == 1 and has_short_rows(source.shape):
        (y,) = b.inline(decomposition(op), [_host_op(b, "host_by_columns", x, op), *parameters])
        return b.build({"out": y})
    x = b.convert(x, F32) if len(axes) == 1 else reshaped(b, b.convert(x, F32), (*rows, prod(columns)))
    y = reshaped(b, _host_op(b, f"host_{op.kind}", x, op), source.shape)
    for kind, parameter in zip(("mul", "add"), parameters):
        y = b.op(kind, y, b.convert(parameter, F32))
    return b.build({"out": b.convert(y, source.dtype)})


def _host_op(b: Builder, kind: str, x: Value, like: Op) -> Value:
    b.ops.append(op := Op(kind, (x,), (), like.attrs, like.name, like.sources))
    op.results = (Value(x.type, like.name, op),)
    return op.result


@lowers("host_by_columns")
def lay_by_columns(plan: Plan, op: Op) -> None:
    """Elementwise ops keep the layout of their operands, so all of a decomposition then runs across rows."""
    plan.bind(op.result, by_columns(plan, plan.view(op.operands[0])))


@lowers("host_softmax", "host_log_softmax")
def softmax(plan: Plan, op: Op) -> None:
    _over_rows(plan, op, norms.softmax(op.kind == "host_log_softmax"))


@lowers("host_layer_norm", "host_rms_norm")
def normalise(plan: Plan, op: Op) -> None:
    _over_rows(plan, op, norms.normalise(op.kind == "host_layer_norm"), epsilon=op.attrs["epsilon"])


def _over_rows(plan: Plan, op: Op, kernel: Kernel, **arguments: Any) -> None:
    x, epilogue = plan.rows(op.operands[0]), plan.epilogue(op.result)
    starts = x.without(len(x.shape) - 1)
    # A tensor of bytes at address 0 has each row's number as its address.
    numbers = starts._replace(address=0, dtype=U8, strides=dense_strides(starts.shape))
    loops, total = nest([starts, numbers])
    each = share(total, 2 * x.shape[-1] + 64)
    out, stride = epilogue.direct or (0, 4 * x.shape[-1])
    rows = (loops, each, x.sizes[-1], epilogue.address, out, stride)
    plan.call(
        kernel,
        each.chunks,
        scratch=0 if epilogue.direct else max(4 * CHUNK_ELEMENTS, stride),
        rows=rows,
        **arguments,
    )
