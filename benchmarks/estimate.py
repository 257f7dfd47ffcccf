"""How long load, compile and estimate take together, and how that grows with the model."""

import argparse
import time
from functools import partial

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

import npusim


def model(nodes, shapes, output):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
    return helper.make_model(helper.make_graph(nodes, "benchmark", inputs, [result]))


def matmul(m, n, k):
    return model([helper.make_node("MatMul", ["a", "b"], ["y"])], {"a": (m, k), "b": (k, n)}, "y")


def chain(count):
    """A matmul and a softmax in turn, which no pass merges."""
    kinds = [("MatMul", ["w"]), ("Softmax", [])] * (count // 2)
    nodes = [helper.make_node(kind, [f"x{i}", *rest], [f"x{i + 1}"]) for i, (kind, rest) in enumerate(kinds)]
    return model(nodes, {"x0": (64, 256), "w": (256, 256)}, f"x{count}")


def estimate(source: onnx.ModelProto | str, shapes=None, **options):
    return npusim.compile(npusim.load(source, shapes), **options).estimate()


def milliseconds(work, repeats):
    """The median processor time. Nothing is kept from one call to the next but imports and type rules."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1e3 * sorted(times)[repeats // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    estimate(matmul(8, 8, 8))  # imports

    cube = milliseconds(partial(estimate, matmul(4096, 4096, 4096)), repeats)
    print(f"matmul 4096 x 4096 x 4096       {cube:8.1f} ms   goal 20 ms")
    for name in "mnk":
        sizes = {dim: 40960 if dim == name else 4096 for dim in "mnk"}
        larger = milliseconds(partial(estimate, matmul(**sizes)), repeats)
        print(f"  with ten times the {name}          {larger:8.1f} ms   {larger / cube:.2f}x, goal 2x")

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for label, options in (("float", {}), ("int4:g32", {"weights": "int4:g32", "activations": "int8"})):
        taken = milliseconds(partial(estimate, path, {"sequence_length": 128}, **options), repeats)
        print(f"MiniLM, 128 tokens, {label:<11} {taken:8.1f} ms   goal 500 ms")

    for count in (5_000, 50_000):
        taken = milliseconds(partial(estimate, chain(count)), 1)
        print(f"a chain of {count:>6,} ops           {taken:8.1f} ms   {1e3 * taken / count:.0f} us an op")


if __name__ == "__main__":
    main()
