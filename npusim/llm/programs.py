"""The programs of one checkpoint on one target, each compiled when it is first needed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from npusim.frontends.checkpoint import Checkpoint, Step
from npusim.frontends.checkpoint.slots import routers
from npusim.llm.routing import assumed_routing
from npusim.llm.workload import Estimate, Workload
from npusim.passes import Options
from npusim.passes.precision.decoders import decoder_types
from npusim.program import Program, compile
from npusim.spelling import as_options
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
        self.checkpoint, self.options = checkpoint, options
        self.target = for_decoders(load_target(target, set))
        given = {name: value for name, value in options.items() if name not in ("pins", "plugin")}
        self._words = as_options({"set": set, **given, "kv_cache": kv_cache})
        chosen = {name: options[name] for name in ("amp", "passes", "disable") if name in options}
        self.types = decoder_types(self.target, Options(**chosen, kv_cache=kv_cache))
        self.cache, self._kv_cache, self.progress = self.types.cache, kv_cache, progress

    def __missing__(self, step: Step) -> Program:
        return self.setdefault(step, self._compile(step))

    def estimate(self, workload: Workload) -> Estimate:
        """Its programs are not kept, since nearly every request has capacities of its own."""
        reports, passes = {}, {}
        for name, (step, runs) in workload.phases(self.target, self.cache).items():
            program = self.get(step) or self._compile(step)
            report = time_runs(program.tiles, runs)
            reports[name] = msgspec.structs.replace(
                report, changes=list(program.lowered.changes), options=self._words
            )
            if runs:
                passes[name] = program, runs[len(runs) // 2]
        config, skew = self.checkpoint.config, self.options.get("expert_skew") or 0.0
        routing = (
            assumed_routing(config, skew, workload.prompt_tokens, workload.batch) if routers(config) else None
        )
        return Estimate(workload, **reports, passes=passes, routing=routing)

    def _compile(self, step: Step) -> Program:
        graph = self.checkpoint.graph(replace(step, dtype=self.types.compute))
        options = dict(self.options)
        if step.tokens == 1 and options.get("pins"):
            options["pins"] = {pattern: _for_one_row(pin) for pattern, pin in options["pins"].items()}
        return compile(graph, self.target, kv_cache=self._kv_cache, **options)


def _for_one_row(pin: object) -> dict[str, Any]:
    """A pin without its choices along `m`, which are for the prefill: a single token has nothing to tile."""
    choices: dict[str, Any] = msgspec.to_builtins(pin)
    for key, dims in choices.items():
        if isinstance(dims, dict):
            choices[key] = {dim: size for dim, size in dims.items() if dim != "m"}
    return choices | {"order": [dim for dim in choices.get("order", ()) if dim != "m"]}
