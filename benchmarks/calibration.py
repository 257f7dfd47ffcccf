"""Holds the shipped targets against measurements of real chips, and prints the table of docs/accuracy.md."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.measured import Row, intel, measured
from npusim.explore.calibration import Work, calibrate, hold_out, predict
from npusim.files import write_text
from npusim.report.pages import vega
from npusim.target import Target, load_target, shipped_targets

GOALS = {
    "TPU v4 GEMM, unaligned shapes": 0.15,
    "TPU v4 vector ops and norms": 0.10,
    "Gemmini, default tiling": 0.12,
    "TPU v3, the rows that rivals cover": 0.20,
    "Intel MAC-array tasks that write one tile": 0.12,
    "Intel DMA": 0.08,
    **{f"{vendor} LLMs, decode": 0.10 for vendor in ("Intel", "Rockchip")},
    **{f"{vendor} LLMs, first token": 0.15 for vendor in ("Intel", "Rockchip")},
}
RATIO_GOALS = {"decode": 0.03, "prefill": 0.10}


class Point(NamedTuple):
    set: str
    target: str
    work: Work
    held_out: bool
    measured: float  # seconds, like the next
    predicted: float


def points(rows: list[Row], target: Target) -> Iterator[Point]:
    measurements = [row.measurement for row in rows]
    for (name, row), held, cycles in zip(rows, hold_out(measurements), predict(measurements, target)):
        clock = target.clock_hz
        yield Point(name, target.name, row.work, held, row.cycles(clock) / clock, cycles / clock)


def slower_memory(folder: Path) -> Iterator[Point]:
    """The NPU 3720 in Gear 4, which gets DRAM latencies of its own."""
    rows = list(intel(folder, "npu3720_gear4"))
    latencies = ["dma.load_latency_cycles", "dma.store_latency_cycles"]
    return points(rows, calibrate([row.measurement for row in rows], "intel-npu3720", latencies).target)


def error(found: Iterable[Point]) -> float:
    return mean(abs(point.predicted / point.measured - 1) for point in found)


def print_errors(found: list[Point]) -> None:
    sets: dict[str, list[Point]] = defaultdict(list)
    for point in found:
        sets[point.set].append(point)
    print("| Set | Rows held out | Their error | Goal | Met | All rows | Their error |\n" + "|---" * 7 + "|")
    for name, rows in sets.items():
        held, goal = [point for point in rows if point.held_out], GOALS.get(name)
        verdict = [f"{goal:.0%}", "yes" if error(held) <= goal else "NO"] if goal else ["", ""]
        cells = [
            name,
            len(held),
            f"{error(held):.1%}" if held else "",
            *verdict,
            len(rows),
            f"{error(rows):.1%}",
        ]
        print("|", " | ".join(map(str, cells)), "|")


def print_group_costs(found: list[Point]) -> None:
    """How far the ratio of groups of 128 to one group a channel is off: as a rate for decode, else as a time."""
    known = {(p.work.op, p.work.model, p.work.weights): p for p in found if p.target == "rk3576"}
    for phase, goal in RATIO_GOALS.items() if known else ():
        power, misses = -1 if phase == "decode" else 1, {}
        for (op, model, weights), grouped in known.items():
            if (op, weights) == (phase, "int4:g128"):
                plain = known[op, model, "int4"]
                ratios = grouped.predicted / plain.predicted, grouped.measured / plain.measured
                misses[grouped] = abs(ratios[0] ** power - ratios[1] ** power)
        held = mean(miss for point, miss in misses.items() if point.held_out)
        print(
            f"rk3576, groups of 128 over per-channel int4, {phase}: off by {mean(misses.values()):.3f} "
            f"over {len(misses)} models, and by {held:.3f} over those held out; goal {goal}"
        )


def plot(found: list[Point], path: Path) -> None:
    import vl_convert

    rows = [
        {"target": target, "measured": float(f"{real:.3g}"), "predicted": float(f"{ours:.3g}")}
        for target, real, ours in sorted({(p.target, p.measured, p.predicted) for p in found if p.held_out})
    ]
    ends = [function(row["measured"] for row in rows) for function in (min, max)]
    style = {"scale": {"type": "log", "nice": False, "padding": 10}, "axis": vega.prefixed("s")}
    axes = {
        "x": vega.number("measured", "measured", **style),
        "y": vega.number("predicted", "predicted", **style),
    }
    line = ({"measured": end, "predicted": end} for end in ends)
    chart = vega.chart(
        380,
        vega.layer(line, {"type": "line", "color": vega.GREY, "strokeWidth": 1}, **axes),
        vega.layer(rows, {"type": "circle", "size": 22}, color=vega.category("target"), **axes),
    )
    write_text(path, vl_convert.vegalite_to_svg(chart | {"width": 640, "background": "white", "padding": 12}))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("folder", type=Path, help="the CSV files that docs/accuracy.md lists")
    parser.add_argument("--targets", nargs="+", metavar="NAME", help="just these")
    parser.add_argument(
        "--refit", action="store_true", help="first fit the keys marked `fitted`, in configs/"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the held-out rows")
    options, found = parser.parse_args(), []
    try:
        sets = measured(options.folder)
    except OSError as problem:
        parser.error(f"cannot read {problem.filename}; docs/accuracy.md lists the files of the folder")
    if unknown := set(options.targets or ()) - set(sets):
        parser.error(f"there are no measurements of {min(unknown)}; choose from {', '.join(sets)}")
    for name in options.targets or sets:
        if options.refit:
            keys = [key for key, source in load_target(name).sources.items() if source.startswith("fitted")]
            calibrate([row.measurement for row in sets[name]], name, keys, shipped_targets()[name])
        found += points(sets[name], load_target(name))
        found += slower_memory(options.folder) if name == "intel-npu3720" else ()
    print_errors(found)
    print()
    print_group_costs(found)
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
