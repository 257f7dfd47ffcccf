"""A flat list of kernel calls, and the words that they take."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import Array
from npusim.kernels import driver
from npusim.kernels.codegen.jit import Kernel
from npusim.runtime.planning.arguments import Buffer, Slot, Table, Word, buffers_of, ceil_div, product
from npusim.runtime.planning.views import Axis, View, axes_of, merged

CHUNK_ELEMENTS = 8192
"""The elements in one chunk of a light kernel: a microsecond or two, against 0.1 to hand it to a thread."""

Streams = tuple[Word, int]
"""Of constant quantised weights: their address, and how far apart they are."""


class Step(NamedTuple):
    kernel: Kernel
    arguments: Table
    chunks: Word
    label: str  # The op that it belongs to.
    streams: Streams | None


class Share(NamedTuple):
    """The arguments of a `kernels.nest.Share`."""

    total: Word
    each: Word

    @property
    def chunks(self) -> Word:
        return ceil_div(self.total, self.each)


class Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.label = ""
        self.threads = Slot()
        self.status = Table([0] * len(driver.STATUS))
        self.faults: list[tuple[str, str]] = []
        self.scratch_bytes = 0
        self.frame_bytes = 0  # What regions need below the scratch.

    def call(
        self, kernel: Kernel, chunks: Word, scratch: int = 0, streams: Streams | None = None, **arguments: Any
    ) -> None:
        """Adds a step. Its chunks may run at once, each with `scratch` bytes of its thread's own."""
        if chunks == 0:
            return
        table = Table(kernel.words(arguments))
        for buffer in buffers_of((table, chunks)):
            buffer.last = len(self.steps)
            if buffer.first < 0:
                buffer.first = buffer.last
        self.steps.append(Step(kernel, table, chunks, self.label, streams))
        self.scratch_bytes = max(self.scratch_bytes, scratch)

    def upcoming_streams(self) -> list[Streams]:
        """For each step, those of the next one that has any. After the last come the first, for the next run."""
        following = next((step.streams for step in self.steps if step.streams), (0, 0))
        found = []
        for step in reversed(self.steps):
            found.append(following)
            following = step.streams or following
        return found[::-1]

    def buffer(self, size: int) -> Word:
        """The address of this many bytes of the arena."""
        return Buffer(size)

    def table(self, words: Iterable[Word]) -> Word:
        """The address of an array of int64."""
        return Table(words)

    def literal(self, array: Array) -> Word:
        """The address of a small array, which is kept among the arguments."""
        data = array.tobytes()
        return Table(np.frombuffer(data + bytes(-len(data) % 8), np.int64).tolist())

    def fault(self, where: str, complaint: str) -> int:
        """The number that a kernel writes to stop the run, with the offending index as its detail."""
        self.faults.append((where, complaint))
        return len(self.faults)


def nest(views: Sequence[View]) -> tuple[tuple[Word, Word, Word], Word]:
    """The arguments of a `kernels.nest.Nest` over views of one shape, and its number of positions."""
    return nest_of(merged(axes_of(views)), [view.address for view in views])


def nest_of(axes: Sequence[Axis], addresses: Sequence[Word]) -> tuple[tuple[Word, Word, Word], Word]:
    axes = axes or [Axis(1, 1, (0,) * len(addresses))]
    table = Table(word for axis in reversed(axes) for word in (axis.size, *axis.strides))
    return (len(axes), table, Table(addresses)), product(axis.size for axis in axes)


def share(total: Word, elements: int) -> Share:
    """Cuts `total` positions, each with the work of that many elements, into chunks."""
    return Share(total, max(1, CHUNK_ELEMENTS // max(1, elements)))
