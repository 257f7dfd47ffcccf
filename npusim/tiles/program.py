"""The tile program: one step for each op, and each step a folded loop nest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from npusim.ir import Graph, Op, Value
from npusim.ops.tiling import Ranges, Tiling, valid_size
from npusim.target import Target
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Split, Task
from npusim.tiles.tensors import TensorLayouts

QUEUES = ("fetch", "load", "store", "matrix", "vector")
"""Each core has these. `fetch` and `load` both bring tiles in; `fetch` may run ahead of its step."""

Memory = Literal["scratchpad", "accumulator"]
Verb = Literal["fetch", "load", "store", "run", "sync", "stream"]


class Command(NamedTuple):
    """An instruction, on whichever tile the loops around it are at.

    `fetch`, `load` and `store` name a value, `run` a stage, and `sync`, which only passes tokens,
    a queue. `stream` does the whole op from memory to memory, without buffers.
    """

    verb: Verb
    subject: str = ""
    waits: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()

    def __str__(self) -> str:
        words = [self.verb, self.subject]
        for keyword, tokens in (("wait", self.waits), ("signal", self.signals)):
            words += [keyword, *tokens] if tokens else []
        return " ".join(filter(None, words))

    def queue(self, pipeline: Pipeline) -> str:
        if self.verb == "run":
            return pipeline.stages[self.subject].engine
        return {"sync": self.subject, "stream": "load"}.get(self.verb, self.verb)

    def buffers(self, pipeline: Pipeline) -> tuple[list[str], list[str]]:
        """The buffers that it reads, and those that it writes."""
        if self.verb == "run":
            stage = pipeline.stages[self.subject]
            return [x.name for x in stage.inputs], [x.name for x in stage.outputs]
        return [self.subject] * (self.verb == "store"), [self.subject] * (self.verb in ("fetch", "load"))

    def dims(self, pipeline: Pipeline) -> frozenset[str]:
        """The dimensions whose tiles it works on."""
        if self.verb == "run":
            return pipeline.stages[self.subject].dims
        if self.verb in ("sync", "stream"):
            return frozenset()
        return pipeline.tiling.dims_of(pipeline.values[self.subject])


class Loop(NamedTuple):
    """Cuts a dimension into tiles of `step`, and deals them out in turn to `cores` cores."""

    dim: str
    step: int
    cores: int
    body: "tuple[Command | Loop, ...]"

    def starts(self, tiling: Tiling, ranges: Ranges, extents: Mapping[str, int], core: int) -> range:
        """Where one core's tiles begin. The loops inside know that core as `core // self.cores`."""
        needed = tiling.needed(self.dim, ranges, extents)
        first = needed.start // self.step + core % self.cores
        return range(first * self.step, needed.stop, self.step * self.cores)

    def tile(self, start: int, tiling: Tiling, extents: Mapping[str, int]) -> range:
        return range(start, min(start + self.step, valid_size(tiling.dims[self.dim].size, extents)))


class Buffer(NamedTuple):
    """Room for the tiles of one value. Each new tile goes to the next slot."""

    memory: Memory
    slot_bytes: int
    slots: int

    @property
    def bytes(self) -> int:
        return self.slot_bytes * self.slots


@dataclass(frozen=True, eq=False)
class Routine:
    """What every core does for one op. It holds no addresses, so repeated layers share it."""

    buffers: Mapping[str, Buffer]
    tokens: Mapping[str, int]
    """How many of each token there are at the start."""
    body: tuple[Command | Loop, ...]

    @cached_property
    def cores(self) -> int:
        def spread(body: Sequence[Command | Loop]) -> int:
            return max((item.cores * spread(item.body) for item in body if isinstance(item, Loop)), default=1)

        return spread(self.body)

    def walk(self) -> Iterator[Command | Loop]:
        pending = list(reversed(self.body))
        while pending:
            yield (item := pending.pop())
            if isinstance(item, Loop):
                pending += reversed(item.body)

    def bytes_in(self, memory: Memory) -> int:
        return sum(buffer.bytes for buffer in self.buffers.values() if buffer.memory == memory)


@dataclass(frozen=True, eq=False)
class Step:
    """One op. It starts when the step before it has finished on every core."""

    op: Op
    task: Task
    routine: Routine
    addresses: Mapping[str, int]
    """Of each buffer, the same on every core."""
    prefetch: bool = False
    """Whether the `fetch` queue may start as soon as the step before has started."""


@dataclass(frozen=True, eq=False)
class TileProgram:
    source: Graph
    """The lowered graph, by whose ops cycles are reported."""
    target: Target
    split: Split
    tensors: TensorLayouts
    steps: tuple[Step, ...]
    allocation: Mapping[Value, int]
    """The scratchpad address of each tensor that stays on chip. Every core holds an equal share."""

    @property
    def graph(self) -> Graph:
        """What the steps compute: `source`, but with the composites that do not fit in their parts."""
        return self.split.graph

    def padded(self, extents: Mapping[str, int]) -> dict[str, int]:
        """The extents that the chip works on, when these are valid."""
        capacities, policy = self.graph.extents, self.target.policy
        return {name: policy.padded(size, int(capacities[name])) for name, size in extents.items()}

    def __str__(self) -> str:
        from npusim.tiles.printer import to_text

        return to_text(self)


def allocated_bytes(tensor: Value, target: Target) -> int:
    """What a tensor that stays on chip takes of each core's scratchpad."""
    return -(-tensor.type.nbytes // target.cores)
