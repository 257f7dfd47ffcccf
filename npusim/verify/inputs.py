"""The extents and the inputs at which a model is checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Data, Graph, Value, bind_extents, resolve_extents
from npusim.ops.reference import widen
from npusim.ops.samples import is_mask, sample_inputs
from npusim.runtime.ports import Port, check_input_names
from npusim.verify.probes import padded

_SHORTEST, _APART = 7, 14


def chosen_extents(graph: Graph, given: Mapping[str, int] | None, short: bool = True) -> dict[str, int]:
    """Extents that are not given are short, ragged, and in the order of their capacities. A cache is longer
    than what is added to it."""
    if given or not short:
        return resolve_extents(graph, given)
    caches = {op.operands[0].shape[op.attrs["axis"]] for op in graph.ops if op.kind == "update"}
    places = {name: (int(extent), extent in caches) for name, extent in graph.extents.items()}
    order = sorted(set(places.values()))
    sizes = {
        name: max(1, min(place[0] - 1, _SHORTEST + _APART * order.index(place)))
        for name, place in places.items()
    }
    try:
        bind_extents(graph, sizes)
    except NpusimError:  # a fixed number of new entries does not fit so short a cache
        return resolve_extents(graph, None)
    return sizes


def model_inputs(
    graph: Graph, given: Mapping[str, Any], extents: Mapping[str, int], seed: int, pads: bool = True
) -> dict[str, Data]:
    """The valid part of every input, widened. Those not given are seeded, and `pads` clears some of each mask."""
    fixed = bind_extents(graph, extents)
    seeded = {
        name: padded(data) if pads and is_mask(name) and isinstance(data, np.ndarray) else data
        for name, data in sample_inputs(fixed, seed).items()
    }
    check_input_names({**seeded, **given}, graph)
    for name, data in given.items():
        port = Port(name, graph.inputs[name].type)
        seeded[name] = valid(port.type.from_parts(port.accept(data, extents)), fixed.inputs[name])
    return {name: widen(data) for name, data in seeded.items()}


def valid(data: Data, value: Value) -> Data:
    """The leading entries of each axis, as many as `value` has."""
    return data[tuple(map(slice, value.shape))] if value.shape else data
