"""Any function of one quantised tensor, as a lookup table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npusim.ir import BOOL, I16, I32, Array, Builder, DType, Op, Value, definition
from npusim.ir.traits import is_elementwise, primitives
from npusim.ops import evaluate
from npusim.ops.fixed_point import KNOTS
from npusim.ops.integer import as_signed
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.linear import Codes, codes_of
from npusim.quant.fixed_point import TABLE_FRACTION, multiplier_and_shift

_MAX_OPS = 256


class Function(NamedTuple):
    """Elementwise ops, in order, that lead from one tensor to `result` with the help of scalars alone."""

    source: Value
    codes: Codes
    ops: list[Op]
    result: Value

    @property
    def straight(self) -> bool:
        """Whether it only scales, shifts and chooses, which a chip does without a table."""
        return all(
            (cost := definition(op.kind).cost) and cost.like == "simple" and not _squares(op)
            for op in primitives(self.ops)
        )

    def at(self, codes: Array) -> Array | None:
        """The function's values at these codes, unless its scale or a constant is not known."""
        points = ((Lazy.of(codes) + Lazy.of(self.codes.zero or 0) * -1) * self.codes.scale).known()
        constants = {x: x.small() for op in self.ops for x in op.operands if x.recipe}
        if points is None or any(data is None for data in constants.values()):
            return None
        b = Builder()
        values = {x: b.constant(data.reshape(())) for x, data in constants.items() if data is not None}
        values[self.source] = b.input("x", codes.shape, self.source.dtype)
        for op in self.ops:
            values[op.result] = b.emit(op.kind, [values[x] for x in op.operands], op.attrs).result
        graph = b.build({"y": values[self.result]})
        return np.asarray(evaluate(graph, {"x": points.reshape(codes.shape)})["y"])


def _squares(op: Op) -> bool:
    return op.kind == "mul" and all(x.type.size > 1 for x in op.operands)


def works_by_element(op: Op) -> bool:
    """Whether an op can be a step of a table's function."""
    scalars = all(x.type.size == 1 for x in op.operands if x.recipe)
    return scalars and not op.host and len(op.results) == 1 and is_elementwise(op)


def function_of(result: Value) -> Function | None:
    sources: dict[Value, Codes] = {}
    ops: dict[Op, None] = {}

    def follow(x: Value, depth: int) -> bool:
        if x.recipe or x.producer in ops:
            return True
        if codes := codes_of(x):
            sources[x] = codes
            return len(sources) == 1 and codes.per_tensor and x.shape == result.shape
        op = x.producer
        if (
            op is None
            or depth > _MAX_OPS
            or not (x.type.is_float or x.dtype is BOOL)
            or not works_by_element(op)
        ):
            return False
        found = all(follow(operand, depth + 1) for operand in op.operands)
        ops[op] = None
        return found

    if not (follow(result, 0) and sources and ops):
        return None
    return Function(*sources.popitem(), list(ops), result)


def looked_up(b: Builder, function: Function, scale: Lazy, zero: Lazy, to: DType) -> Value:
    """The codes of a function's result. A network without calibration is only timed, and its tables hold 0."""
    x, (least, greatest) = function.codes.values, to.range

    def steps(codes: Array) -> Array:
        values, step, point = function.at(codes), scale.known(), zero.known()
        if values is None or step is None or point is None:
            return np.zeros(codes.shape)
        return np.asarray(np.clip(np.nan_to_num(values / step.item()) + point.item(), least, greatest))

    if x.dtype.bits == 8:
        low, high = x.dtype.range
        entries = np.rint(steps(np.arange(low, high + 1))).astype(int)
        return b.table(x, entries=entries, to=to, straight=function.straight)

    # The entries are i16 whatever the result is, so they are centred, and finer than 8-bit codes.
    middle, finer = (least + greatest + 1) // 2, 16 - to.bits
    signed, _ = as_signed(b, x, b.scalar(0, x.dtype))
    moved = x.dtype.range[0] - I16.range[0]
    entries = _knots(lambda codes: (steps(codes + moved) - middle) * 2**finer)
    coarser = map(b.constant, multiplier_and_shift(0.5 ** (TABLE_FRACTION + finer)))
    return b.requantize(b.table(signed, entries=entries, to=I32), *coarser, b.scalar(middle, to))


def _knots(function: Callable[[Array], Array]) -> Array:
    """Entries whose chords cross the curve, which halves the error of chords that only touch it."""
    at, between = function(KNOTS), function(KNOTS[:-1] + (1 << TABLE_FRACTION - 1))
    sag = np.pad(between - (at[:-1] + at[1:]) / 2, 1, mode="edge")
    # Where the two sides of a knot disagree, as beside a kink, the straighter one decides.
    lift = np.median([sag[:-1], sag[1:], np.zeros_like(at)], axis=0) / 2
    return np.asarray(np.clip(np.rint(at + lift), *I16.range), int)
