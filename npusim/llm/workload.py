"""A request as the target sees it: one prefill, then a decode step for each further token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from npusim.frontends.checkpoint import Step
from npusim.ir import DType, require
from npusim.limits import MAX_TOKENS
from npusim.llm.routing import Routing
from npusim.program import Program
from npusim.quant import Format
from npusim.target import Target
from npusim.timing import Report

_STATIC_CAPACITY = 1024  # what a target that pads to capacity is compiled for, unless the user says


def require_count(name: str, value: object, least: int = 1) -> None:
    fits = isinstance(value, Integral) and least <= int(value) <= MAX_TOKENS
    require(fits, f"{name} is {value!r}, but must be a whole number from {least} to {MAX_TOKENS:,}")


class Phase(NamedTuple):
    step: Step
    runs: list[dict[str, int]]  # the extents of each run of its graph


@dataclass(frozen=True)
class Workload:
    """Capacities that are not given are the least that the request and the target's padding allow."""

    prompt_tokens: int
    new_tokens: int
    batch: int = 1
    max_prompt: int | None = None
    max_context: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_count(name, value)
        prompt, total = self.prompt_tokens, self.prompt_tokens + self.new_tokens
        require(
            prompt <= (self.max_prompt or prompt),
            f"the prompt has {prompt:,} tokens, but --max-prompt is {self.max_prompt}; raise it or cut the prompt",
        )
        require(
            total <= (self.max_context or total),
            f"the prompt's {prompt:,} tokens and {self.new_tokens:,} more do not fit a context of "
            f"{self.max_context}; raise --max-context or cut the prompt",
        )

    def phases(self, target: Target, cache: DType | Format) -> dict[str, Phase]:
        block = target.policy.extent_block or _STATIC_CAPACITY
        prompt, total = self.prompt_tokens, self.prompt_tokens + self.new_tokens
        tokens = self.max_prompt or -(-prompt // block) * block
        context = self.max_context or -(-max(total, tokens) // block) * block
        prefill = Step(min(tokens, context), context, self.batch, cache)
        decode = Step(1, context, self.batch, cache)
        return {
            "prefill": Phase(prefill, [prefill.extents(prompt, prompt)]),
            "decode": Phase(decode, [decode.extents(1, length) for length in range(prompt + 1, total)]),
        }


@dataclass(frozen=True)
class Estimate:
    """What a workload costs: `prefill` gives the first new token, and `decode` all the rest."""

    workload: Workload
    prefill: Report
    decode: Report
    passes: Mapping[str, tuple[Program, dict[str, int]]] = field(compare=False, repr=False)
    """The program of each phase that runs, and its extents. Those of decoding are the middle step's."""
    routing: Routing | None = None
    """What is assumed of the experts, if the model has any."""

    @property
    def decoded_tokens(self) -> int:
        return (self.workload.new_tokens - 1) * self.workload.batch

    @property
    def tokens_per_second(self) -> float | None:
        """Over the whole batch, after the first token. None if there is no other."""
        return self.decoded_tokens / self.decode.seconds if self.decode.seconds else None

    @property
    def memory_bytes(self) -> int:
        """The most DRAM in use: weights, the KV cache at its capacity, and activations."""
        return max(report.peak_bytes["dram"] for report in (self.prefill, self.decode))

    @property
    def fits(self) -> bool | None:
        return False if self.decode.fits is False else self.prefill.fits

    def explain(self, op: str) -> str:
        """What `Program.explain` says of an op in each phase."""
        return "\n\n".join(
            f"{_title(phase, extents)}\n{program.explain(op, extents)}"
            for phase, (program, extents) in self.passes.items()
        )

    def trace(self) -> dict[str, Any]:
        """A timeline as from `Program.trace`, with a process for each phase."""
        events, about = [], {}
        for process, (phase, (program, extents)) in enumerate(self.passes.items()):
            trace = program.trace(extents)
            about[phase] = trace["otherData"]
            for event in trace["traceEvents"]:
                if event["name"] == "process_name":
                    event["args"] = {"name": f"{program.target.name}: {_title(phase, extents)}"}
                events.append(event | {"pid": process})
        return trace | {"traceEvents": events, "otherData": about}

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self.workload),
            "first_token_seconds": self.prefill.seconds,
            "tokens_per_second": self.tokens_per_second,
            "memory_bytes": self.memory_bytes,
            "fits": self.fits,
            **({"assumed_routing": self.routing.to_dict()} if self.routing else {}),
            "prefill": self.prefill.to_dict(),
            "decode": self.decode.to_dict(),
        }


def _title(phase: str, extents: Mapping[str, int]) -> str:
    return f"{phase} at {' and '.join(f'{name}={size}' for name, size in extents.items())}"
