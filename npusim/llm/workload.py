"""A request as the target sees it: one prefill, then a decode step for each further token."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from npusim.errors import suggest
from npusim.frontends.checkpoint import Step
from npusim.ir import BF16, F16, F32, DType, require
from npusim.limits import MAX_TOKENS
from npusim.ops.matmul import activation_format
from npusim.quant import Format
from npusim.target import Target
from npusim.timing import Report

_STATIC_CAPACITY = 1024  # what a target that pads to capacity is compiled for, unless the user says
_CACHES: dict[str, DType | Format] = {"fp32": F32, "fp16": F16, "bf16": BF16, "int8": activation_format(None)}


def require_count(name: str, value: object, least: int = 1) -> None:
    fits = isinstance(value, Integral) and least <= int(value) <= MAX_TOKENS
    require(fits, f"{name} is {value!r}, but must be a whole number from {least} to {MAX_TOKENS:,}")


def cache_element(kv_cache: str | None, target: Target, amp: str | None = None) -> DType | Format:
    """What keys and values are kept in: by default, the float type that the model computes in."""
    if kv_cache is None:
        element = _CACHES.get(str(amp).partition(":")[0].lower(), F32)
        return element if target.types.has(str(element)) else target.types.float_type or element
    require(kv_cache in _CACHES, f"'{kv_cache}' is not a type for the KV cache; {suggest(kv_cache, _CACHES)}")
    return _CACHES[kv_cache]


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

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self.workload),
            "first_token_seconds": self.prefill.seconds,
            "tokens_per_second": self.tokens_per_second,
            "memory_bytes": self.memory_bytes,
            "fits": self.fits,
            "prefill": self.prefill.to_dict(),
            "decode": self.decode.to_dict(),
        }
