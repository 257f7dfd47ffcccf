"""A flat list of kernel calls, and their arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import Array
from npusim.kernels import driver
from npusim.kernels.codegen.jit import Kernel
from npusim.runtime.planning.arguments import (
    Allocation,
    Argument,
    ArgumentList,
    Placeholder,
    buffers_of,
    ceil_div,
    product,
)
from npusim.runtime.planning.views import Axis, View, axes_of, merged

CHUNK_ELEMENTS = 8192
"""The elements in one chunk of a light kernel: a microsecond or two, against 0.1 to hand it to a thread."""

Streams = tuple[Argument, int]
"""Of constant quantised weights: their address, and how far apart they are."""


class Launch(NamedTuple):
    kernel: Kernel
    arguments: ArgumentList
    chunks: Argument
    label: str  # The op that it belongs to.
    streams: Streams | None


class Chunking(NamedTuple):
    """The arguments of a kernel's `Share`."""

    total: Argument
    each: Argument

    @property
    def chunks(self) -> Argument:
        return ceil_div(self.total, self.each)


class Steps:
    def __init__(self) -> None:
        self.steps: list[Launch] = []
        self.label = ""
        self.threads = Placeholder()
        self.status = ArgumentList([0] * len(driver.STATUS))
        self.faults: list[tuple[str, str | Callable[[], str]]] = []
        self.scratch_bytes = 0
        self.frame_bytes = 0  # What regions need below the scratch.

    def call(
        self,
        kernel: Kernel,
        chunks: Argument,
        scratch: int = 0,
        streams: Streams | None = None,
        **arguments: Any,
    ) -> None:
        """Adds a step. Its chunks may run at once, each with `scratch` bytes of its thread's own."""
        if chunks == 0:
            return
        table = ArgumentList(kernel.pack(arguments))
        for buffer in buffers_of((table, chunks)):
            buffer.last = len(self.steps)
            if buffer.first < 0:
                buffer.first = buffer.last
        self.steps.append(Launch(kernel, table, chunks, self.label, streams))
        self.scratch_bytes = max(self.scratch_bytes, scratch)

    def upcoming_streams(self) -> list[Streams]:
        """For each step, those of the next one that has any. After the last come the first, for the next run."""
        following = next((step.streams for step in self.steps if step.streams), (0, 0))
        found = []
        for step in reversed(self.steps):
            found.append(following)
            following = step.streams or following
        return found[::-1]

    def buffer(self, size: int) -> Argument:
        """The address of this many bytes of the arena."""
        return Allocation(size)

    def table(self, words: Iterable[Argument]) -> Argument:
        """The address of an array of int64."""
        return ArgumentList(words)

    def literal(self, array: Array) -> Argument:
        """The address of a small array, which is kept among the arguments."""
        data = array.tobytes()
        return ArgumentList(np.frombuffer(data + bytes(-len(data) % 8), np.int64).tolist())

    def fault(self, where: str, complaint: str | Callable[[], str]) -> int:
        """The number that a kernel writes to stop the run, with the offending index as its detail.

        A complaint that is a function gives the whole message.
        """
        self.faults.append((where, complaint))
        return len(self.faults)


def nest(views: Sequence[View]) -> tuple[tuple[Argument, Argument, Argument], Argument]:
    """The arguments of a kernel's `Nest` over views of one shape, and its number of positions."""
    return nest_of(merged(axes_of(views)), [view.address for view in views])


def nest_of(
    axes: Sequence[Axis], addresses: Sequence[Argument]
) -> tuple[tuple[Argument, Argument, Argument], Argument]:
    axes = axes or [Axis(1, 1, (0,) * len(addresses))]
    table = ArgumentList(word for axis in reversed(axes) for word in (axis.size, *axis.strides))
    return (len(axes), table, ArgumentList(addresses)), product(axis.size for axis in axes)


class Chunked(NamedTuple):
    """The arguments of a kernel's `Walk`."""

    nest: tuple[Argument, Argument, Argument]
    share: Chunking

    @property
    def chunks(self) -> Argument:
        return self.share.chunks


def share(total: Argument, elements: int, least: int = 1) -> Chunking:
    """Cuts `total` positions, each with the work of that many elements, into chunks."""
    return Chunking(total, max(least, CHUNK_ELEMENTS // max(1, elements)))


def walk(views: Sequence[View], elements: int, least: int = 1) -> Chunked:
    """Over the positions of views of one shape, in chunks as `share` cuts them."""
    return walk_of(merged(axes_of(views)), [view.address for view in views], elements, least)


def walk_of(axes: Sequence[Axis], addresses: Sequence[Argument], elements: int, least: int = 1) -> Chunked:
    loops, total = nest_of(axes, addresses)
    return Chunked(loops, share(total, elements, least))


def walk_rows(views: Sequence[View], elements: int, least: int = 1) -> Chunked:
    """`walk` over all axes but the last."""
    return walk([view.without(len(view.shape) - 1) for view in views], elements, least)
