"""Seeded inputs that a graph can run on."""

from collections.abc import Mapping

import numpy as np

from npusim.ir import BOOL, Array, Data, Graph, TensorType, Value, decomposition, definition
from npusim.ir.traits import index_operands
from npusim.quant import Quantised

_SMALL = 8  # wide integers of unknown meaning stay below this


def sample_inputs(graph: Graph, seed: int = 0, extents: Mapping[str, int] | None = None) -> dict[str, Data]:
    """A value for every input, at capacity: normal floats, valid indices, and masks of ones."""
    inputs: dict[str, Data] = {}
    for index, (name, value) in enumerate(graph.inputs.items()):
        rng, type = np.random.default_rng([seed, index]), value.type
        if type.quantised or (type.is_float and not is_mask(name)):
            inputs[name] = sample(type, rng)
        elif is_mask(name):
            inputs[name] = np.ones(type.capacity, type.dtype.numpy)
        elif (limit := index_limit(graph, value, extents or {})) is None:
            inputs[name] = sample(type, rng)
        elif "position" in name.lower() and type.rank:
            places = np.minimum(np.arange(type.capacity[-1]), limit - 1)
            inputs[name] = np.broadcast_to(places, type.capacity).astype(type.dtype.numpy)
        else:
            limit = min(limit, type.dtype.range[1] + 1)
            inputs[name] = rng.integers(0, limit, type.capacity).astype(type.dtype.numpy)
    return inputs


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def sample(type: TensorType, rng: np.random.Generator) -> Data:
    """Normal floats, narrow integers and codes over their whole range, and small wide integers."""
    shape = type.capacity
    if type.quantised:
        return _sample_quantised(type, rng)
    dtype = type.dtype
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype.numpy)
    low, high = dtype.range if dtype is BOOL or dtype.bits <= 8 else (0, _SMALL - 1)
    return np.asarray(rng.integers(low, high + 1, shape)).astype(dtype.numpy)


def _sample_quantised(type: TensorType, rng: np.random.Generator) -> Quantised:
    format, shape = type.format, type.capacity
    (low, high), groups = format.code_range, (*shape[:-1], format.groups(shape[-1]))
    zeros: Array | None = None
    if format.zero == "point":
        zeros = rng.integers(low, high + 1, groups)
    elif format.zero == "offset":
        zeros = rng.standard_normal(groups)
    scales = rng.uniform(2, 6, groups) / np.ptp(format.level_range)
    codes = rng.integers(low, high + 1, shape)
    if not format.encoding.affine:
        codes = np.where(np.isfinite(format.encoding.levels)[codes], codes, 0)
    return Quantised.from_codes(format, codes, scales, zeros)


def index_limit(graph: Graph, start: Value, extents: Mapping[str, int]) -> int | None:
    """The size of the smallest table that an integer ends up indexing, less what is added on the way."""
    limits, offsets = [], {start: 0}
    for op in graph.ops:
        reached = [index for index, operand in enumerate(op.operands) if operand in offsets]
        if not reached:
            continue
        offset = max(offsets[op.operands[index]] for index in reached)
        if len(places := index_operands(op)) == 1 and places[0] in reached:
            size = op.operands[places[0] - 1].shape[op.attrs.get("axis", 0)]
            limits.append(extents.get(getattr(size, "name", ""), int(size)) - offset)
            if tuple(reached) == places:
                continue
        if definition(op.kind).composite:
            body = decomposition(op)
            inner = [index_limit(body, list(body.inputs.values())[index], extents) for index in reached]
            limits += [limit - offset for limit in inner if limit is not None]
        if op.kind == "add":
            added = [x.small() for x in op.operands]
            offset += sum(
                max(int(x.max()), 0) for x in added if x is not None and x.size and x.dtype.kind == "i"
            )
        offsets.update((x, offset) for x in op.results if not x.type.quantised and x.dtype.is_integer)
    return max(min(limits), 1) if limits else None
