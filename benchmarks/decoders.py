"""int4 decoders beside llama.cpp and onnxruntime-genai: a 256-token prompt, then 64 new tokens."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

import npusim.llm
from benchmarks.contest import Ratio, Row, median_seconds, require_agreement, take_turns
from benchmarks.peers import Peers, relative_error
from npusim.ir import Builder
from npusim.runtime import Executable

PROMPT_TOKENS, NEW_TOKENS = 256, 64
MODELS = {"SmolLM2-135M": "smollm2", "1B decoder": "llama1b"}
# llama.cpp has our codes and differs by the noise of int8 activations. genai also picks its own codes.
ALLOWED = {"llama.cpp": 0.15, "llama.cpp, flash attention": 0.15, "onnxruntime-genai": 0.25}


def read_bandwidth(size: int, threads: int) -> float:
    """Bytes a second at which these threads can read a block of this size: the best of ten turns."""
    b, block = Builder(), np.ones((size >> 16, 1 << 14), np.int32)
    executable = Executable(b.build({"sums": b.reduce(b.input("x", block.shape, "i32"), kind="sum", axis=1)}))
    run = partial(executable.run, {"x": block}, threads)
    return block.nbytes / min(median_seconds(run) for _ in range(10))


def our_turn(model: npusim.llm.LLM, prompt: list[int], threads: int) -> tuple[float, float]:
    start = time.perf_counter()
    model.generate(prompt, 1, 1, threads)
    middle = time.perf_counter()
    model.generate(prompt, NEW_TOKENS, NEW_TOKENS, threads)
    return middle - start, (time.perf_counter() - middle - (middle - start)) / (NEW_TOKENS - 1)


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    for title, name in MODELS.items():
        if only not in title:
            continue
        model = npusim.llm.load(peers.model(name), weights="int4:g32", activations="int8")
        prompt = rng.integers(100, 20000, PROMPT_TOKENS).tolist()
        logits = model.session(PROMPT_TOKENS + NEW_TOKENS, threads).feed(prompt)[-1]
        model.generate(prompt[:2], 2, 2, threads)
        request = (prompt, NEW_TOKENS, threads)
        gguf, genai = (str(peers.model(f"{name}.{form}")) for form in ("gguf", "genai"))
        loads = [
            ("LlamaCpp", gguf, *request, False),
            ("LlamaCpp", gguf, *request, True),
            ("Genai", genai, *request),
        ]
        with ExitStack() as stack:
            turns = [partial(our_turn, model, prompt, threads)]
            for (rival, allowed), load in zip(ALLOWED.items(), loads):
                peer = stack.enter_context(peers.start())
                require_agreement(f"{title} on {rival}", relative_error(logits, peer(*load)), allowed)
                turns.append(partial(peer, "turn"))
            ours, *theirs = np.array(take_turns(turns, 3 if name == "llama1b" else 5, threads))
        for phase, (label, tokens) in enumerate((("prefill", PROMPT_TOKENS), ("decode", 1))):
            speeds = [tokens / statistics.median(times[:, phase]) for times in (ours, *theirs)]
            best = int(np.argmax(speeds[1:]))
            note = f"{speeds[0]:.0f} tokens/s against {', '.join(f'{speed:.0f}' for speed in speeds[1:])}"
            ratio = Ratio.of(ours[:, phase], theirs[best][:, phase])
            yield Row(f"{title} {label}", threads, list(ALLOWED)[best], ratio, 2, note)
        size = model.estimate(PROMPT_TOKENS, NEW_TOKENS).prefill.weight_bytes
        bandwidth = read_bandwidth(size, threads)
        ratio = Ratio.of(ours[:, 1], [size / bandwidth] * len(ours))
        yield Row(
            f"{title} decode", threads, "reading its weights", ratio, 0.85, f"{bandwidth / 1e9:.1f} GB/s"
        )
