"""Checks the array model against SCALE-Sim's own runs, and times the two.

    python -m benchmarks.scalesim FOLDER [--peer PYTHON]

FOLDER holds SCALE-Sim's `configs/` and `topologies/`, and its runs as `cases.csv`. PYTHON is the interpreter
of an environment with `scalesim==3.0.0` and `numpy<2.4`.
"""

import argparse
import csv
import subprocess
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import npusim

CONV = ["ifmap_h", "ifmap_w", "filt_h", "filt_w", "channels", "num_filters", "stride"]


def estimate(topology, config):
    return npusim.compile(npusim.load(topology), config).estimate()


def timed(work, repeats):
    """The time of each run, and the result."""
    times = []
    for _ in range(repeats):
        start, result = time.perf_counter(), work()
        times.append(time.perf_counter() - start)
    return times, result


def check_cases(folder, scratch):
    with (folder / "cases.csv").open() as file:
        cases = list(csv.DictReader(file))
    equal = 0
    for case in cases:
        sizes = [case[column] for column in (CONV if case["kind"] == "conv" else "MNK")]
        (scratch / "case.csv").write_text(f"layer,{','.join(sizes)},\n")
        array = f"ArrayHeight: {case['rows']}\nArrayWidth: {case['cols']}\nDataflow: {case['dataflow']}\n"
        (scratch / "case.cfg").write_text(f"[architecture_presets]\n{array}")
        (op,) = estimate(scratch / "case.csv", scratch / "case.cfg").ops
        equal += op.matrix_cycles == int(case["total_cycles"]) + 1
    print(f"matrix_cycles is SCALE-Sim's total plus one in {equal} of {len(cases)} cases")


def load_everything(folder):
    for topology, config in product(sorted(folder.glob("topologies/*")), sorted(folder.glob("configs/*"))):
        try:
            (seconds,), report = timed(lambda: estimate(topology, config), 1)  # noqa: B023
            print(f"{topology.name} on {config.name}: {report.cycles:,} cycles, in {seconds:.3f} s")
        except npusim.NpusimError as error:
            print(f"{topology.name} on {config.name}: refused: {error}")


def race(folder, scratch, python):
    """The second layer of ResNet-18, on SCALE-Sim's default array."""
    header, _, layer = (folder / "topologies" / "conv_nets_Resnet18.csv").read_text().splitlines()[:3]
    topology, layout, config = scratch / "layer.csv", scratch / "layout.csv", folder / "configs" / "scale.cfg"
    topology.write_text(f"{header}\n{layer}\n")
    layout.write_text("h,\n")
    command = [
        python,
        "-m",
        "scalesim.scale",
        "-c",
        config,
        "-t",
        topology,
        "-l",
        layout,
        "-p",
        scratch / "out",
    ]
    (theirs,), output = timed(lambda: subprocess.run(command, capture_output=True, text=True, check=True), 1)
    times, report = timed(lambda: estimate(topology, config), 5)
    assert f"cycles: {report.cycles - 1}\n" in output.stdout, output.stdout
    print(
        f"{layer} SCALE-Sim {theirs:.1f} s; npusim {max(times) * 1e3:.1f} ms at worst, {theirs / max(times):,.0f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        check_cases(arguments.folder, Path(scratch))
        load_everything(arguments.folder)
        if arguments.peer:
            race(arguments.folder, Path(scratch), arguments.peer)


if __name__ == "__main__":
    main()
