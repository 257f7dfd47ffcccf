"""int4 decoders beside llama.cpp and onnxruntime-genai: a 256-token prompt, then 64 new tokens."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import npusim.llm
from benchmarks.bandwidth import reading_turn
from benchmarks.contest import Ratio, Row, require_agreement, take_turns
from benchmarks.peers import Peers, relative_error

PROMPT_TOKENS, NEW_TOKENS = 256, 64
# What we load, and then what llama.cpp and onnxruntime-genai do.
MODELS = {
    "SmolLM2-135M": ("smollm2", "smollm2.gguf", "smollm2.genai"),
    "SmolLM2-135M in Q4_K_M": ("smollm2.q4_k_m.gguf", "smollm2.q4_k_m.gguf"),
    "1B decoder": ("llama1b", "llama1b.gguf", "llama1b.genai"),
    "Granite 1B-A400M": ("granite", "granite.gguf"),
}
# llama.cpp has our codes and differs by the noise of int8 activations. genai also picks its own codes.
ALLOWED = {"llama.cpp": 0.15, "llama.cpp, flash attention": 0.15, "onnxruntime-genai": 0.25}


def our_turn(model: npusim.llm.LLM, prompt: list[int], threads: int) -> tuple[float, float]:
    start = time.perf_counter()
    model.generate(prompt, 1, 1, threads)
    middle = time.perf_counter()
    model.generate(prompt, NEW_TOKENS, NEW_TOKENS, threads)
    return middle - start, (time.perf_counter() - middle - (middle - start)) / (NEW_TOKENS - 1)


def measure(peers: Peers, threads: int, rng: np.random.Generator, only: str) -> Iterator[Row]:
    for title, (name, *files) in MODELS.items():
        if only not in title:
            continue
        model = npusim.llm.load(
            peers.model(name), weights=None if "." in name else "int4:g32", activations="int8"
        )
        prompt = rng.integers(100, 20000, PROMPT_TOKENS).tolist()
        logits = model.session(PROMPT_TOKENS + NEW_TOKENS, threads).feed(prompt)[-1]
        model.generate(prompt[:2], 2, 2, threads)
        request = (prompt, NEW_TOKENS, threads)
        gguf, *genai = (str(peers.model(file)) for file in files)
        loads = [
            ("LlamaCpp", gguf, *request, False),
            ("LlamaCpp", gguf, *request, True),
            *(("Genai", folder, *request) for folder in genai),
        ]
        with ExitStack() as stack:
            turns: list[Callable[[], Any]] = [partial(our_turn, model, prompt, threads)]
            for (rival, allowed), load in zip(ALLOWED.items(), loads):
                peer = stack.enter_context(peers.start())
                require_agreement(f"{title} on {rival}", relative_error(logits, peer(*load)), allowed)
                turns.append(partial(peer, "turn"))
            reports = model.estimate(PROMPT_TOKENS, NEW_TOKENS)
            # A mixture of experts reads only some of its weights, and a step reads the KV cache too.
            traffic = sum(op.dram_bytes for op in reports.decode.ops) // (NEW_TOKENS - 1)
            sizes = {"reading its weights": reports.decode.weight_bytes, "reading what a step reads": traffic}
            sizes = {name: size for name, size in sizes.items() if size <= traffic}
            probes = [reading_turn(size, threads) for size in sizes.values()]
            results = take_turns([*probes, *turns], 3 if traffic > 2**29 else 7, threads)
        ours, *theirs = np.array(results[len(probes) :])
        for phase, (label, tokens) in enumerate((("prefill", PROMPT_TOKENS), ("decode", 1))):
            speeds = [tokens / statistics.median(times[:, phase]) for times in (ours, *theirs)]
            best = int(np.argmax(speeds[1:]))
            note = f"{speeds[0]:.0f} tokens/s against {', '.join(f'{speed:.0f}' for speed in speeds[1:])}"
            ratio = Ratio.of(ours[:, phase], theirs[best][:, phase])
            yield Row(f"{title} {label}", threads, list(ALLOWED)[best], ratio, 2, note)
        for (against, size), reading in zip(sizes.items(), results):
            note = f"{size / 1e6:.0f} MB at {size / statistics.median(reading) / 1e9:.1f} GB/s"
            yield Row(f"{title} decode", threads, against, Ratio.of(ours[:, 1], reading), None, note)
