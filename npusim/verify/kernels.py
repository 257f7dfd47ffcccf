"""Runs a lowered graph one op at a time, and holds each distinct kernel call to its bound."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npusim.ir import Builder, Data, Graph, Op, Value
from npusim.ir.traits import only_moves
from npusim.ops.bounds import Bound, enclose, real
from npusim.ops.reference import constant_data, widen
from npusim.quant import Quantised
from npusim.runtime import Executable
from npusim.verify.findings import MAX_FAULTS
from npusim.verify.measure import relative_error
from npusim.verify.probes import PATTERNS, REAL, drawn, generator
from npusim.verify.signatures import outline, signature


@dataclass(frozen=True)
class Miss:
    """A kernel's result outside its bound."""

    op: Op
    graph: Graph  # of that op alone
    inputs: dict[str, Data]
    probe: str
    reason: str
    error: float


def narrowed(data: Data, value: Value) -> Data:
    """A copy of widened data, in the dtype of its value."""
    if isinstance(data, Quantised):
        return Quantised(data.format, data.length, *map(np.array, data.arrays))
    with np.errstate(over="ignore"):
        return np.array(data, order="C").astype(value.dtype.numpy)


def execute(executable: Executable, given: Mapping[str, Data], threads: int | None = None) -> list[Data]:
    """Runs the kernels on widened data, and widens their results."""
    inputs = {name: narrowed(given[name], x) for name, x in executable.graph.inputs.items()}
    return list(map(widen, executable.run(inputs, threads).values()))


def outside(bound: Bound, got: Data) -> str | None:
    """Says which values lie outside a bound, if any do."""
    values = real(got)
    if not (wrong := bound.misses(Bound.exactly(values))).any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{wrong.sum():,} of {wrong.size:,} values lie outside their bound: "
        f"{list(at)} is {values[at]:.9g} and should be from {bound.low[at]:.9g} to {bound.high[at]:.9g}"
    )


def alone(op: Op) -> Graph:
    """The op as a graph. Its constants stay constants, so that it gets the kernel that it has in its model."""
    b = Builder()
    operands = [
        x if x.recipe else b.input(f"in{i}", x.shape, x.type.element) for i, x in enumerate(op.operands)
    ]
    return b.build({f"out{index}": result for index, result in enumerate(b.copy(op, operands).results)})


class Kernels:
    """A step for `stream`. It goes on after a miss, so that the layers can be reported."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._seen: set[Hashable] = set()
        self.calls = 0
        self.misses: list[Miss] = []

    @property
    def distinct(self) -> int:
        return len(self._seen)

    def __call__(self, op: Op, operands: Sequence[Data]) -> Sequence[Data]:
        graph = alone(op)
        executable = Executable(graph)
        given = {name: operands[int(name[2:])] for name in graph.inputs}
        results = execute(executable, given, self._threads)
        self.calls += 1
        key = signature(graph, lambda x: outline(x) if x.recipe else None)
        if key not in self._seen and len(self.misses) < MAX_FAULTS:
            self._seen.add(key)
            self.misses += filter(None, [self._check(op, executable, given)])
        return results

    def _check(self, op: Op, executable: Executable, given: dict[str, Data]) -> Miss | None:
        graph = executable.graph
        constants = {x: constant_data(x) for x in graph.constants}
        for probe in [REAL] if only_moves(op) else [REAL, *PATTERNS]:
            rng = generator(probe)
            inputs = {
                name: given[name] if probe == REAL else drawn(probe, x, given[name], rng)
                for name, x in graph.inputs.items()
            }
            bounds = enclose(graph, list(inputs.values()), constant=constants.__getitem__)
            for bound, got in zip(bounds, execute(executable, inputs, self._threads)):
                if reason := outside(bound, got):
                    return Miss(op, graph, inputs, probe, reason, relative_error(got, bound.middle))
        return None
