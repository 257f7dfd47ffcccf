"""Ops that reduce, accumulate or sort along axes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import BOOL, I64, U8, Value, require
from npusim.ops.idioms import reduced, reshaped, sliced
from npusim.ops.layout import axes_of, axis_of, running_sum

# Reduces each of the axes to size 1.
Reducer = Callable[[NodeBuilder, Value, Sequence[int]], Value]


def _plain(kind: str) -> Reducer:
    def reducer(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
        if x.dtype is BOOL and kind in ("max", "min"):
            return b.convert(reduced(b, b.cast(x, to=U8), kind, axes), BOOL)
        # Axes that are reduced one after another must not round to a half type in between.
        wide = as_float(b, x) if x.type.is_float and len(axes) > 1 and kind in ("sum", "prod") else x
        return b.convert(reduced(b, wide, kind, axes), x.dtype)

    return reducer


summed = _plain("sum")


def _mean(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    if x.type.is_float:
        return b.mean(x, axes=axes) if axes else x
    total = reduced(b, b.convert(x, I64), "sum", axes)
    return b.convert(b.div(total, prod(x.shape[axis] for axis in axes)), x.dtype)


def _l1(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    return summed(b, b.abs(x), axes)


def _sum_square(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    wide = as_float(b, x) if x.type.is_float else x
    return b.convert(reduced(b, b.mul(wide, wide), "sum", axes), x.dtype)


def _l2(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.convert(b.sqrt(_sum_square(b, as_float(b, x), axes)), x.dtype)


def _log_sum_exp(b: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    if x.type.is_float:
        return b.log_sum_exp(x, axes=axes)
    return b.convert(b.log_sum_exp(as_float(b, x), axes=axes), x.dtype)


def _kept(b: NodeBuilder, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    return x if keepdims else reshaped(b, x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduce(
    reducer: Reducer,
    b: NodeBuilder,
    x: Value,
    axes: Ints = (),
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    counted = sorted(axes_of(axes, x.rank)) if axes or noop_with_empty_axes else range(x.rank)
    return _kept(b, reducer(b, x, counted), counted, keepdims)


_REDUCERS: dict[str, Reducer] = {name: _plain(name.lower()) for name in ("Sum", "Prod", "Max", "Min")}
_REDUCERS |= {"Mean": _mean, "L1": _l1, "L2": _l2, "SumSquare": _sum_square, "LogSumExp": _log_sum_exp}
for name, reducer in _REDUCERS.items():
    converts(f"Reduce{name}")(partial(_reduce, reducer))


@converts("GlobalAveragePool")
def global_average_pool(b: NodeBuilder, x: Value) -> Value:
    return _mean(b, x, range(2, x.rank))


@converts("GlobalMaxPool")
def global_max_pool(b: NodeBuilder, x: Value) -> Value:
    return reduced(b, x, "max", range(2, x.rank))


def _arg(
    kind: str,
    b: NodeBuilder,
    x: Value,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
) -> Value:
    axis = axis_of(axis, x.rank)
    return _kept(b, b.arg_reduce(x, kind=kind, axis=axis, last=select_last_index), [axis], keepdims)


converts("ArgMax")(partial(_arg, "max"))
converts("ArgMin")(partial(_arg, "min"))


@converts("CumSum")
def cumsum(b: NodeBuilder, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return running_sum(b, x, axis, exclusive, reverse)


@converts("TopK", ignores=["sorted"])
def top_k(b: NodeBuilder, x: Value, k: int, *, axis: int = -1, largest: bool = True) -> list[Value]:
    axis = axis_of(axis, x.rank)
    require(0 <= k <= x.shape[axis], f"k is {k}, but axis {axis} has {x.shape[axis]} entries")
    ordered = b.emit("sort", [x], {"axis": axis, "descending": largest})
    return [sliced(b, result, axis, 0, k) for result in ordered.results]
