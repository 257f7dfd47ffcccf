"""Loop and Scan, whose trip counts must be known at import.

A loop becomes one `loop` op if its body can be imported once for all trips. If it cannot, as where a shape depends
on the trip or a sequence grows, the body is imported for each trip, with the trip's number as a constant.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from onnx import AttributeProto

from npusim.errors import NpusimError
from npusim.frontends.builder import outlined
from npusim.frontends.onnx.builder import NodeBuilder, TensorList
from npusim.frontends.onnx.error_bounds import REMEDY
from npusim.ir import BOOL, I64, Value, require
from npusim.limits import MAX_ELEMENTS
from npusim.ops.elements import gathered
from npusim.ops.layout import axis_of, flipped, joined, transposed, unsqueezed


@dataclass(frozen=True)
class Body:
    """The body of one node."""

    b: NodeBuilder
    name: str
    sources: Sequence[str]
    run: Callable[[Sequence[Value], int | None], list[Value]]
    """Imports it from its inputs, for the trip of that number or for any, and raises if that meets a problem."""
    is_plain: Callable[[Value], bool]
    """Whether a value is a tensor of the IR, and neither a sequence nor a stand-in for float64."""


def _rolled(
    body: Body,
    step: Callable[[list[Value]], list[Value]],
    trips: int,
    states: Sequence[Value],
    rows: Sequence[Value],
) -> list[Value] | None:
    """The results of one `loop` op, unless the trips differ in more than their values."""
    b, first = body.b, len(body.b.ops)
    types = [*(x.type for x in states), *(x.type.with_shape(x.shape[1:]) for x in rows)]
    given = [Value(type, body.name) for type in types]
    try:
        require(all(map(body.is_plain, (*states, *rows))), "a loop op takes only tensors")
        results = step(given)
        same = [x.type for x in results[: len(states)]] == types[: len(states)]
        require(same and all(map(body.is_plain, results)), "its states change their types")
    except NpusimError:
        del b.ops[first:]
        return None
    changing, inside, outside = set(given), [], []
    for op in b.ops[first:]:
        if changing.isdisjoint(op.operands):
            outside.append(op)
        else:
            changing.update(op.results)
            inside.append(op)
    b.ops[first:] = outside
    graph, operands = outlined(inside, given, results)
    attrs = {"body": graph, "trips": trips, "states": len(states), "scanned": len(rows)}
    operands[: len(given)] = *states, *rows
    return list(b.emit("loop", operands, attrs, name=body.name, sources=body.sources).results)


def _stacked(body: Body, trips: Sequence[Sequence[Value]]) -> list[Value]:
    require(all(body.is_plain(x) for trip in trips for x in trip), "it cannot stack sequences or float64")
    with body.b.at(f"{body.name}.rows", body.sources):
        return [joined(body.b, [unsqueezed(body.b, x, [0]) for x in parts], 0) for parts in zip(*trips)]


def _holds(b: NodeBuilder, condition: Value) -> bool:
    require((condition.type.size, condition.dtype) == (1, BOOL), "its condition must be one bool")
    return bool(b.known(condition, "condition").item())


def loop(body: Body, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]) -> list[Value]:
    b, (limit, condition, *given) = body.b, [*inputs, None, None][: max(len(inputs), 2)]
    states = [x for x in given if x]
    require(len(states) == len(given), "one of its inputs is missing")
    require(limit or condition, "it has neither a trip count nor a condition, so it never ends")
    require(not limit or (limit.type.size, limit.dtype) == (1, I64), "its trip count must be one int64")
    trips = max(int(b.known(limit, "trip count").item()), 0) if limit else None
    if condition and not _holds(b, condition):
        trips = 0
    true = b.constant(np.ones(condition.shape if condition else (), bool))

    def step(given: list[Value]) -> list[Value]:
        going, *results = body.run([given[-1], true, *given[:-1]], None)
        require(not (condition and trips) or _holds(b, going), "it ends early")
        return results

    if trips is not None and trips <= MAX_ELEMENTS:
        with b.at(f"{body.name}.rows", body.sources):
            numbers = b.iota(size=trips, to=I64)
        if (results := _rolled(body, step, trips, states, [numbers])) is not None:
            return results
    outputs = []
    for trip in count() if trips is None else range(trips):
        going, *results = body.run([b.scalar(trip, I64), true, *states], trip)
        states = results[: len(states)]
        outputs.append(results[len(states) :])
        if condition and not _holds(b, going):
            break
    return [*states, *_stacked(body, outputs)]


def scan(body: Body, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]) -> list[Value]:
    b, given = body.b, [x for x in inputs if x and not isinstance(x, TensorList)]
    require(b.opset >= 9, "it is supported from opset 9; convert the model with onnx.version_converter")
    scanned = attributes["num_scan_inputs"].i if "num_scan_inputs" in attributes else 0
    require(
        0 < scanned <= len(given) == len(inputs), "it needs tensors, of which num_scan_inputs are scanned"
    )

    def arranged(tensors: Sequence[Value], side: str) -> list[Value]:
        """Moves the scanned axes of inputs to the front, or those of outputs from there."""
        axes, backwards = (
            attributes[name].ints if name in attributes else [0] * len(tensors)
            for name in (f"scan_{side}_axes", f"scan_{side}_directions")
        )
        require(
            len(axes) == len(backwards) == len(tensors),
            f"it needs an axis and a direction for each scan {side}",
        )
        moved = []
        with b.at(f"{body.name}.rows", body.sources):
            for x, axis, backward in zip(tensors, axes, backwards):
                axis, order = axis_of(axis, x.rank), list(range(x.rank))
                old, new = (axis, 0) if side == "input" else (0, axis)
                order.insert(new, order.pop(old))
                moved.append(transposed(b, flipped(b, x, old) if backward else x, order))
        return moved

    require(all(map(body.is_plain, given[-scanned:])), f"it cannot scan float64; {REMEDY}")
    states, rows = given[:-scanned], arranged(given[-scanned:], "input")
    trips = rows[0].shape[0]
    require(all(x.shape[0] == trips for x in rows), "its scanned axes differ in length")
    results = _rolled(body, lambda given: body.run(given, None), trips, states, rows)
    if results is None:
        outputs = []
        for trip in range(trips):
            with b.at(f"{body.name}.rows", body.sources):
                entries = [gathered(b, x, b.scalar(trip, I64), 0) for x in rows]
            found = body.run([*states, *entries], trip)
            states = found[: len(states)]
            outputs.append(found[len(states) :])
        results = [*states, *_stacked(body, outputs)]
    return [*results[: len(states)], *arranged(results[len(states) :], "output")]


LOOPS = {"Loop": loop, "Scan": scan}
