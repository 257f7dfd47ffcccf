"""Loops over any number of strided axes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from npusim.kernels.codegen.emitter import Emitter, Index
from npusim.kernels.codegen.vector import I64, Val

T = TypeVar("T")


class Nest(NamedTuple):
    """Nested loops that walk several tensors in step, counted as one flat loop."""

    depth: Val  # At least 1.
    axes: Val  # A table, innermost axis first: its size, then each tensor's stride in bytes.
    addresses: Val  # A table: where each tensor starts.

    def walk(self, e: Emitter, tensors: int, first: Index, end: Index) -> Iterator[list[Val]]:
        """A loop over these flat positions that gives the address of each tensor."""
        axes, starts = e.pointer(self.axes, I64), e.pointer(self.addresses, I64)
        size, steps = axes[0], [axes[1 + tensor] for tensor in range(tensors)]
        # Divide once for each pass along the innermost axis.
        for band, begin, stop in bands(e, size, first, end):
            bases, rest = [e.var(starts[tensor]) for tensor in range(tensors)], e.var(band)
            for level in e.range(1, self.depth):
                axis = axes + level * (1 + tensors)
                for tensor, base in enumerate(bases):
                    base.set(base + rest % axis[0] * axis[1 + tensor])
                rest.set(rest // axis[0])
            for index in e.range(begin, stop):
                yield [base + index * step for base, step in zip(bases, steps)]


class Share(NamedTuple):
    """How a flat loop is cut into chunks."""

    total: Val
    each: Val

    def of(self, chunk: Val) -> tuple[Val, Val]:
        """The first position of a chunk, and its end."""
        return chunk * self.each, ((chunk + 1) * self.each).min(self.total)

    def innermost(self, chunk: Val) -> tuple[Val, tuple[Val, Val]]:
        """For chunks that count along this loop first: the number left for the outer loops, and `of`."""
        count = self.total.ceil_div(self.each)
        return chunk // count, self.of(chunk % count)


class Walk(NamedTuple):
    """A nest whose positions are cut into chunks."""

    nest: Nest
    share: Share

    def each(self, e: Emitter, tensors: int, chunk: Val | None = None) -> Iterator[list[Val]]:
        """A loop over the positions of a chunk, by default the kernel's, that gives the address of each tensor."""
        return self.nest.walk(e, tensors, *self.share.of(e.chunk if chunk is None else chunk))


def bands(e: Emitter, size: Val, first: Index, end: Index) -> Iterator[tuple[Val, Val, Val]]:
    """Cuts flat positions at the multiples of `size`. Gives each band's number and its range within."""
    first, end = e.index(first), e.index(end)
    for band in e.range(first // size, end.ceil_div(size)):
        yield band, (first - band * size).max(0), (end - band * size).min(size)


def vectors(
    e: Emitter, length: Val, lanes: int, tail: int | None = None
) -> Iterator[tuple[Val, int, Val | None]]:
    """Covers `length` elements. Gives each vector's start and lanes, and in the ragged end its count."""
    whole = length & -lanes
    for start in e.range(0, whole, lanes):
        yield start, lanes, None
    for start in e.range(whole, length, tail or lanes):
        yield start, tail or lanes, length - start


def covering(e: Emitter, length: Val, size: int) -> Iterator[Val]:
    """The starts of whole pieces that cover `length`, unless it is shorter than one. The last two may overlap."""
    last = (length - size).max(0)
    for start in e.range(0, length, size):
        yield start.min(last)


def first_that_holds(e: Emitter, options: Sequence[tuple[Val, T]], otherwise: T) -> Iterator[T]:
    """A chain of branches: the Python body runs once for each option, which follows its condition."""
    if not options:
        yield otherwise
        return
    (condition, option), *others = options
    for holds in e.either(condition):
        yield from [option] if holds else first_that_holds(e, others, otherwise)
