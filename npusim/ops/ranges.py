"""The least and the greatest value that each integer tensor of a graph can hold, whatever the inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npusim.ir import I32, DType, Graph, Op, Value, decomposition, definition
from npusim.ir.traits import index_operands, is_composite, only_chooses
from npusim.ir.walk import stream
from npusim.ops.bounds import Bound
from npusim.ops.bounds.arithmetic import DEVICE
from npusim.ops.bounds.interval import as_bound
from npusim.ops.folding import vector_values
from npusim.ops.reductions import COMBINE, identity


class Range(NamedTuple):
    low: int
    high: int

    def within(self, dtype: DType, margin: int = 0) -> bool:
        return bool(dtype.range[0] + margin <= self.low and self.high <= dtype.range[1] - margin)


Ranges = dict[Value, Range | None]
"""None is for a float or a quantised tensor."""


def integer_ranges(graph: Graph, inputs: Sequence[Range | None] | None = None) -> Ranges:
    """For every value. An input may hold anything of its type, unless `inputs` says less."""
    given = list(map(_of_type, graph.inputs.values())) if inputs is None else inputs
    ranges = {x: _of_constant(x) for x in graph.constants}
    return ranges | dict(stream(graph, dict(zip(graph.inputs.values(), given)), _results, ranges.__getitem__))


def _of_type(x: Value) -> Range | None:
    return None if x.type.is_float or x.type.quantised else Range(*map(int, x.dtype.range))


def _is_wide(x: Value) -> bool:
    return _of_type(x) is not None and x.dtype.bits >= 32


def _of_constant(x: Value) -> Range | None:
    values = vector_values(x) if _is_wide(x) and x.type.size else None
    return _of_type(x) if values is None else Range(int(values.min()), int(values.max()))


def _results(op: Op, operands: list[Range | None]) -> list[Range | None]:
    if not any(map(_is_wide, op.results)):
        return list(map(_of_type, op.results))
    if is_composite(op):
        body = decomposition(op)
        return list(map(integer_ranges(body, operands).__getitem__, body.outputs.values()))
    if len(op.results) == 2:  # sorted values, and their places
        return [operands[0], Range(0, op.results[1].type.size)]
    found = _primitive(op, [x for place, x in enumerate(operands) if place not in index_operands(op)])
    return [found if found and found.within(op.result.dtype) else _of_type(op.result)]


def _primitive(op: Op, operands: list[Range | None]) -> Range | None:
    op_def, known = definition(op.kind), [x for x in operands if x]
    if op_def.family == "source":
        return Range(0, max(size for size in op.attrs.values() if isinstance(size, int)))
    if op_def.matrix or len(known) < len(operands):
        return None
    if op_def.family == "elementwise":
        # Past i32, the ends of a sum or a product could wrap in the i64 that bounds them.
        if not (op_def.bound and (op_def.chooses or all(x.within(I32) for x in known))):
            return None
        intervals = [Bound(np.array(x.low), np.array(x.high)) for x in known]
        with np.errstate(all="ignore"):
            bound = op_def.bound(op, intervals, DEVICE)
        assert not isinstance(bound, Sequence)
        return Range(*(int(end) for end in (as_bound(bound).low, as_bound(bound).high)))
    low, high = min(x.low for x in known), max(x.high for x in known)
    how = op.attrs.get("kind", op.attrs.get("mode", "sum"))
    if only_chooses(op):
        # A window of nothing but padding, or an empty axis, gives an end of the type.
        empty = "kind" in op.attrs and (any(op.attrs.get("pads", ())) or not op.operands[0].type.size)
        ends = [low, high, *([identity(how, op.result.dtype)] if empty else [])]
        return Range(min(ends), max(ends))
    if COMBINE[how] is np.multiply:
        return Range(min(low, 0), 1) if max(-low, high) <= 1 else None
    terms = sum(int(x.shape[op.attrs["axis"]]) if "axis" in op.attrs else x.type.size for x in op.operands)
    return Range(min(low, 0) * terms, max(high, 0) * terms)
