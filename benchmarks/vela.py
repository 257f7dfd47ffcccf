"""The Ethos targets beside the estimates of Arm's Vela compiler, on integer TFLite models.

Vela comes from the package ethos-u-vela. Its cycles are another model's output, not measurements.
"""

import argparse
import csv
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import npusim

SYSTEMS = {
    "ethos-u55": ("ethos-u55-256", "Ethos_U55_High_End_Embedded"),
    "ethos-u85": ("ethos-u85-2048", "Ethos_U85_SYS_DRAM_High"),
}


def vela_cycles(vela: str, model: Path, accelerator: str, system: str) -> float:
    options = ["--config", "Arm/vela.ini", "--memory-mode", "Shared_Sram"]
    options += ["--accelerator-config", accelerator, "--system-config", system]
    with TemporaryDirectory() as folder:
        subprocess.run([vela, model, *options, "--output-dir", folder], check=True, capture_output=True)
        (summary,) = Path(folder).glob("*.csv")
        return float(next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vela", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.tflite")
    parser.add_argument("--vela", default="vela", help="its command")
    options = parser.parse_args()
    for model in options.models:
        cells = [f"`{model.stem}`"]
        for target, system in SYSTEMS.items():
            theirs = vela_cycles(options.vela, model, *system)
            ours = npusim.compile(npusim.load(model), target, no_host=True).estimate().cycles
            cells += [f"{ours:,}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
