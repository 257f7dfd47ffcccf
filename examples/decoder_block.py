"""Builds one decoder block, runs it with int4 weights, and prints its error and its cycle report."""

import numpy as np
from rich.console import Console

import npusim
from npusim.ops import evaluate
from npusim.report import print_report

TOKENS, WIDTH, HEADS, HIDDEN = 64, 512, 8, 1408
HEAD = WIDTH // HEADS


def decoder_block(random):
    b = npusim.Builder()

    def linear(name, x, outputs):
        inputs = x.shape[-1]
        weights = random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5
        with b.at(name):
            return b.matmul(x, b.constant(weights, f"{name}.weight"), transpose_b=True)

    def heads(name, x):
        split = b.reshape(linear(name, x, WIDTH), shape=(1, TOKENS, HEADS, HEAD))
        return b.transpose(split, perm=(0, 2, 1, 3))

    angles = np.outer(np.arange(TOKENS), 10000 ** -(np.arange(0, HEAD, 2) / HEAD)).astype(np.float32)
    cos, sin = b.constant(np.cos(angles), "cos"), b.constant(np.sin(angles), "sin")

    x = b.input("x", (1, TOKENS, WIDTH))
    normed = b.rms_norm(x)
    q, k = (b.rope(heads(name, normed), cos, sin) for name in ("query", "key"))
    attended = b.attention(q, k, heads("value", normed), scale=HEAD**-0.5, causal=True)
    merged = b.reshape(b.transpose(attended, perm=(0, 2, 1, 3)), shape=x.shape)
    x = b.add(x, linear("output", merged, WIDTH))

    normed = b.rms_norm(x)
    gated = b.swiglu(linear("gate", normed, HIDDEN), linear("up", normed, HIDDEN))
    return b.build({"y": b.add(x, linear("down", gated, WIDTH))})


def main():
    random = np.random.default_rng(0)
    graph = decoder_block(random)
    inputs = {"x": random.standard_normal((1, TOKENS, WIDTH), np.float32)}

    program = npusim.compile(graph, weights="int4:g128")
    result = program.run(inputs)

    print_report(result.report, Console(), title="a decoder block in int4:g128")
    print("\nLargest difference over largest value, against the float64 reference")
    for label, reference in (("of the same int4 weights", program.graph), ("of the float weights", graph)):
        expected = evaluate(reference, inputs)["y"]
        print(f"  {label}: {np.abs(result.outputs['y'] - expected).max() / np.abs(expected).max():.1e}")


if __name__ == "__main__":
    main()
