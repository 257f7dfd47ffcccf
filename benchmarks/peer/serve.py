"""Answers pickled calls on stdin. The name of a contestant loads it, and `turn` times it."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contest import median_seconds


class OnnxRuntime:
    def __init__(self, model: str | bytes, inputs: dict[str, Any], threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session, self._inputs = onnxruntime.InferenceSession(model, options), inputs

    def outputs(self) -> Any:
        return self._session.run(None, self._inputs)

    def turn(self) -> float:
        session, inputs = self._session, self._inputs
        return median_seconds(lambda: session.run(None, inputs))


class Decoder:
    """Greedy generation. A turn gives the seconds of the prefill, and of one later token."""

    def __init__(self, prompt: list[int], new_tokens: int) -> None:
        self.prompt, self.new_tokens = prompt, new_tokens

    def begin(self) -> Callable[[list[int]], Any]:
        """A function that appends tokens to a new sequence, and gives the logits that follow."""
        raise NotImplementedError

    def outputs(self) -> Any:
        return np.array(self.begin()(self.prompt))

    def turn(self) -> tuple[float, float]:
        feed = self.begin()
        start = time.perf_counter()
        token = int(feed(self.prompt).argmax())
        first = time.perf_counter()
        for _ in range(self.new_tokens - 1):
            token = int(feed([token]).argmax())
        return first - start, (time.perf_counter() - first) / (self.new_tokens - 1)


class LlamaCpp(Decoder):
    def __init__(self, model: str, prompt: list[int], new_tokens: int, threads: int, flash: bool) -> None:
        from llama_cpp import Llama

        super().__init__(prompt, new_tokens)
        counts = {"n_ctx": len(prompt) + new_tokens, "n_threads": threads, "n_threads_batch": threads}
        self._llama = Llama(model, flash_attn=flash, verbose=False, **counts)

    def begin(self) -> Callable[[list[int]], Any]:
        from llama_cpp import llama_get_logits_ith

        llama, size = self._llama, self._llama.n_vocab()
        llama.reset()

        def feed(tokens: list[int]) -> Any:
            llama.eval(tokens)
            return np.ctypeslib.as_array(llama_get_logits_ith(llama.ctx, -1), (size,))

        return feed


class Genai(Decoder):
    def __init__(self, model: str, prompt: list[int], new_tokens: int, threads: int) -> None:
        import onnxruntime_genai as genai

        super().__init__(prompt, new_tokens)
        config = genai.Config(model)
        config.overlay(
            f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}'
        )
        self._model = genai.Model(config)

    def begin(self) -> Callable[[list[int]], Any]:
        import onnxruntime_genai as genai

        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=len(self.prompt) + self.new_tokens)
        generator = genai.Generator(self._model, settings)

        def feed(tokens: list[int]) -> Any:
            generator.append_tokens(np.array(tokens, np.int32))
            return generator.get_logits().ravel()

        return feed


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the peers print must not mix with the answers.
    contestant: Any = None
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        if method != "turn":
            contestant = {"OnnxRuntime": OnnxRuntime, "LlamaCpp": LlamaCpp, "Genai": Genai}[method](
                *arguments
            )
        pickle.dump(contestant.turn() if method == "turn" else contestant.outputs(), answers)
        answers.flush()


if __name__ == "__main__":
    main()
