"""Holds the shipped targets against measurements of real chips.

It stores every prediction, and the errors that follow from them in configs/ and docs/accuracy.md.
"""

import argparse
import json
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import isclose
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from npusim.explore.calibration import Measurement, calibrate, predict, read_measurements
from npusim.report.pages import vega
from npusim.target import load_target, shipped_targets

FOLDER = Path(__file__).parent / "measurements"
PREDICTED = FOLDER / "predicted.json"
CHIPS = {path.stem: path for path in sorted(FOLDER.glob("*.csv"))}
PAGE, MARK = FOLDER.parents[1] / "docs" / "accuracy.md", "<!-- errors -->"
TOLERANCE = 0.002  # of a stored prediction


class Point(NamedTuple):
    target: str
    row: Measurement
    measured: float  # seconds, like the next
    predicted: float


def target_file(name: str) -> Path:
    """A variant of a chip that was measured, but is not shipped, lies beside its measurements."""
    return shipped_targets().get(name, FOLDER / f"{name}.toml")


def stored(name: str) -> list[tuple[Measurement, float]]:
    """Each row with the cycles that were last predicted for it."""
    return list(zip(read_measurements(CHIPS[name]), json.loads(PREDICTED.read_text())[name], strict=True))


def points() -> Iterator[Point]:
    for name in CHIPS:
        clock = load_target(target_file(name)).clock_hz
        for row, cycles in stored(name):
            yield Point(name, row, row.cycles(clock) / clock, cycles / clock)


def stale(name: str, rows: list[tuple[Measurement, float]]) -> list[str]:
    """The rows for which npusim now gives other cycles than those stored."""
    now = predict([row for row, _ in rows], load_target(target_file(name)))
    return [
        f"{row.where}: {cycles:,.0f} cycles, and {before:,.0f} are stored"
        for (row, before), cycles in zip(rows, now)
        if not isclose(before, cycles, rel_tol=TOLERANCE)
    ]


def _stated(name: str) -> dict:
    """What a target's own file says, without what it inherits."""
    return tomllib.loads(target_file(name).read_text("utf-8"))


def update(name: str, refit: bool) -> None:
    path, marks = target_file(name), _stated(name).get("sources", {})
    keys = [key for key, source in marks.items() if refit and source.startswith("fitted")]
    result = calibrate(CHIPS[name], path, keys, path)
    known = json.loads(PREDICTED.read_text()) | {name: [round(cycles, 1) for cycles in result.cycles]}
    lines = (f"{json.dumps(chip)}: {json.dumps(known[chip])}" for chip in sorted(known))
    PREDICTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def error(found: Iterable[Point]) -> float:
    return mean(abs(point.predicted / point.measured - 1) for point in found)


def table() -> str:
    """The errors of each set, as docs/accuracy.md shows them."""
    sets: dict[str, list[Point]] = defaultdict(list)
    for point in points():
        sets[point.row.set].append(point)

    def cells(found: list[Point]) -> str:
        worst = max((max(p.predicted / p.measured, p.measured / p.predicted) for p in found), default=0)
        return f"{len(found)} | {error(found):.1%} | {worst:.2f}x" if found else "0 | |"

    lines = [
        "| Set | Rows held out | Their error | Worst | Rows fitted | Their error | Worst |",
        "|---" * 7 + "|",
    ]
    for name, found in sorted(sets.items()):
        held, fitted = ([p for p in found if p.row.held_out is side] for side in (True, False))
        lines.append(f"| {name} | {cells(held)} | {cells(fitted)} |")
    misses = group_misses()
    lines += [
        "",
        f"On `rk3576`, the ratio of int4 in groups of 128 to per-channel int4 is off by {misses['decode']:.3f} for the "
        f"decode rate and by {misses['prefill']:.3f} for the prefill time, in the mean over all five models.",
    ]
    return "\n".join(lines)


def group_misses() -> dict[str, float]:
    """How far the ratio of groups of 128 to one group a channel is off: as a rate for decode, else as a time."""
    known = {
        (p.row.work.op, p.row.work.model, p.row.work.weights): p for p in points() if p.target == "rk3576"
    }
    misses = defaultdict(list)
    for (phase, model, weights), grouped in known.items():
        if weights == "int4:g128":
            plain, power = known[phase, model, "int4"], -1 if phase == "decode" else 1
            ours, real = grouped.predicted / plain.predicted, grouped.measured / plain.measured
            misses[phase].append(abs(ours**power - real**power))
    return {phase: mean(found) for phase, found in misses.items()}


def plot(found: list[Point], path: Path) -> None:
    import vl_convert

    rows = [
        {"target": target, "measured": float(f"{real:.3g}"), "predicted": float(f"{ours:.3g}")}
        for target, real, ours in sorted(
            {(p.target, p.measured, p.predicted) for p in found if p.row.held_out}
        )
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
    path.write_text(vl_convert.vegalite_to_svg(chart | {"width": 640, "background": "white", "padding": 12}))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="NAME", help="just these")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--refit", action="store_true", help="first fit the keys that are marked `fitted`")
    mode.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a prediction has changed"
    )
    options = parser.parse_args()
    if unknown := set(options.targets) - set(CHIPS):
        parser.error(f"there are no measurements of {min(unknown)}; choose from {', '.join(CHIPS)}")
    # A target that extends another inherits fitted values, so it comes later.
    names = sorted(options.targets or CHIPS, key=lambda name: "extends" in _stated(name))
    if options.check:
        sys.exit("\n".join(line for name in names for line in stale(name, stored(name))) or None)
    for name in names:
        print(name, file=sys.stderr)
        update(name, options.refit)
    print(errors := table())
    before, _, after = PAGE.read_text("utf-8").split(MARK)
    PAGE.write_text(MARK.join([before, f"\n{errors}\n", after]), "utf-8")
    plot(list(points()), PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
