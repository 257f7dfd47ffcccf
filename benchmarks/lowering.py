"""Times lowering alone, as the least of several runs: python -m benchmarks.lowering"""

import time

from huggingface_hub import hf_hub_download

import npusim

INTEL = "intel-npu3720"


def spelled_out(nodes: int) -> npusim.Graph:
    """Blocks of nine ops, in which an RMS norm and a SiLU wait to be recognised and fused."""
    b = npusim.Builder()
    x, w = b.input("x", (8, 16)), b.input("w", (16, 16))
    for _ in range(nodes // 9):
        y = b.matmul(b.div(x, b.sqrt(b.add(b.mean(b.pow(x, 2), axes=[1]), 1e-6))), w)
        x = b.add(x, b.mul(y, b.sigmoid(y)))
    return b.build({"y": x})


def report(name: str, graph: npusim.Graph, target: str = "generic", **options: str) -> None:
    times = []
    for _ in range(5):
        start = time.process_time()
        program = npusim.compile(graph, target, **options)
        times.append(time.process_time() - start)
    title = ", ".join([name, *options.values()])
    print(f"| {title} | `{target}` | {len(graph.ops):,} | {len(program.graph.ops):,} | {min(times):.3f} |")


def main() -> None:
    print("| Model | Target | Ops before | Ops after | Seconds |\n|---|---|---|---|---|")
    for name, file in (("MiniLM", "model"), ("MiniLM, quantised", "model_quantized")):
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
        for target in ("generic", INTEL):
            report(name, npusim.load(path, shapes={"sequence_length": 128}), target)
    decoder = npusim.load("baichuan2-7b")
    for target, weights in (("generic", "int4:g128"), (INTEL, "int4:g128"), (INTEL, "int4:g32")):
        report("Baichuan2-7B", decoder, target, weights=weights)
    for nodes in (5_000, 50_000):
        report("spelled-out blocks", spelled_out(nodes))


if __name__ == "__main__":
    main()
