"""How much each linear of a model loses in a format, apart from what the ones before it lost."""

from dataclasses import replace

import numpy as np

from npusim.frontends.checkpoint import Checkpoint, Step
from npusim.ir import Array, Builder
from npusim.llm.programs import Programs
from npusim.llm.session import empty_caches
from npusim.program import compile


class Linears:
    """A model's linears side by side, with what each takes and gives when the float model reads some tokens."""

    def __init__(self, checkpoint: Checkpoint, ids: list[int], threads: int | None) -> None:
        graph = checkpoint.graph(Step(len(ids), len(ids), all_logits=True))
        linears = {op.name: op for op in graph.ops if op.kind == "matmul"}
        taps = {f"{name}.input": op.operands[0] for name, op in linears.items()}
        taps |= {name: op.result for name, op in linears.items()}
        tapped = compile(replace(graph, outputs={**graph.outputs, **taps}))
        inputs = {"input_ids": np.array([ids], np.int32), **empty_caches(graph)}
        self._seen, self._threads = tapped.run(inputs, threads).outputs, threads

        b, results = Builder(), {}
        for name, op in linears.items():
            x, weight = op.operands
            results[name] = b.copy(op, [b.input(f"{name}.input", x.type.capacity), weight]).result
        self._graph = b.build(results)

    def errors(self, programs: Programs) -> dict[str, float]:
        """The length of each linear's error over that of its result, when it is compiled like these programs."""
        program = compile(self._graph, programs.target, **programs.options)
        results = program.run({name: self._seen[name] for name in self._graph.inputs}, self._threads).outputs
        return {name: _relative_error(result, self._seen[name]) for name, result in results.items()}


def _relative_error(result: Array, expected: Array) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(result - wide) / (np.linalg.norm(wide) or 1))
