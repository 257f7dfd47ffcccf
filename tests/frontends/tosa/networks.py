"""The networks in tests/samples/tosa. This writes them again, with Arm's tools and LLVM's mlir-opt:

python -m tests.frontends.tosa.networks .tosa PATH/TO/mlir-opt
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tosa import Tools
from tests.frontends.tosa.graphs import Function, Spelled, choice, tensor

SAMPLES = Path(__file__).parents[2] / "samples" / "tosa"


def classifier(rng):
    """An int8 network with a residual block, two scales and a 16-bit head."""
    f = Function()

    def conv(kind, x, weights, out, zero, pad, stride=1, codes=("i8", "i8", "i32")):
        operands = [
            x,
            f.const(rng.integers(-128, 128, weights), codes[1]),
            f.const(rng.integers(-999, 999, out[-1]), codes[2]),
            f.const([zero], codes[0]),
            f.const([0], codes[1]),
        ]
        place = {"pad": pad, "stride": [stride] * 2, "dilation": [1, 1], "acc_type": Spelled(codes[2])}
        return f.op(kind, operands, tensor(out, codes[2]), **place)

    x, full, half = f.input("image", tensor((1, 16, 16, 3), "i8")), (1, 8, 8, 8), (1, 4, 4, 8)
    stem = conv("conv2d", x, (8, 3, 3, 3), full, -3, [0, 1, 0, 1], 2)
    stem = f.rescale(stem, "i8", rng.uniform(1e-3, 3e-3, 8), (0, -20))
    stem = f.op("clamp", [stem], stem.type, min_val=Spelled("-20 : i8"), max_val=Spelled("110 : i8"))
    y = f.rescale(conv("depthwise_conv2d", stem, (3, 3, 8, 1), full, -20, [1] * 4), "i8", 4e-3, (0, 5))
    y = conv("conv2d", y, (8, 1, 1, 8), full, 5, [0] * 4)
    y = f.rescale(y, "i8", rng.uniform(2e-3, 5e-3, 8), (0, 1), "SINGLE_ROUND")
    terms = [f.rescale(y, "i32", 2.0**18, (1, 0)), f.rescale(stem, "i32", 2.0**17.5, (-20, 0))]
    y = f.rescale(f.op("add", terms, terms[0].type), "i8", 2.0**-18.3, (0, -7))
    y = f.op(
        "table", [y, f.const(np.rint(127 * np.tanh(np.arange(-128, 128) / 70)).astype(int), "i8")], y.type
    )
    small = f.op("max_pool2d", [y], tensor(half, "i8"), kernel=[2, 2], stride=[2, 2], pad=[0] * 4)
    grid = [f.shape(4, 2, 4, 2), f.shape(-1, -1), f.shape(1, 1)]
    large = f.op("resize", [small, *grid], tensor(full, "i32"), mode=choice("resize_mode", "BILINEAR"))
    y = f.op("concat", [y, f.rescale(large, "i8", 1 / 16)], tensor((1, 8, 8, 16), "i8"), axis=3)
    y = f.op("pad", [y, f.shape(0, 0, 0, 1, 1, 0, 0, 0), f.const([2], "i8")], tensor((1, 9, 9, 16), "i8"))
    window = {"kernel": [5, 5], "stride": [3, 3], "pad": [1] * 4, "acc_type": Spelled("i32")}
    y = f.op(
        "avg_pool2d", [y, f.const([2], "i8"), f.const([-4], "i8")], tensor((1, 3, 3, 16), "i8"), **window
    )
    y = f.op(
        "reshape", [f.rescale(y, "i16", 200.0, (-4, 0)), f.shape(1, 1, 1, 144)], tensor((1, 1, 1, 144), "i16")
    )
    y = conv("conv2d", y, (5, 1, 1, 144), (1, 1, 1, 5), 0, [0] * 4, codes=("i16", "i8", "i48"))
    y = f.rescale(y, "i16", 1e-3, rounding="SINGLE_ROUND")
    scores = f.op("reshape", [y, f.shape(1, 5)], tensor((1, 5), "i16"))
    label = f.op("argmax", [scores], tensor((1,), "i32"), axis=1)
    return f.text(scores=scores, label=label), {"image": rng.integers(-128, 128, (1, 16, 16, 3), np.int8)}


def recurrence(rng):
    """Floats: a loop of three steps that starts from a variable, and a branch that an input chooses."""
    f, row, count = Function(), tensor((1, 1, 4), "f32"), tensor((), "i32")
    x, flag, name = f.input("x", row), f.input("flag", tensor((), "i1")), Spelled('"memory"')
    f.globals.append(
        f'"tosa.variable"() <{{sym_name = "memory", initial_value = dense<0.25> : {row}, type = f32,'
        " var_shape = dense<[1, 1, 4]> : tensor<3xindex>}> : () -> ()"
    )

    def goes_on(step, state, x):
        return [f.op("greater", [f.const(3, "i32"), step], tensor((), "i1"))]

    def body(step, state, x):
        zero, weights = f.const([0.0], "f32"), f.const(rng.integers(-8, 8, (1, 4, 4)) / 8, "f32")
        total = f.op("add", [f.op("matmul", [state, weights, zero, zero], row), x], row)
        return [f.op("add", [step, f.const(1, "i32")], count), f.op("tanh", [total], row), x]

    types, start = [count, row, row], [f.const(0, "i32"), f.op("variable_read", [], row, name=name), x]
    _, state, _ = f.op("while_loop", start, *types, regions=[f.region(types, goes_on), f.region(types, body)])
    f.op("variable_write", [state], name=name)
    sides = [f.region([row], lambda x, kind=kind: [f.op(kind, [x], row)]) for kind in ("exp", "abs")]
    y = f.op("cond_if", [flag, state], row, regions=sides)
    return f.text(y=y), {"x": rng.standard_normal((1, 1, 4), np.float32), "flag": np.array(True)}


def for_llvm_21(text):
    """It has strings for choices, and another name for a variable's."""
    return re.sub(r"#tosa\.\w+<(\w+)>", r'"\1"', text).replace('sym_name = "memory"', 'name = "memory"')


def write(network, tools, mlir_opt, scratch):
    (text, feeds), stem = network(np.random.default_rng(0)), SAMPLES / network.__name__
    (source := scratch / "source.mlir").write_text(text)
    tools.run("tosa-translate", "--serialize", source, "-o", stem.with_suffix(".tosa"), check=True)
    generic = "--mlir-print-op-generic"
    tools.run(
        "tosa-translate",
        "--deserialize",
        generic,
        stem.with_suffix(".tosa"),
        "-o",
        f"{stem}-arm.mlir",
        check=True,
    )
    printing = [mlir_opt, generic, "--mlir-print-debuginfo", "-o", f"{stem}-llvm21.mlir"]
    subprocess.run(printing, input=for_llvm_21(text), text=True, check=True)
    # Arm's serialiser gives the ports names of its own, in the same order.
    names = re.findall(r'tosa.tensor_name = "(.*?)"', Path(f"{stem}-arm.mlir").read_text())
    ports = {"ifm": names[: len(feeds)], "ofm": names[len(feeds) :]}
    for name, values in zip(ports["ifm"], feeds.values()):
        np.save(scratch / name, values)
    test = {"tosa_file": str(stem.with_suffix(".tosa"))}
    for side, listed in ports.items():
        test |= {f"{side}_name": listed, f"{side}_file": [f"{name}.npy" for name in listed]}
    (scratch / "desc.json").write_text(json.dumps(test))
    tools.run("tosa_reference_model", "--test_desc", scratch / "desc.json", check=True)
    np.savez(stem, *(np.load(scratch / f"{name}.npy") for name in names))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for each in (classifier, recurrence):
            write(each, Tools(Path(sys.argv[1])), sys.argv[2], Path(folder))
