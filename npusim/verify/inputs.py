"""The extents and the inputs at which a model is checked, and how a second model's are paired with them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Data, Graph, Value, bind_extents, resolve_extents
from npusim.ops.reference import widen
from npusim.ops.samples import is_mask, sample_inputs
from npusim.runtime.ports import Port, check_input_names
from npusim.verify.links import compatible
from npusim.verify.probes import padded

_SHORTEST, _APART = 7, 14


def chosen_extents(graph: Graph, given: Mapping[str, int] | None) -> dict[str, int]:
    """Extents that are not given are short, ragged, and in the order of their capacities. A cache is longer
    than what is added to it."""
    if given:
        return resolve_extents(graph, given)
    caches = {op.operands[0].shape[op.attrs["axis"]] for op in graph.ops if op.kind == "update"}
    places = {name: (int(extent), extent in caches) for name, extent in graph.extents.items()}
    order = sorted(set(places.values()))
    short = {
        name: max(1, min(place[0] - 1, _SHORTEST + _APART * order.index(place)))
        for name, place in places.items()
    }
    try:
        bind_extents(graph, short)
    except NpusimError:  # a fixed number of new entries does not fit so short a cache
        return resolve_extents(graph, None)
    return short


def model_inputs(
    graph: Graph, given: Mapping[str, Any], extents: Mapping[str, int], seed: int
) -> dict[str, Data]:
    """The valid part of every input, widened. Those not given are seeded, with some padding in each mask."""
    fixed = bind_extents(graph, extents)
    seeded = {
        name: padded(data) if is_mask(name) and isinstance(data, np.ndarray) else data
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


def renamed(lowered: Graph, source: Graph) -> Graph:
    """A second model under the first's input and output names. Names that differ are paired in order."""
    inputs, outputs = _paired(lowered.inputs, source.inputs), _paired(lowered.outputs, source.outputs)
    for name, x in inputs.items():
        if name not in source.inputs:
            raise NpusimError(
                f"the lowered model has an input '{name}' that the source lacks; give both the same"
            )
        if x.shape != source.inputs[name].shape or not compatible(x, source.inputs[name]):
            raise NpusimError(
                f"the input '{name}' is {source.inputs[name].type} in the source, but {x.type} in the lowered "
                "model; give both the same, with --shape if they leave it open"
            )
    if strange := lowered.extents.keys() - source.extents.keys():
        raise NpusimError(
            f"the lowered model has an extent '{min(strange)}' that the source lacks; give both the same"
        )
    if missing := [name for name in source.outputs if name not in outputs]:
        raise NpusimError(f"the lowered model has no output '{missing[0]}'; it has {', '.join(outputs)}")
    return replace(
        lowered, inputs=inputs, outputs={name: outputs[name] for name in source.outputs}, states={}
    )


def _paired(ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> dict[str, Value]:
    strangers, free = (
        [name for name in ours if name not in theirs],
        [name for name in theirs if name not in ours],
    )
    names = dict(zip(strangers, free)) if len(strangers) == len(free) else {}
    return {names.get(name, name): value for name, value in ours.items()}
