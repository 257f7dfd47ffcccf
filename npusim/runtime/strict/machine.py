"""Executes each instruction of a tile program, on the same kernels as a fast run."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from npusim.errors import HazardError
from npusim.ir import Data, Graph, Value, resolve_extents
from npusim.quant import Quantised
from npusim.runtime.executable import Executable
from npusim.runtime.ports import Port, check_input_names
from npusim.runtime.strict.memory import Contents
from npusim.runtime.strict.order import Issued, Order
from npusim.runtime.strict.stores import Stores
from npusim.runtime.strict.tensors import TensorStore
from npusim.target.memories import memories
from npusim.tiles import Place, TensorBox, Tile, TileProgram, unroll


def run_strictly(
    program: TileProgram,
    inputs: Mapping[str, Any],
    threads: int | None = None,
    extents: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """The outputs of `Executable.run`, or a `HazardError` for the first unsafe instruction."""
    graph, sizes = program.graph, resolve_extents(program.graph, extents)
    check_input_names(inputs, graph)
    ports = {name: Port(name, value.type, name in graph.states) for name, value in graph.inputs.items()}
    given = {name: port.accept(inputs[name], sizes) for name, port in ports.items()}
    tensors = TensorStore(
        {graph.inputs[name]: port.type.from_parts(given[name]) for name, port in ports.items()}, sizes
    )
    if (padded := program.padded(sizes)) != sizes:
        # The chip works on the padding too. Its values are thrown away, but its hazards are real.
        _Machine(program, None, threads).run(padded)
    _Machine(program, tensors, threads).run(sizes)

    outputs = {
        name: Port(name, value.type).present(_copies(tensors.whole(value)), sizes)
        for name, value in graph.outputs.items()
    }
    for before, after in graph.states.items():
        for held, new in zip(given[before], _copies(outputs[after])):
            held[tuple(map(slice, new.shape))] = new
        outputs[after] = ports[before].present(given[before], sizes)
    return outputs


def _copies(data: Data) -> list[Any]:
    return [np.array(array, order="C") for array in (data.arrays if isinstance(data, Quantised) else [data])]


class _Machine:
    """Without `tensors` it makes every access, and computes nothing."""

    def __init__(self, program: TileProgram, tensors: TensorStore | None, threads: int | None) -> None:
        self.program, self.tensors, self.threads = program, tensors, threads
        target, reach = program.target, max((max(step.prefetch, 1) for step in program.steps), default=1)
        self.memories = {
            name: [
                Contents(memory.bytes, reach) for _ in range(target.cores if memory.scope == "core" else 1)
            ]
            for name, memory in memories(target).items()
            if memory.on_chip
        }
        for value in (x for x in program.tensors.preloaded if x in program.allocation):
            for contents in self.memories[program.allocation[value].memory]:
                contents.preload(program.allocation[value], value)
        self.readers: dict[Value, Issued] = {}
        """The last to read each tensor, which an update in place must wait for."""
        self.executables: dict[Graph, Executable] = {}
        self.resident: set[Value] = set()

    def run(self, extents: Mapping[str, int]) -> None:
        program, order, dying = self.program, Order(self.program), defaultdict(list)
        for value in (result for step in program.steps for result in step.op.results):
            if (base := program.tensors.base(value)) not in program.tensors.outputs:
                dying[program.tensors.lifetimes[base][-1]].append(value)
        batches = groupby(unroll(program, extents), key=lambda instruction: instruction.step)
        number, instructions = next(batches, (-1, ()))
        for index, step in enumerate(program.steps):
            self.stores = Stores(step.op.results, extents)
            if self.tensors:
                self.tensors.begin_step(step.op.results)
            if number == index:  # a step on empty tensors has no instructions
                for instruction in instructions:
                    self._execute(order.begin(instruction))
                number, instructions = next(batches, (-1, ()))
            self.stores.check_complete(step.op.name)
            if self.tensors:
                self.tensors.end_step(dying[index])
            self.executables.clear()

    def _execute(self, event: Issued) -> None:
        instruction = event.instruction
        data = [self._read(event, source) for source in instruction.reads]
        if not self.tensors:
            data = [None] * len(instruction.writes)
        elif (graph := instruction.graph) is not None:
            if graph not in self.executables:
                self.executables[graph] = Executable(graph)
            data = list(self.executables[graph].run(dict(zip(graph.inputs, data)), self.threads).values())
        for destination, values in zip(instruction.writes, data, strict=True):
            self._write(event, destination, values)

    def _read(self, event: Issued, source: Tile | TensorBox) -> Any:
        if isinstance(source, Tile):
            if not source.type.size:
                return np.zeros(source.type.shape, source.type.dtype.numpy)
            return self._own(event, source.place).read(event, source.place, (event.instruction.step, source))
        layouts = self.program.tensors
        base, writer = layouts.base(source.value), layouts.last_writers.get(source.value, -1)
        if writer > max(event.settled, -1):
            raise HazardError(
                f"race: {event} reads '{base.name}' while op '{layouts.working[writer].name}' may be writing it"
            )
        if not self.program.steps[event.instruction.step].task.in_place:
            self.readers[base] = event
        if source.allocated and base.type.size:
            for memory in self.memories[source.allocated.memory]:
                memory.read(event, source.allocated, base)
        return self.tensors and self.tensors.read(source.value, source.box)

    def _write(self, event: Issued, destination: Tile | TensorBox, data: Data) -> None:
        if isinstance(destination, Tile):
            place, step = destination.place, event.instruction.step
            slot = self.program.steps[step].routine.buffers[destination.name].slot_bytes
            if place.stop - place.start > slot:
                raise HazardError(
                    f"overrun: {event} writes {place.stop - place.start:,} bytes to a slot of {slot:,}"
                )
            self._own(event, place).write(event, place, (step, destination), data)
            return
        value, allocated = destination.value, destination.allocated
        base, running = self.program.tensors.base(value), self.program.steps[event.instruction.step]
        if running.task.in_place and (reader := self.readers.get(running.op.operands[0])):
            event.must_follow(reader, f"the state '{running.op.operands[0].name}'")
        if allocated and base.type.size:
            for memory in self.memories[allocated.memory]:
                (memory.share if base in self.resident else memory.write)(event, allocated, base)
            self.resident.add(base)
        self.stores.add(event, value, destination.box)
        if self.tensors:
            self.tensors.write(value, destination.box, data)

    def _own(self, event: Issued, place: Place) -> Contents:
        if place.memory not in self.memories:
            raise HazardError(f"overrun: {event} uses the {place.memory}, and the target has none")
        return self.memories[place.memory][event.instruction.core]
