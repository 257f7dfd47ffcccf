"""Carries bounds through ops. A composite gets its bound from its decomposition."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npusim.ir import Data, Graph, Op, Value, decomposition, definition, interpret
from npusim.ir.traits import index_operands
from npusim.ops.bounds.arithmetic import DEVICE, Arithmetic
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound, as_enclosure
from npusim.ops.reference import constant_data, evaluate_op, raw_result
from npusim.quant import Quantised


def enclose(
    graph: Graph,
    inputs: Sequence[Data | Bound],
    arithmetic: Arithmetic = DEVICE,
    constant: Callable[[Value], Data | Bound] = constant_data,
) -> tuple[Bound, ...]:
    """A bound for each output of a graph without extents. Bounds grow with depth: keep the graph short."""
    with np.errstate(all="ignore"):
        step = partial(_results, arithmetic=arithmetic)
        results = interpret(graph, map(as_enclosure, inputs), step, lambda x: as_enclosure(constant(x)))
        return tuple(map(as_bound, results))


def enclose_op(op: Op, operands: Sequence[Data | Bound]) -> tuple[Bound, ...]:
    """Where each result of a correct kernel must lie. A quantised one is bounded by what it stands for."""
    with np.errstate(all="ignore"):
        return tuple(map(as_bound, _results(op, list(map(as_enclosure, operands)), DEVICE)))


def _results(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Sequence[Enclosure]:
    found = (definition(op.kind).bound or decomposed)(op, operands, arithmetic)
    results = found if isinstance(found, Sequence) else [found]
    # NumPy may hand back a scalar, or a result that has not yet been broadcast.
    return [x if isinstance(x, Quantised) else _shaped(x, value) for x, value in zip(results, op.results)]


def _shaped(bound: Bound, value: Value) -> Bound:
    if all(np.shape(end) == value.shape and isinstance(end, np.ndarray) for end in bound.ends):
        return bound
    ends = [np.broadcast_to(end, value.shape) for end in bound.ends]
    return Bound(ends[0], ends[-1])


def decomposed(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Sequence[Enclosure]:
    """For a composite."""
    step = partial(_results, arithmetic=arithmetic)
    results = interpret(decomposition(op), operands, step, lambda x: as_enclosure(constant_data(x)))
    if not (arithmetic.typed and (error := definition(op.kind).error)):
        return results
    bound, dtype = as_bound(results[0]), op.result.dtype
    room = error if dtype.is_float else int(error)
    wider = Bound(bound.low - room, bound.high + room)
    return [arithmetic.rounded(wider, dtype) if dtype.is_float else wider]


def moved(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Enclosure:
    """For an op that moves elements or chooses the extreme ones. That keeps order, so each end goes alone."""
    if all(isinstance(x, Quantised) or x.exact for x in operands):
        return as_enclosure(evaluate_op(op, [x if isinstance(x, Quantised) else x.low for x in operands])[0])
    bounds, lost = list(map(as_bound, operands)), False
    for place in index_operands(op):
        if bounds[place].uncertain.any():
            bounds[place], lost = Bound.exactly(np.zeros_like(bounds[place].low)), True
    if definition(op.kind).family == "reduction":
        lost = any(x.unknown.any() for x in bounds)  # a NaN among them would win
    low, high = (raw_result(op, *(x.ends[end] for x in bounds)) for end in (0, -1))
    return Bound(low, high).unless(lost, None if op.result.type.quantised else op.result.dtype)
