"""Which store wrote each element of a step's results."""

from collections.abc import Mapping, Sequence

import numpy as np

from npusim.errors import HazardError
from npusim.ir import Box, Value
from npusim.ir.recipes import as_slices
from npusim.ops.tiling import valid_size
from npusim.runtime.strict.order import Issued


class Stores:
    """Finds two unordered stores to one element, and an element that no store writes."""

    def __init__(self, results: Sequence[Value], extents: Mapping[str, int]) -> None:
        self._events: list[Issued] = []
        self._writers = {
            value: np.full([valid_size(size, extents) for size in value.shape], -1, np.int32)
            for value in results
        }

    def add(self, event: Issued, value: Value, box: Box) -> None:
        writers = self._writers[value][as_slices(box) or ...]  # a scalar too must give a view
        for earlier in np.unique(writers[writers >= 0]):
            event.must_follow(self._events[earlier], f"the same part of '{value.name}'")
        writers[...] = len(self._events)
        self._events.append(event)

    def check_complete(self, op: str) -> None:
        for writers in self._writers.values():
            if (writers < 0).any():
                first = np.argwhere(np.atleast_1d(writers) < 0)[0].tolist()
                raise HazardError(
                    f"unwritten memory: no store of op '{op}' writes element {first} of its result"
                )
