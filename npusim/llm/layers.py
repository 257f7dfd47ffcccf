"""Where in a model a format loses: each linear's own error, and what errors of each kind do to the logits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from npusim.frontends.checkpoint import Checkpoint, Step
from npusim.ir import Array, Builder, Graph, Op, Value, bind_extents, inline
from npusim.llm.programs import Programs
from npusim.llm.quality import divergence, log_probabilities
from npusim.llm.session import empty_caches
from npusim.program import compile


class Linears:
    """What each linear takes and gives while the float32 model reads some tokens."""

    def __init__(self, checkpoint: Checkpoint, ids: list[int], threads: int | None) -> None:
        step = Step(len(ids), len(ids), all_logits=True)
        graph = bind_extents(checkpoint.graph(step), step.extents(len(ids), len(ids)))
        linears = [op for op in graph.ops if op.kind == "matmul"]
        self._tapped, self._apart, self._threads = compile(_tapped(graph)), _side_by_side(linears), threads
        self._inputs = {"input_ids": np.array([ids], np.int32), **empty_caches(graph)}
        self._inputs |= {op.name: np.zeros(op.result.shape, np.float32) for op in linears}
        self._seen = self._run({})

    def losses(self, programs: Programs) -> tuple[dict[str, float], dict[str, float]]:
        """For linears that are compiled like these programs, and given the right inputs: the relative error of
        each, and the KL divergence when only those of one kind, such as `down_proj`, have their errors."""
        options: dict[str, Any] = {**programs.options, "amp": programs.types.amp}
        program = compile(self._apart, programs.target, **options)
        results = program.run({name: self._seen[name] for name in self._apart.inputs}, self._threads).outputs
        relative: dict[str, float] = {}
        by_kind: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, result in results.items():
            by_kind[name.rpartition(".")[2]][name] = error = result - self._seen[name]
            relative[name] = float(np.linalg.norm(error) / (np.linalg.norm(self._seen[name]) or 1))
        truth = log_probabilities(self._seen["logits"][0])
        return relative, {
            kind: float(divergence(truth, log_probabilities(self._run(errors)["logits"][0])).mean())
            for kind, errors in by_kind.items()
        }

    def _run(self, errors: Mapping[str, Array]) -> dict[str, Array]:
        return self._tapped.run({**self._inputs, **errors}, self._threads).outputs


def _tapped(graph: Graph) -> Graph:
    """The graph, which also gives each linear's input and result, and takes an error to add to that result."""
    b = Builder()
    taps: dict[str, Value] = {}

    def add(op: Op, operands: list[Value]) -> list[Value]:
        result = b.copy(op, operands).result
        if op.kind != "matmul":
            return [result]
        taps.update({f"{op.name}.input": operands[0], op.name: result})
        return [b.add(result, b.input(op.name, result.shape))]

    outputs = inline(graph, [b.input(name, x.shape, x.dtype) for name, x in graph.inputs.items()], add)
    return b.build(dict(zip(graph.outputs, outputs)) | taps, graph.states)


def _side_by_side(linears: list[Op]) -> Graph:
    b, results = Builder(), {}
    for op in linears:
        x, weight = op.operands
        results[op.name] = b.copy(op, [b.input(f"{op.name}.input", x.shape), weight]).result
    return b.build(results)
