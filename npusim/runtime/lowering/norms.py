"""Softmax and the norms over trailing axes, which have kernels. Their other forms run as their decompositions.

The kernels take f32 rows alone. Casts, gamma and beta become ordinary elementwise ops, which fuse into their
neighbours and the epilogue.
"""

from math import prod
from typing import Any

from npusim.ir import F32, U8, Builder, Extent, Op, Value, decomposition
from npusim.ir.rewrite import Match, op
from npusim.kernels.rows import norms
from npusim.ops.idioms import reshaped
from npusim.runtime.lowering.reductions import by_columns, has_short_rows
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.planning.epilogue import epilogue_of
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import CHUNK_ELEMENTS, walk
from npusim.runtime.planning.views import dense_strides

_KERNELS = {
    "softmax": norms.softmax(False),
    "log_softmax": norms.softmax(True),
    "layer_norm": norms.normalise(True),
    "rms_norm": norms.normalise(False),
}


def _trailing_axes(norm: Op) -> int:
    """How many axes it spans, if they are the last ones and a kernel can take them as one. Otherwise 0."""
    x, attrs = norm.operands[0], norm.attrs
    axes = sorted(attrs["axes"]) if "axes" in attrs else [attrs["axis"]]
    if not (x.rank and axes and x.type.size) or attrs["acc"] is not F32 or axes[0] + len(axes) != x.rank:
        return 0
    return 0 if len(axes) > 1 and any(isinstance(size, Extent) for size in x.shape[axes[0] :]) else len(axes)


def _is_plain(norm: Op) -> bool:
    x, *parameters = norm.operands
    return _trailing_axes(norm) == 1 and x.dtype is F32 and not parameters and not has_short_rows(x.shape)


@host_op
def column_major(b: Builder, x: Value) -> Value:
    """`x`, with its last axis outermost in memory."""
    return x


@lowers(column_major, may_alias=True)
def lay_by_columns(plan: Plan, op: Op) -> None:
    plan.bind(op.result, by_columns(plan, plan.view(op.operands[0])))


@host_rule(op(_KERNELS), lambda m: _trailing_axes(m.root) and not _is_plain(m.root))
def plain_rows(b: Builder, m: Match) -> Value:
    norm, (x, *parameters), count = m.root, m.root.operands, _trailing_axes(m.root)
    if count == 1 and has_short_rows(x.shape):
        # Elementwise ops keep the layout of their operands, so all of the decomposition runs across rows.
        return b.inline(decomposition(norm), [b.op(column_major, x), *parameters])[0]
    rows = b.convert(x, F32)
    rows = rows if count == 1 else reshaped(b, rows, (*x.shape[:-count], prod(x.shape[-count:])))
    last: dict[str, Any] = {"axes": (-1,)} if "axes" in norm.attrs else {}
    y = reshaped(b, b.op(norm.kind, rows, **{**norm.attrs, **last}), x.shape)
    for kind, parameter in zip(("mul", "add"), parameters):
        y = b.op(kind, y, b.convert(parameter, F32))
    return b.convert(y, x.dtype)


@lowers(*_KERNELS, accepts=_is_plain, has_epilogue=True)
def over_rows(plan: Plan, op: Op) -> None:
    x, epilogue = plan.rows(op.operands[0]), epilogue_of(plan, op.result)
    starts = x.without(len(x.shape) - 1)
    # A tensor of bytes at address 0 has each row's number as its address.
    numbers = starts._replace(address=0, dtype=U8, strides=dense_strides(starts.shape))
    rows = walk([starts, numbers], 2 * x.shape[-1] + 64)
    out, stride = epilogue.direct or (0, 4 * x.shape[-1])
    scratch = 0 if epilogue.direct else max(4 * CHUNK_ELEMENTS, stride)
    arguments = {"epsilon": op.attrs["epsilon"]} if "epsilon" in op.attrs else {}
    arguments["rows"] = rows, x.sizes[-1], epilogue.address, out, stride
    plan.call(_KERNELS[op.kind], rows.chunks, scratch, **arguments)
