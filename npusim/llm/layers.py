"""Where in a model a format loses: each linear's own error, and what errors of each kind do to the logits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npusim.frontends.checkpoint import Checkpoint, Step
from npusim.ir import Array, Builder, Graph, Op, Value, bind_extents, inline
from npusim.llm.programs import Programs
from npusim.llm.quality import divergence, log_probabilities
from npusim.llm.session import empty_caches
from npusim.passes.groupwise.quantise import is_linear, routers
from npusim.program import compile


class Linears:
    """What each linear takes and gives while the float32 model reads some tokens."""

    def __init__(self, checkpoint: Checkpoint, ids: list[int], threads: int | None) -> None:
        step = Step(len(ids), len(ids), all_logits=True)
        graph = bind_extents(checkpoint.graph(step), step.extents(len(ids), len(ids)))
        spared = routers(graph)
        linears = [op for op in graph.ops if is_linear(op) and op not in spared]
        self._tapped, self._apart = compile(_tapped(graph, set(linears))), _side_by_side(linears)
        self._inputs = {"input_ids": np.array([ids], np.int32), **empty_caches(graph)}
        self._inputs |= {op.name: np.zeros(op.result.shape, np.float32) for op in linears}
        self._threads = threads
        self._seen = self._run({})
        self._truth = log_probabilities(self._seen["logits"][0])
        self.weights = {op.name: op.operands[1].name for op in linears}  # the name of each one's constant

    def errors(self, programs: Programs) -> dict[str, Array]:
        """The error of each linear, if it is compiled like these programs and given the right inputs."""
        options: dict[str, Any] = {**programs.options, "amp": programs.types.amp}
        program = compile(self._apart, programs.target, **options)
        results = program.run({name: self._seen[name] for name in self._apart.inputs}, self._threads).outputs
        return {name: result - self._seen[name] for name, result in results.items()}

    def divergence(self, errors: Mapping[str, Array]) -> float:
        """The KL divergence when only some linears have their errors."""
        return float(divergence(self._truth, log_probabilities(self._run(errors)["logits"][0])).mean())

    def losses(self, programs: Programs) -> tuple[dict[str, float], dict[str, float]]:
        """The relative error of each linear, and the divergence that each kind, such as `down_proj`, causes alone."""
        relative: dict[str, float] = {}
        by_kind: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, error in self.errors(programs).items():
            by_kind[kind_of(name)][name] = error
            relative[name] = float(np.linalg.norm(error) / (np.linalg.norm(self._seen[name]) or 1))
        return relative, {kind: self.divergence(errors) for kind, errors in by_kind.items()}

    def _run(self, errors: Mapping[str, Array]) -> dict[str, Array]:
        return self._tapped.run({**self._inputs, **errors}, self._threads).outputs


def kind_of(linear: str) -> str:
    return linear.rpartition(".")[2]


def _tapped(graph: Graph, linears: set[Op]) -> Graph:
    """The graph, which also gives each linear's inputs and result, and takes an error to add to that result."""
    b = Builder()
    taps: dict[str, Value] = {}

    def add(op: Op, operands: list[Value]) -> Sequence[Value]:
        results = b.copy(op, operands).results
        if op not in linears:
            return results
        taps.update({f"{op.name}.in{place}": x for place, x in enumerate(operands) if place != 1})
        taps[op.name] = results[0]
        return [b.add(results[0], b.input(op.name, op.result.shape))]

    outputs = inline(graph, [b.input(name, x.shape, x.dtype) for name, x in graph.inputs.items()], add)
    return b.build(dict(zip(graph.outputs, outputs)) | taps, graph.states)


def _side_by_side(linears: list[Op]) -> Graph:
    b, results = Builder(), {}
    for op in linears:
        operands = [
            x if place == 1 else b.input(f"{op.name}.in{place}", x.shape, x.dtype)
            for place, x in enumerate(op.operands)
        ]
        results[op.name] = b.copy(op, operands).result
    return b.build(results)
