"""One sequence on its way through a model: the tokens so far, and their keys and values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.checkpoint import Step
from npusim.frontends.checkpoint.slots import routers
from npusim.ir import Array, Data, Graph, TensorType, require
from npusim.llm.programs import Programs

if TYPE_CHECKING:
    from npusim.runtime.executable import Call

LEAST_TOKENS, LEAST_CONTEXT = 512, 1024

TokenIds = Sequence[int] | Array
_INTEGERS = int | np.integer


def checked_ids(token_ids: TokenIds, size: int) -> list[int]:
    ids = token_ids if isinstance(token_ids, list) else np.asarray(token_ids, dtype=object).tolist()
    whole = isinstance(ids, list) and all(isinstance(token, _INTEGERS) for token in ids)
    require(whole, "token ids must be a flat list of integers")
    require(ids, "the prompt has no tokens")
    for token in (min(ids), max(ids)):
        if not 0 <= token < size:
            raise NpusimError(f"the token id {token} is outside the vocabulary of {size:,} tokens")
    return list(map(int, ids))


def roomy(count: int, least: int) -> int:
    """A capacity that serves many requests. Capacities change no value, and each costs a compilation."""
    return max(least, 1 << (count - 1).bit_length())


class Session:
    def __init__(self, programs: Programs, context: int, threads: int | None) -> None:
        self._programs, self._context, self.threads = programs, context, threads
        self._switch = programs.checkpoint.config.rope_parameters.switch
        self._routers = routers(programs.checkpoint.config)
        self._caches: dict[str, Data] = {}
        self._runs: dict[Step, Call] = {}
        self.token_ids: list[int] = []
        self.routing: dict[str, Array] = {}
        """The experts that each router chose for the tokens that were fed last."""

    def feed(self, token_ids: TokenIds, all_logits: bool = False) -> Array:
        """Appends tokens, and gives the logits of the last one, or of each, as `[tokens, vocabulary]`."""
        ids = checked_ids(token_ids, self._programs.checkpoint.config.vocab_size)
        before, after = len(self.token_ids), len(self.token_ids) + len(ids)
        require(after <= self._context, f"the session has room for only {self._context - before} more tokens")
        # Past the switch, the keys in the cache are wrong: they were turned by the other frequencies.
        taken = [*self.token_ids, *ids] if self._switch and before <= self._switch < after else ids
        step = self.step(len(taken), all_logits)
        run = self._runs.pop(step, None) or self._start(step)
        inputs = {"input_ids": np.array([taken], np.int32)}
        outputs = run(inputs, self.threads, step.extents(len(taken), after))
        logits: Array = outputs["logits"]
        self.routing = {name: outputs[name] for name in self._routers}
        self._runs[step] = run  # One that was stopped midway is never used again.
        self.token_ids.extend(ids)
        return logits[0, before - after :]

    def _start(self, step: Step) -> "Call":
        executable = self._programs[step].executable
        executable.prepare(self.threads, None if self._caches else self._programs.progress)
        self._caches = self._caches or empty_caches(executable.graph)
        return executable.holding(self._caches)

    def step(self, tokens: int, all_logits: bool = False) -> Step:
        capacity = 1 if tokens == 1 else min(roomy(tokens, LEAST_TOKENS), self._context)
        return Step(
            capacity,
            self._context,
            cache=self._programs.cache,
            all_logits=all_logits,
            routing=bool(self._routers),
        )


def empty_caches(graph: Graph) -> dict[str, Data]:
    from npusim.runtime.pages import streamed_memory  # An estimate needs no runtime.

    def empty(part: TensorType) -> Array:
        return streamed_memory(part.nbytes).view(part.dtype.numpy).reshape(part.capacity)

    types = {name: graph.inputs[name].type for name in graph.states}
    return {name: type.from_parts(list(map(empty, type.parts))) for name, type in types.items()}
