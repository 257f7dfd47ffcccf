"""The values of whole tensors during a strict run, wherever the schedule keeps them."""

from collections.abc import Mapping

import numpy as np

from npusim.ir import Box, Data, Value, definition
from npusim.ir.recipes import as_slices
from npusim.ir.traits import index_operands
from npusim.ops.tiling import valid_size
from npusim.quant import Quantised


class TensorStore:
    def __init__(self, inputs: Mapping[Value, Data], extents: Mapping[str, int]) -> None:
        self._extents = extents
        self._data = dict(inputs)
        self._borrowed: dict[Value, Data] = {}  # constants, views and joins, for one step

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
            parts = [np.zeros(part.capacity, part.dtype.numpy) for part in value.type.parts]
            self._data[value] = value.type.from_parts(parts)

    def write(self, value: Value, box: Box, data: Data) -> None:
        held = self._data[value]
        if isinstance(held, Quantised):
            assert isinstance(data, Quantised)
            first = box[-1].start
            starts = held.format.packed_bytes(first), first // held.format.group_size(held.length), 0
            for whole, part, start in zip(held.arrays, data.arrays, starts):
                whole[(*as_slices(box[:-1]), slice(start, start + part.shape[-1]))] = part
        else:
            held[as_slices(box) or ...] = data

    def end_step(self, dead: list[Value]) -> None:
        for value in dead:
            del self._data[value]
        self._borrowed = {}

    def _viewed(self, view: Value) -> Data:
        op = view.producer
        assert op
        reference = definition(op.kind).reference
        assert reference
        operands = list(map(self.whole, op.operands))
        for place in index_operands(op):  # past their valid entries they may hold anything
            valid = (slice(valid_size(size, self._extents)) for size in op.operands[place].shape)
            operands[place] = operands[place][tuple(valid)]
        seen = reference(op, *operands)
        return seen if isinstance(seen, Quantised) else np.asarray(seen)
