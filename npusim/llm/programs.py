"""The programs of one checkpoint on one target, each compiled when it is first needed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from npusim.frontends.checkpoint import Checkpoint, Step
from npusim.llm.workload import Estimate, Workload, cache_element
from npusim.program import Program, compile
from npusim.target import Target, load_target
from npusim.target.stacks import for_decoders
from npusim.timing import time_runs

Progress = Callable[[int, int], None]  # takes how much is done, and how much there is


class Programs(dict[Step, Program]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        target: str | Path | Target = "generic",
        set: Mapping[str, Any] | None = None,
        kv_cache: str | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        self.checkpoint, self.target, self.options = (
            checkpoint,
            for_decoders(load_target(target, set)),
            options,
        )
        self.cache, self.progress = cache_element(kv_cache, self.target, options.get("amp")), progress

    def __missing__(self, step: Step) -> Program:
        return self.setdefault(step, self._compile(step))

    def estimate(self, workload: Workload) -> Estimate:
        """Its programs are not kept, since nearly every request has capacities of its own."""
        reports = {}
        for name, (step, runs) in workload.phases(self.target, self.cache).items():
            program = self.get(step) or self._compile(step)
            report = time_runs(program.tiles, runs)
            reports[name] = msgspec.structs.replace(report, changes=list(program.lowered.changes))
        return Estimate(workload, **reports)

    def _compile(self, step: Step) -> Program:
        return compile(self.checkpoint.graph(step), self.target, **self.options)
