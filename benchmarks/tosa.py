"""Arm's generated tests for TOSA 1.0, judged by Arm's reference model and checker.

    python -m benchmarks.tosa [--seed 0] [--each 8] [--sizes 1,12] [--only REGEX] [--strict] [--mlir]

`make test-tosa` installs the tools in an environment of their own. It exits with 1 if a result is wrong, or if fewer
than 98% of the integer or of the float tests pass.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import npusim
from npusim.frontends.problems import NeedsConstants

EXTENSIONS = [
    "bf16",
    "controlflow",
    "doubleround",
    "dynamic",
    "fft",
    "inexactround",
    "int16",
    "int4",
    "variable",
]
GOAL = 0.98


class Tools:
    def __init__(self, environment):
        # The commands in the environment's own folder start Python only to start these.
        (self._programs,) = environment.absolute().glob("lib/*/site-packages/tosa_tools/bin")
        self._generator = environment.absolute() / "bin" / "tosa_verif_build_tests"

    def run(self, program, *arguments, check=False):
        return subprocess.run([self._programs / program, *arguments], capture_output=not check, check=check)

    def generate(self, folder, options):
        command = [self._generator, "-o", folder, "--tosa-version=1.0", f"--seed={options.seed}"]
        command += [f"--tensor-dim-range={options.sizes}", f"--filter={options.only}"]
        command += ["--test-type=negative" if options.illegal else "--test-type=positive"]
        command += ["--test-selection-criteria=default", f"--maximum-tests={options.variants}"]
        command += ["--extension", *(f"tosa-ext-{name}" for name in EXTENSIONS)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def loaded(path, files):
    """A graph and its inputs. Those that decide a shape or a loop are fixed, as a refusal proposes."""
    constants = {}
    while True:
        try:
            graph = npusim.load(path, constants=constants)
            break
        except NeedsConstants as refusal:
            constants |= {name: np.load(files[name]) for name in refusal.inputs}
    feeds = {}
    for name, value in graph.inputs.items():
        stored = np.load(files[name])
        feeds[name] = stored.view(value.dtype.numpy) if stored.dtype.kind == "V" else stored
    return graph, feeds, bool(constants)


def is_integer(test):
    """Whether it has no floats, and one right answer."""
    data = test["meta"].get("data_gen", {"tensors": {}})["tensors"].values()
    results = test["meta"]["compliance"]["tensors"].values()
    floats = any(re.match("FP|BF", x["data_type"]) for x in (*data, *results))
    return not floats and all(x["mode"] == "EXACT" for x in results)


def verdict(tools, folder, test, options):
    exact, description, model = is_integer(test), folder / "desc.json", folder / test["tosa_file"]
    if tools.run(
        "tosa_reference_model", "--test_desc", description, f"--precise_mode={int(not exact)}"
    ).returncode:
        return "no reference", ""
    if options.mlir:
        printed = tools.run(
            "tosa-translate", "--deserialize", "--mlir-print-op-generic", model, "-o", folder / "test.mlir"
        )
        if printed.returncode:
            return "no reference", ""
        model = folder / "test.mlir"
    try:
        files = {name: folder / file for name, file in zip(test["ifm_name"], test["ifm_file"])}
        graph, feeds, fixed = loaded(model, files)
        outputs = npusim.compile(graph).run(feeds, threads=1, strict=options.strict).outputs
    except npusim.NpusimError as error:
        return "refused", str(error)
    for name, file in zip(test["ofm_name"], test["ofm_file"], strict=True):
        ours = outputs[name].astype(np.int8) if outputs[name].dtype.name == "int4" else outputs[name]
        if exact:
            theirs = np.load(folder / file)
            if ours.dtype != theirs.dtype or not np.array_equal(ours, theirs):
                return "wrong", f"{name} differs"
            continue
        np.save(folder / "ours.npy", ours)
        arguments = ["--test_desc", description, "--ofm_name", name, "--ref_result_file", folder / file]
        if test["test_requirements"].get("bounds_file_required"):
            arguments += ["--bnd_result_file", folder / f"bounds_{file}"]
        check = tools.run("tosa_verify", *arguments, "--imp_result_file", folder / "ours.npy")
        if check.returncode:
            return "wrong", " ".join((check.stderr + check.stdout).decode(errors="replace").split())
    return "passed with constants" if fixed else "passed", ""


def refusal(folder, test):
    try:
        npusim.load(folder / test["tosa_file"])
    except npusim.NpusimError:
        return "refused", ""
    return "loaded", "it is illegal"


def sample(folder, options):
    """Up to `each` integer tests and as many others of each operator."""
    groups = defaultdict(list)
    for path in sorted(folder.glob("*/*/desc.json")):
        test = json.loads(path.read_text())
        if re.match(options.only, operator := test["test_details"]["operator"].lower()):
            kind = "illegal" if options.illegal else "integer" if is_integer(test) else "float"
            groups[kind, operator].append((kind, path.parent, test))
    rng = random.Random(options.seed)
    return [
        x for tests in groups.values() for x in rng.sample(tests, min(options.each or len(tests), len(tests)))
    ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.tosa", description=__doc__)
    parser.add_argument("--tools", type=Path, default=Path(".tosa"), help="the environment with tosa-tools")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", default="1,12", help="the least and the greatest size of an axis")
    parser.add_argument(
        "--variants", type=int, default=2, help="tests to generate for each op, rank and type"
    )
    parser.add_argument(
        "--each", type=int, default=0, help="tests to run for each op and kind; by default all"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="just the ops whose names start so")
    parser.add_argument("--folder", type=Path, help="keeps the tests here, and reuses those that it finds")
    parser.add_argument("--strict", action="store_true", help="run the tile programs")
    parser.add_argument("--mlir", action="store_true", help="load the text that tosa-translate prints")
    parser.add_argument("--illegal", action="store_true", help="count the negative tests that are refused")
    options = parser.parse_args()
    tools, counts = Tools(options.tools), defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not any(folder.glob("*/*/desc.json")):
            tools.generate(folder, options)
        for kind, path, test in sample(folder, options):
            outcome, reason = refusal(path, test) if options.illegal else verdict(tools, path, test, options)
            counts[kind][outcome] += 1
            if reason:
                print(f"{outcome}: {path.name}: {reason[-300:]}", flush=True)
    met = bool(counts)
    for kind, outcomes in sorted(counts.items()):
        print(
            f"{outcomes.total()} {kind} tests:",
            ", ".join(f"{n} {what}" for what, n in outcomes.most_common()),
        )
        judged = outcomes.total() - outcomes["no reference"]
        if not options.illegal:
            met &= not outcomes["wrong"] and judged - outcomes["refused"] >= GOAL * judged > 0
    sys.exit(not met)


if __name__ == "__main__":
    main()
