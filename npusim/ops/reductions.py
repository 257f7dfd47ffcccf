"""Primitives that work along one axis."""

from collections.abc import Callable, Sequence
from math import log2
from typing import Any, Literal

import numpy as np

from npusim.ir import BOOL, F16, F32, I64, Array, Axis, DType, Op, TensorType, require
from npusim.ops.bounds import Arithmetic, Bound
from npusim.ops.bounds.interval import Enclosure, as_bound
from npusim.ops.bounds.sums import multiplied, summed
from npusim.ops.bounds.walk import moved
from npusim.ops.declare import ACCUMULATED, EXACT, SIMPLE, Cost, primitive
from npusim.ops.rules import check_start
from npusim.ops.tiling.rules import ACROSS_AXIS, TilingRule, across

LANES = 16  # partial results of a reduction over the last axis, on every host

COMBINE: dict[str, np.ufunc] = {
    "sum": np.add, "add": np.add, "prod": np.multiply, "mul": np.multiply, "max": np.maximum, "min": np.minimum,
}  # fmt: skip


def combining(how: Callable[[Op], tuple[str, int, DType]]) -> dict[str, Any]:
    """The `ulps` and `bound` of an op that adds, multiplies or chooses among many terms.

    `how` gives the name of the combination, the most roundings of one term, and the accumulator.
    """

    def bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Enclosure:
        name, steps, acc = how(op)
        if COMBINE.get(name) is np.add:
            return summed(op, operands, arithmetic, steps, acc)
        if COMBINE.get(name) is np.multiply:
            return multiplied(op, list(map(as_bound, operands)), arithmetic, steps, acc)
        return moved(op, operands, arithmetic)

    def ulps(op: Op) -> float:
        return ACCUMULATED if COMBINE.get(how(op)[0]) in (np.add, np.multiply) else EXACT

    return {"ulps": ulps, "bound": bound}


def _length(op: Op) -> int:
    length: int = op.operands[0].shape[op.attrs["axis"]]
    return length


def identity(kind: str, dtype: DType) -> Any:
    """What a reduction over no elements gives."""
    low, high = (-np.inf, np.inf) if dtype.is_float else dtype.range
    return {"sum": 0, "prod": 1, "max": low, "min": high}[kind]


def _require_numeric_axis(x: TensorType) -> None:
    require(x.rank and x.dtype is not BOOL and x.dtype.bits > 4, "expected a numeric tensor with an axis")


def _reduce_type(
    x: TensorType,
    start: TensorType | None = None,
    *,
    kind: Literal["sum", "prod", "max", "min"],
    axis: Axis,
    acc: DType = F32,
    raw: bool = False,
    resume: bool = False,
) -> TensorType:
    _require_numeric_axis(x)
    require(acc in (F32, F16), "acc must be f32 or f16")
    lanes = LANES if axis == x.rank - 1 else 1
    accumulator = x.with_axis(axis, lanes).with_element(F32 if x.is_float else x.dtype)
    check_start(start, resume, accumulator)
    return accumulator if raw else x.with_axis(axis, 1)


def _lanes(op: Op) -> int:
    return LANES if op.attrs["axis"] == op.operands[0].rank - 1 else 1


def _reduce_steps(op: Op) -> tuple[str, int, DType]:
    steps = _length(op) + LANES
    if op.attrs["kind"] == "sum" and _lanes(op) > 1:
        steps = -(-_length(op) // LANES) + LANES.bit_length()  # along one lane, then down the tree
    return op.attrs["kind"], steps, op.attrs["acc"]


@primitive(
    "reduce",
    "reduction",
    _reduce_type,
    tiling=TilingRule(lambda *args: [across(*args)], summed=lambda op: (_length(op), _lanes(op))),
    cost=Cost("simple", lambda op: (op.operands[0], 1)),
    **combining(_reduce_steps),
)
def _reduce(op: Op, x: Array, start: Array | None = None) -> Any:
    """Reduces `axis` to size 1. On the last axis, element `i` joins lane `i % 16`, and the lanes are then
    folded in a fixed order; on another axis there is one running value. Floats round to `acc` at each step."""
    kind, axis = op.attrs["kind"], op.attrs["axis"]
    combine, initial = COMBINE[kind], identity(kind, op.operands[0].dtype)

    def reduced(values: Array) -> Any:
        return combine.reduce(values, axis, keepdims=True, initial=initial)

    if not op.attrs["raw"]:
        return reduced(x) if start is None else combine(reduced(start), reduced(x))
    lanes = op.result.shape[axis]
    partial = np.concatenate([reduced(x[..., lane::lanes]) for lane in range(lanes)], axis)
    return partial if start is None else combine(start, partial)


def _cumsum_type(x: TensorType, *, axis: Axis) -> TensorType:
    _require_numeric_axis(x)
    return x


_RUNNING_SUM = combining(lambda op: ("sum", _length(op) + LANES, F32))


@primitive("cumsum", "reduction", _cumsum_type, tiling=ACROSS_AXIS, cost=SIMPLE, **_RUNNING_SUM)
def _cumsum(op: Op, x: Array) -> Array:
    """The running sum along `axis`, each element included in its own. Floats accumulate in f32."""
    return np.cumsum(x, op.attrs["axis"])


def _sort_type(x: TensorType, *, axis: Axis = -1, descending: bool = False) -> tuple[TensorType, TensorType]:
    _require_numeric_axis(x)
    return x, x.with_element(I64)


def _sort_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> list[Bound]:
    x = as_bound(operands[0])
    values, order = zip(*(_sort(op, end) for end in x.ends))
    return [
        Bound(values[0], values[-1]).unless(not x.exact and x.unknown.any(), op.results[0].dtype),
        Bound.exactly(order[0]).unless(x.uncertain.any(), I64),
    ]


_SORT_COST = Cost("simple", lambda op: (op.results[0], log2(max(2, _length(op)))))


@primitive(
    "sort", "reduction", _sort_type, ulps=EXACT, bound=_sort_bound, tiling=ACROSS_AXIS, cost=_SORT_COST
)
def _sort(op: Op, x: Array) -> tuple[Array, Array]:
    """The sorted values and their i64 indices. Equal values keep their order, and NaN is the greatest."""
    axis = op.attrs["axis"]
    if op.attrs["descending"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order
