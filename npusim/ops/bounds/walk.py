"""Carries bounds through ops. A composite gets its bound from its decomposition."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npusim.ir import F32, Array, Data, Graph, Op, Value, decomposition, definition
from npusim.ops.bounds.arithmetic import DEVICE, UNIT, Arithmetic, stretched
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound
from npusim.ops.bounds.pointwise import pointwise
from npusim.ops.bounds.sums import multiplied, summed
from npusim.ops.reference import constant_data, evaluate_op, widen
from npusim.quant import Quantised


def enclose(
    graph: Graph,
    inputs: Sequence[Data | Bound],
    arithmetic: Arithmetic = DEVICE,
    constant: Callable[[Value], Data | Bound] = constant_data,
) -> tuple[Bound, ...]:
    """A bound for each output of a graph without extents. Bounds grow with depth: keep the graph short."""
    with np.errstate(all="ignore"):
        return tuple(map(as_bound, _through(graph, list(map(_enclosure, inputs)), arithmetic, constant)))


def enclose_op(op: Op, operands: Sequence[Data | Bound]) -> tuple[Bound, ...]:
    """Where each result of a correct kernel must lie. A quantised one is bounded by what it stands for."""
    with np.errstate(all="ignore"):
        return tuple(map(as_bound, _results(op, list(map(_enclosure, operands)), DEVICE)))


def _enclosure(data: Data | Bound) -> Enclosure:
    return data if isinstance(data, Bound | Quantised) else Bound.exactly(widen(data))


def _through(
    graph: Graph,
    inputs: Sequence[Enclosure],
    arithmetic: Arithmetic,
    constant: Callable[[Value], Data | Bound] = constant_data,
) -> list[Enclosure]:
    held = dict(zip(graph.inputs.values(), inputs, strict=True))
    outputs = set(graph.outputs.values())

    def read(value: Value) -> Enclosure:
        return held[value] if value in held else _enclosure(constant(value))

    for op in graph.ops:
        held.update(zip(op.results, _results(op, list(map(read, op.operands)), arithmetic)))
        for operand in op.operands:
            if graph.users[operand][-1] is op and operand not in outputs:
                held.pop(operand, None)
    return list(map(read, graph.outputs.values()))


def _results(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Sequence[Enclosure]:
    if op.kind == "attention" and arithmetic.typed:
        keys = op.operands[1].shape[2]
        blocks = -(-keys // (op.attrs["key_block"] or keys or 1))
        arithmetic = replace(arithmetic, rescales=blocks + op.attrs["resume"])
    if definition(op.kind).composite:
        return _through(decomposition(op), operands, arithmetic)
    results = _primitive(op, operands, arithmetic)
    # NumPy may hand back a scalar, or a result that has not yet been broadcast.
    return [x if isinstance(x, Quantised) else _shaped(x, value) for x, value in zip(results, op.results)]


def _shaped(bound: Bound, value: Value) -> Bound:
    ends = [np.broadcast_to(end, value.shape) for end in bound.ends]
    return Bound(ends[0], ends[-1])


def _primitive(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Sequence[Enclosure]:
    combines = op.attrs.get("kind") or op.attrs.get("mode")
    if op.kind in ("matmul", "conv", "cumsum") or combines in ("sum", "add"):
        return [summed(op, operands, arithmetic)]
    if op.kind == "quantize":
        return [_quantised(op, as_bound(operands[0]))]
    if op.kind == "dequantize":
        return [arithmetic.rounded(as_bound(operands[0]), op.result.dtype)]
    if op.kind == "gather" and op.operands[0].type.quantised:
        return [arithmetic.rounded(as_bound(_moved(op, operands)[0]), F32)]
    if combines in ("prod", "mul"):
        return [multiplied(op, list(map(as_bound, operands)), arithmetic)]
    if definition(op.kind).family == "elementwise":
        return [pointwise(op, list(map(as_bound, operands)), arithmetic)]
    return _moved(op, operands)


def _moved(op: Op, operands: Sequence[Enclosure]) -> Sequence[Enclosure]:
    """For ops that move or choose elements. Each keeps order, so the ends go through on their own."""
    if all(isinstance(x, Quantised) or x.exact for x in operands):
        exact = [x if isinstance(x, Quantised) else x.low for x in operands]
        return list(map(_enclosure, evaluate_op(op, exact)))
    bounds = list(map(as_bound, operands))
    lost = False
    if op.kind in ("gather", "scatter") and bounds[1].uncertain.any():
        bounds[1], lost = Bound.exactly(np.zeros_like(bounds[1].low)), True
    if definition(op.kind).family == "reduction":
        lost = any(x.unknown.any() for x in bounds)  # a NaN among them would win
    reference = definition(op.kind).reference
    assert reference
    low, high = (reference(op, *(x.ends[end] for x in bounds)) for end in (0, -1))
    if op.kind == "sort":
        order = Bound(low[1], low[1]).unless(bounds[0].uncertain.any(), op.results[1].dtype)
        return [Bound(low[0], high[0]).unless(lost, op.results[0].dtype), order]
    return [Bound(low, high).unless(lost, None if op.result.type.quantised else op.result.dtype)]


def _quantised(op: Op, x: Bound) -> Bound:
    """Codes times scales. A scale is one quotient; `x / scale` may also be a product with a reciprocal.
    So a code is in doubt only where `x / scale` is within a few roundings of a tie."""
    length = op.result.shape[-1]
    size = op.result.type.format.group_size(length)
    if not x.low.size:
        return x

    def per_group(sizes: Array) -> Array:
        peaks = np.maximum.reduceat(sizes, np.arange(0, length, size), axis=-1)
        return np.repeat(np.maximum(peaks / 127, np.finfo(np.float32).tiny), size, axis=-1)[..., :length]

    least = np.where((x.low <= 0) & (x.high >= 0), 0, np.minimum(np.abs(x.low), np.abs(x.high)))
    greatest = np.maximum(np.abs(x.low), np.abs(x.high))
    scales = stretched(Bound(per_group(least), per_group(greatest)), 2 * UNIT)
    steps = stretched(Bound.hull([end / scale for end in x.ends for scale in scales.ends]), 2 * UNIT)
    codes = [np.clip(np.rint(end), -127, 127) for end in steps.ends]
    bound = Bound.hull([code * scale for code in codes for scale in scales.ends])
    return bound.unless(~np.isfinite(scales.high))
