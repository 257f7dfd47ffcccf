"""The values of whole tensors during a strict run, wherever the schedule keeps them."""

from collections.abc import Mapping

import numpy as np

from npusim.errors import HazardError
from npusim.ir import Array, Box, Data, Value, definition
from npusim.ir.recipes import as_slices
from npusim.ops.tiling import valid_size
from npusim.quant import Quantised
from npusim.runtime.planning.views import stored_types
from npusim.runtime.strict.order import Event


class TensorStore:
    def __init__(self, inputs: Mapping[Value, Data], extents: Mapping[str, int]) -> None:
        self._data, self._extents = dict(inputs), extents
        self._borrowed: dict[Value, Data] = {}  # constants and views, for one step
        self._writers: dict[Value, Array] = {}  # for each element of a result, an index into `_stores`
        self._stores: list[Event] = []

    def whole(self, value: Value) -> Data:
        if value in self._data:
            return self._data[value]
        if value not in self._borrowed:
            self._borrowed[value] = value.recipe.read() if value.recipe else self._viewed(value)
        return self._borrowed[value]

    def read(self, value: Value, box: Box) -> Data:
        return self.whole(value)[as_slices(box)] if box else self.whole(value)

    def begin_step(self, results: tuple[Value, ...]) -> None:
        for value in results:
            parts = [np.zeros(part.capacity, part.dtype.numpy) for part in stored_types(value.type)]
            quantised = value.type.quantised
            self._data[value] = (
                Quantised(value.type.format, value.shape[-1], *parts) if quantised else parts[0]
            )
        self._writers = {value: np.full(value.type.capacity, -1, np.int32) for value in results}

    def write(self, event: Event, value: Value, box: Box, data: Data) -> None:
        index = as_slices(box) or ...  # a scalar too must give a view
        writers = self._writers[value][index]
        for earlier in np.unique(writers[writers >= 0]):
            event.must_follow(self._stores[earlier], f"the same part of '{value.name}'")
        writers[...] = len(self._stores)
        self._stores.append(event)
        held = self._data[value]
        if isinstance(held, Quantised):
            assert isinstance(data, Quantised)
            first = box[-1].start
            starts = held.format.packed_bytes(first), first // held.format.group_size(held.length), 0
            for whole, part, start in zip(held.arrays, data.arrays, starts):
                whole[(*as_slices(box[:-1]), slice(start, start + part.shape[-1]))] = part
        else:
            held[index] = data

    def end_step(self, op: str, dead: list[Value]) -> None:
        for value, writers in self._writers.items():
            valid = writers[tuple(slice(valid_size(size, self._extents)) for size in value.shape)]
            if (valid < 0).any():
                first = np.argwhere(np.atleast_1d(valid) < 0)[0].tolist()
                raise HazardError(
                    f"unwritten memory: no store of op '{op}' writes element {first} of its result"
                )
        for value in dead:
            del self._data[value]
        self._borrowed, self._stores = {}, []

    def _viewed(self, view: Value) -> Data:
        op = view.producer
        assert op
        reference = definition(op.kind).reference
        assert reference
        return np.asarray(reference(op, self.whole(op.operands[0])))
