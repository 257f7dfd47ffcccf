"""The tiles of a schedule, run on the NumPy reference, add up to the whole graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.ir.recipes import as_slices
from npusim.ir.traits import is_view
from npusim.ops import evaluate
from npusim.ops.reference import constant_data
from npusim.schedule import schedule
from npusim.target.strategies import targets
from npusim.tiles import TensorBox, unroll
from tests.schedule.workloads import ALL, inputs_for, short_extents, workloads


def replay(program, inputs, extents):
    """Runs instructions in order. A tile is found only if no later write has touched its bytes."""
    graph, tiles = program.graph, {}
    tensors = {value: inputs[name] for name, value in graph.inputs.items()}

    def tensor(value):
        if value.recipe is not None:
            return constant_data(value)
        if program.tensors.joins.copied.get(value.producer) == () and not is_view(value.producer):
            return np.concatenate([*map(tensor, value.producer.operands)], value.producer.attrs["axis"])
        if (op := value.producer) and is_view(op) and op not in program.tensors.working:
            source, attrs = tensor(op.operands[0]), op.attrs
            if op.kind == "slice":
                axes = zip(attrs["starts"], attrs["sizes"], attrs["steps"])
                return source[as_slices([range(a, a + n * step, step) for a, n, step in axes])]
            view = {"reshape": np.reshape, "transpose": np.transpose, "broadcast": np.broadcast_to}[op.kind]
            return view(source, *attrs.values())
        return tensors.setdefault(value, np.full(value.type.capacity, np.nan))

    def read(access, core):
        if isinstance(access, TensorBox):
            return tensor(access.value)[as_slices(access.box)]
        return tiles[core, access]

    def write(access, core, data):
        if isinstance(access, TensorBox):
            tensor(access.value)[as_slices(access.box)] = data
            return
        memory, start, stop = access.place
        assert stop <= getattr(program.target, memory).bytes
        for other, tile in list(tiles):
            if (
                (other, tile.place.memory) == (core, memory)
                and tile.place.start < stop
                and start < tile.place.stop
            ):
                del tiles[other, tile]
        tiles[core, access] = data

    for instruction in unroll(program, extents):
        assert not instruction.starved
        data = [read(access, instruction.core) for access in instruction.reads]
        if computed := instruction.graph:
            data = evaluate(computed, dict(zip(computed.inputs, data, strict=True))).values()
        for access, result in zip(instruction.writes, data, strict=True):
            write(access, instruction.core, result)
    return {name: tensor(value) for name, value in graph.outputs.items()}


@pytest.mark.parametrize("kind", ALL, ids=lambda kind: kind.__name__)
@settings(max_examples=6)
@given(data=st.data(), target=targets(most_scratchpad=20_000))
def test_tiles_compute_the_whole(kind, data, target):
    graph = data.draw(workloads([kind]))
    inputs, extents = inputs_for(graph), short_extents(graph)
    found = replay(schedule(graph, target), inputs, extents)
    for name, expected in evaluate(graph, inputs, extents).items():
        valid = found[name][tuple(map(slice, expected.shape))]
        np.testing.assert_allclose(valid, expected, rtol=1e-9, atol=1e-9)
