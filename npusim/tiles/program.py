"""The tile program: one step for each op, and each step a folded loop nest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from npusim.ir import Graph, Op, Value
from npusim.ops.tiling import Ranges, Tiling, valid_size
from npusim.target import Target
from npusim.target.memories import memories
from npusim.tiles.splits import Split
from npusim.tiles.stages import Pipeline
from npusim.tiles.tasks import Task
from npusim.tiles.tensors import TensorLayouts

QUEUES = ("fetch", "load", "store", "matrix", "vector")
"""Each core has these. `fetch` and `load` both bring tiles in; `fetch` may run ahead of its step."""

Verb = Literal["fetch", "load", "store", "run", "sync", "stream"]


class Place(NamedTuple):
    """Bytes of an on-chip memory."""

    memory: str
    start: int
    stop: int


class Command(NamedTuple):
    """An instruction, on whichever tile the loops around it are at.

    `fetch`, `load` and `store` name a value, `run` a stage, and `sync`, which only passes tokens,
    a queue. `stream` does the whole op from memory to memory, without buffers.
    """

    verb: Verb
    subject: str = ""
    waits: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()
    multicast: bool = False
    """Whether cores that need the same tile at the same time share one transfer."""

    def __str__(self) -> str:
        words = [self.verb, self.subject, "multicast" * self.multicast]
        for keyword, tokens in (("wait", self.waits), ("signal", self.signals)):
            words += [keyword, *tokens] if tokens else []
        return " ".join(filter(None, words))

    def queue(self, pipeline: Pipeline) -> str:
        if self.verb == "run":
            return pipeline.stages[self.subject].queue
        return {"sync": self.subject, "stream": "load"}.get(self.verb, self.verb)

    def buffers(self, pipeline: Pipeline) -> tuple[list[str], list[str]]:
        """The values that it reads, and those that it writes."""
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
    """Space for the tiles of one value. Each new tile goes to the next slot."""

    memory: str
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
    direct: tuple[str, ...] = ()
    """The operands and results that engines use where they lie in the scratchpad."""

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

    def bytes_in(self, memory: str) -> int:
        return sum(buffer.bytes for buffer in self.buffers.values() if buffer.memory == memory)


@dataclass(frozen=True, eq=False)
class Step:
    """One op. It starts when all earlier steps have finished on every core, but for the exceptions below."""

    op: Op
    task: Task
    routine: Routine
    addresses: Mapping[str, int]
    """Of each buffer, the same on every core."""
    prefetch: int = 0
    """How many of the steps before it may be unfinished when its `fetch` queue starts."""
    overlap: bool = False
    """Whether the step before it may be unfinished when its queues start."""


@dataclass(frozen=True, eq=False)
class TileProgram:
    source: Graph
    """The lowered graph, by whose ops cycles are reported."""
    target: Target
    split: Split
    tensors: TensorLayouts
    steps: tuple[Step, ...]
    allocation: Mapping[Value, Place]
    """Where each tensor that stays on chip lies. In the scratchpad, every core holds an equal share there."""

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


def allocated_bytes(tensor: Value, memory: str, target: Target) -> int:
    """What a tensor takes of a memory, or of each core's own."""
    return -(-tensor.type.nbytes // (target.cores if memories(target)[memory].scope == "core" else 1))
