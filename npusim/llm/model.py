"""A language model on a target: it generates text, gives logits, and says what both cost."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from npusim.errors import MissingWeights
from npusim.frontends.checkpoint import open_checkpoint
from npusim.ir import Array, require
from npusim.llm.gguf_text import GgufText
from npusim.llm.programs import Programs, Progress
from npusim.llm.routing import Routing, observed_routing
from npusim.llm.sampling import Sampler
from npusim.llm.session import LEAST_CONTEXT, Session, TokenIds, checked_ids, roomy
from npusim.llm.text import Stream, Text
from npusim.llm.workload import Estimate, Workload, require_count
from npusim.target import Target
from npusim.timing import Report


def load(
    model: str | Path,
    target: str | Path | Target = "generic",
    *,
    max_prompt: int | None = None,
    max_context: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> "LLM":
    """Opens a checkpoint's folder or Hugging Face name. Weights are read and quantised at the first run.

    `progress` hears how far that has got. The options are those of `npusim.compile`.
    """
    programs = Programs(open_checkpoint(model), target, progress=progress, **options)
    llm = LLM(programs, max_prompt, max_context)
    programs[llm.session(1).step(1)]  # decoding needs this anyway, and a bad option is refused now
    return llm


def estimate(
    model: str | Path,
    target: str | Path | Target = "generic",
    *,
    prompt_tokens: int = 128,
    new_tokens: int = 64,
    batch: int = 1,
    max_prompt: int | None = None,
    max_context: int | None = None,
    **options: Any,
) -> Estimate:
    """What a request costs, from the model's config alone. It also takes a short name such as `qwen3-8b`."""
    workload = Workload(prompt_tokens, new_tokens, batch, max_prompt, max_context)
    return Programs(open_checkpoint(model, weights=False), target, **options).estimate(workload)


@dataclass(frozen=True, eq=False)
class Reply:
    """The new tokens. Only `token_ids` has a final end-of-sequence token. Without a tokenizer `text` is None."""

    text: str | None
    token_ids: list[int]
    prompt_ids: list[int] = field(repr=False)
    stop: Literal["end", "max_new_tokens", "max_context"]
    _model: "LLM" = field(repr=False)
    routing: Routing | None = field(default=None, repr=False)
    """The experts that were really used, if the model has any."""

    @cached_property
    def estimate(self) -> Estimate:
        return self._model.estimate(len(self.prompt_ids), len(self.token_ids))

    @property
    def prefill(self) -> Report:
        """The cost of the first new token."""
        return self.estimate.prefill

    @property
    def decode(self) -> Report:
        """The cost of all the others."""
        return self.estimate.decode


class LLM:
    """A checkpoint on a target, as `load` gives it. Several threads may use it at once."""

    def __init__(
        self, programs: Programs, max_prompt: int | None = None, max_context: int | None = None
    ) -> None:
        self.programs, self.max_prompt, self.max_context = programs, max_prompt, max_context
        self.config = config = programs.checkpoint.config
        for name, capacity in (("max_prompt", max_prompt), ("max_context", max_context)):
            if capacity is not None:
                require_count(name, capacity)
        self._spare: dict[int, Session] = {}
        self._longest = max_context or config.longest_context

    def __repr__(self) -> str:
        return f"<LLM {self.programs.checkpoint.name} on {self.programs.target.name}>"

    @cached_property
    def text(self) -> Text:
        checkpoint = self.programs.checkpoint
        if checkpoint.folder is None:
            raise MissingWeights(f"{checkpoint.name} has no weight files, so it can only be estimated")
        if checkpoint.metadata is not None:
            return GgufText(checkpoint, checkpoint.folder, checkpoint.metadata)
        return Text(checkpoint, checkpoint.folder)

    def estimate(self, prompt_tokens: int, new_tokens: int, batch: int = 1) -> Estimate:
        """What a request costs on the target. It reads no weights."""
        return self.programs.estimate(
            Workload(prompt_tokens, new_tokens, batch, self.max_prompt, self.max_context)
        )

    def session(self, length: int, threads: int | None = None) -> Session:
        """An empty KV cache with room for `length` tokens, which `feed` fills in pieces of any size."""
        self._require_room(length, f"{length:,} tokens")
        return Session(self.programs, self.max_context or roomy(length, LEAST_CONTEXT), threads)

    def logits(self, token_ids: TokenIds, threads: int | None = None) -> Array:
        """The logits that follow each token, as `[tokens, vocabulary]`."""
        ids = checked_ids(token_ids, self.config.vocab_size)
        with self._borrowed(len(ids), threads) as session:
            return session.feed(ids, all_logits=True)

    def generate(
        self,
        prompt: str | TokenIds,
        max_new_tokens: int = 64,
        min_new_tokens: int = 0,
        threads: int | None = None,
        *,
        chat: bool = True,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stream: Callable[[str], object] | None = None,
    ) -> Reply:
        """Continues token ids as they are, or answers text, which gets the chat template if `chat`.

        It is greedy unless `temperature` is above 0. `stream` is called with each piece of text as it comes.
        """
        sample = Sampler(temperature, top_k, top_p, seed)
        ends, vocabulary = self.text.end_tokens, self.text.vocabulary
        given = self.text.encode(prompt, chat) if isinstance(prompt, str) else prompt
        ids = checked_ids(given, self.config.vocab_size)
        count = self._new_tokens(len(ids), max_new_tokens, min_new_tokens)
        live = Stream(vocabulary, stream) if vocabulary and stream else None
        new: list[int] = []
        ending: list[int] = []
        choices: list[Mapping[str, Array]] = []
        with self._borrowed(len(ids) + count, threads) as session:
            while len(new) < count and not ending:
                logits = session.feed(new[-1:] or ids)[0]
                for end in ends if len(new) < min_new_tokens else ():
                    logits[end] = -np.inf
                choices += [session.routing] if session.routing else []
                token = sample(logits)
                (ending if token in ends else new).append(token)
                if live:
                    live.update(new, final=bool(ending) or len(new) == count)
        text = vocabulary.decode(new) if vocabulary else None
        routing = observed_routing(self.config, choices) if choices else None
        if ending:
            return Reply(text, new + ending, ids, "end", self, routing)
        return Reply(
            text, new, ids, "max_new_tokens" if count == max_new_tokens else "max_context", self, routing
        )

    @contextmanager
    def _borrowed(self, length: int, threads: int | None) -> Iterator[Session]:
        """An empty session. The last one is kept for the next request, which then waits for no new pages."""
        fresh, key = self.session(length, threads), roomy(length, LEAST_CONTEXT)
        session = self._spare.pop(key, fresh)
        self._spare, session.threads = {}, threads
        yield session
        session.token_ids.clear()
        self._spare = {key: session}

    def _new_tokens(self, prompt: int, most: int, least: int) -> int:
        """How many tokens may be generated. A reply stops where the context ends."""
        require_count("max_new_tokens", most)
        require_count("min_new_tokens", least, least=0)
        require(least <= most, f"min_new_tokens is {least}, which is more than max_new_tokens, {most}")
        needed = max(least, 1)
        Workload(prompt, needed, 1, self.max_prompt, self.max_context)
        self._require_room(prompt + needed, f"the prompt's {prompt:,} tokens and {needed:,} more")
        return min(most, self._longest - prompt)

    def _require_room(self, length: int, what: str) -> None:
        if self.config.family.gpt2:
            known = self.config.max_position_embeddings
            require(length <= known, f"{what} are too long: the model has learned only {known:,} positions")
        limit = "--max-context" if self.max_context else "the model's context"
        require(
            length <= self._longest,
            f"{what} are too long for {limit} of {self._longest:,}; use fewer, or set a larger --max-context",
        )
