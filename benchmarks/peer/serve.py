"""Answers pickled calls on stdin. The name of a contestant loads it, and `turn` times it."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contest import median_seconds


class Network:
    """A turn gives the seconds of one run."""

    def outputs(self) -> Any:
        raise NotImplementedError

    def turn(self, clock: Callable[[], float] = time.perf_counter) -> float:
        return median_seconds(self.outputs, clock=clock)


class OnnxRuntime(Network):
    def __init__(self, model: str | bytes, inputs: dict[str, Any], threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session, self._inputs = onnxruntime.InferenceSession(model, options), inputs

    def outputs(self) -> Any:
        return self._session.run(None, self._inputs)


class OpenVino(Network):
    def __init__(self, model: str, inputs: dict[str, Any], threads: int) -> None:
        import openvino

        # Left alone, it computes float models in bf16 where the CPU has that.
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        core = openvino.Core()
        network = core.read_model(model)
        network.reshape({name: list(x.shape) for name, x in inputs.items()})  # Static shapes are its fastest.
        compiled = core.compile_model(network, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
        self._request, self._inputs = compiled.create_infer_request(), inputs

    def outputs(self) -> Any:
        return list(self._request.infer(self._inputs, share_inputs=True).values())


class LiteRt(Network):
    resolver = "AUTO"

    def __init__(self, model: str, inputs: dict[str, Any], threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType[self.resolver]
        self._lite = lite = Interpreter(model, num_threads=threads, experimental_op_resolver_type=resolver)
        lite.allocate_tensors()
        self._inputs = [(port["index"], x) for port, x in zip(lite.get_input_details(), inputs.values())]
        self._outputs = [port["index"] for port in lite.get_output_details()]

    def outputs(self) -> Any:
        for index, array in self._inputs:
            self._lite.set_tensor(index, array)
        self._lite.invoke()
        return list(map(self._lite.get_tensor, self._outputs))


class LiteRtReference(LiteRt):
    resolver = "BUILTIN_REF"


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
            contestant = globals()[method](*arguments)
        pickle.dump(contestant.turn(*arguments) if method == "turn" else contestant.outputs(), answers)
        answers.flush()


if __name__ == "__main__":
    main()
