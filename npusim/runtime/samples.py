"""Samples of a model's inputs, and the runs of a graph on them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npusim.arrays import read_arrays
from npusim.errors import NpusimError, suggest
from npusim.ir import Array, Graph
from npusim.runtime.executable import Executable

SampleData = str | Path | Mapping[str, Any] | Iterable[Any]
"""An `.npz` or `.npy` file, a dict of inputs, or many such dicts. Each array may hold several samples."""


class SampleSet:
    def __init__(self, data: SampleData) -> None:
        self.name = "the samples"
        if isinstance(data, str | Path):
            self.name, data = str(data), read_arrays(data)
        if not isinstance(data, Iterable):
            raise NpusimError(
                f"samples are a list of input dicts or an .npz file, not a {type(data).__name__}"
            )
        parts = [data] if isinstance(data, Mapping | np.ndarray) else data
        # Copied, since a generator may fill the same array again.
        self._parts = [
            {name: np.array(x) for name, x in (part if isinstance(part, Mapping) else {"": part}).items()}
            for part in parts
        ]

    def inputs(self, graph: Graph) -> list[dict[str, Array]]:
        """The inputs of each run."""
        runs = [run for part in self._parts for run in self._runs(part, graph)]
        if not runs:
            raise NpusimError(f"{self.name}: there is no sample; give at least one, and better a hundred")
        return runs

    def count(self, graph: Graph) -> int:
        return len(self.inputs(graph))

    def run(self, graph: Graph) -> Iterator[Mapping[str, Any]]:
        """The graph's outputs on each sample."""
        executable = Executable(graph)
        return (executable.run(inputs) for inputs in self.inputs(graph))

    def _runs(self, part: Mapping[str, Array], graph: Graph) -> list[dict[str, Array]]:
        if len(part) == len(graph.inputs) == 1:
            part = dict(zip(graph.inputs, part.values()))
        for name in graph.inputs:
            if name not in part:
                raise NpusimError(
                    f"{self.name}: there is no array for the input '{name}'; {suggest(name, part)}"
                )
        stacks = {name: self._stack(name, part[name], x.type.capacity) for name, x in graph.inputs.items()}
        counts = {len(stack) for stack in stacks.values()}
        if len(counts - {1}) > 1:  # an input that is given once serves every run
            sizes = ", ".join(f"{len(stack)} of '{name}'" for name, stack in stacks.items())
            raise NpusimError(f"{self.name}: the inputs need equally many samples, but there are {sizes}")
        count = max(counts - {1}, default=1)
        return [{name: stack[index % len(stack)] for name, stack in stacks.items()} for index in range(count)]

    def _stack(self, name: str, values: Array, shape: tuple[int, ...]) -> Array:
        """Samples along a new first axis. They may come so, or one after another along the batch axis."""
        if values.ndim == len(shape) + 1 and values.shape[1:] == shape:
            return values
        if values.shape == shape or (shape[:1] == (1,) and values.shape == shape[1:]):
            return values.reshape(1, *shape)
        if values.ndim == len(shape) and values.shape[1:] == shape[1:] and shape[0]:
            # A last batch that is not full is filled from the start.
            return np.resize(values, (-(-len(values) // shape[0]), *shape))
        raise NpusimError(
            f"{self.name}: '{name}' has the shape {list(values.shape)}, but the model takes {list(shape)}; "
            f"stack the samples as {str(['N', *shape[1:]]).replace(chr(39), '')}, or set the model's with --shape"
        )
