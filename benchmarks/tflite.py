"""Real TFLite models against LiteRT's reference kernels: bits in fast and strict mode, and speed.

    python -m benchmarks.tflite FOLDER [--inputs 100] [--strict 100]

`NPUSIM_ISA` chooses the instruction set. It exits with 1 if an integer differs, or a float by more than 1e-5.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import npusim
from benchmarks.contest import median_seconds, race


def mended(path):
    """LiteRT refuses a vector whose scales name another axis than 0, and TFLite Micro does not."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    for tensor in model.subgraphs[0].tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def reference(path):
    """A function from inputs to outputs, which starts from the model's initial state each time."""
    interpreter = Interpreter(
        model_content=mended(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(feeds):
        interpreter.reset_all_variables()
        for details, values in zip(inputs, feeds.values(), strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in outputs]

    return run


def drawn(value, rng):
    if value.dtype.is_float:
        return rng.uniform(0, 255 if value.rank == 4 else 1, value.shape).astype(value.dtype.numpy)
    low, high = np.clip(value.dtype.range, -(2**15), 2**15)
    return rng.integers(low, high, value.shape, endpoint=True).astype(value.dtype.numpy)


def error(result, expected):
    pairs = zip(result.outputs.values(), expected, strict=True)
    return max(np.abs(ours.astype(np.float64) - theirs).max() for ours, theirs in pairs)


def measure(path, inputs, strict):
    graph, theirs, rng = npusim.load(path), reference(path), np.random.default_rng(0)
    program, errors = npusim.compile(graph), {False: 0.0, True: 0.0}
    for number in range(inputs):
        feeds = {name: drawn(value, rng) for name, value in graph.inputs.items()}
        expected = theirs(feeds)
        for mode in (False, True)[: 1 + (number < strict)]:
            errors[mode] = max(errors[mode], error(program.run(feeds, strict=mode), expected))
    ours = partial(median_seconds, partial(program.run, feeds, threads=1))
    speed = race(path.stem, ours, partial(median_seconds, partial(theirs, feeds)), 1, "reference", None)
    print(
        f"| {path.stem} | {errors[False]:.2g} | {errors[True]:.2g} | {speed.ratio} | {speed.note} |",
        flush=True,
    )
    return max(errors.values()) <= 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .tflite files, or one such file")
    parser.add_argument("--inputs", type=int, default=100, help="random inputs for each model")
    parser.add_argument("--strict", type=int, default=100, help="how many of them also run in strict mode")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.tflite")) if options.folder.is_dir() else [options.folder]
    if not paths or min(options.inputs, options.strict) < 1:
        parser.error("it needs a .tflite file and an input")
    print(
        "| Model | Largest error | In strict mode | Speed on one thread | Measured |\n|---|---|---|---|---|"
    )
    agreed = [measure(path, options.inputs, options.strict) for path in paths]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
