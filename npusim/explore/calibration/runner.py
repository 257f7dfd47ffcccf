"""A whole calibration: split the rows, fit, score, and write the target."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import exp, isfinite, log
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import inspect

from npusim.errors import NpusimError
from npusim.explore.calibration import fitting
from npusim.explore.calibration.cases import Cases
from npusim.explore.calibration.measurements import Measurement, hold_out, read_measurements
from npusim.explore.calibration.writing import check_target_output, write_target
from npusim.ir import Array, require
from npusim.target import Target, check_key, flatten, load_target
from npusim.target.evidence import fingerprint
from npusim.target.keys import owner, unstacked
from npusim.target.spec import Calibration, Evidence

# Numbers that are no cost or rate of a given schedule.
_NOT_FITTED = ("clock_hz", "scratchpad.resident_share", "energy.", "matrix.rate.")
_OPEN = log(2)  # a key is undetermined if its standard error is more than this factor


class Score(msgspec.Struct, frozen=True):
    """Mean absolute percentage errors, as fractions, for one kind of work. None if there are no such rows."""

    work: str
    fitted_rows: int
    held_out_rows: int
    fitted_before: float | None
    fitted_after: float | None
    held_out_before: float | None
    held_out_after: float | None


class FittedKey(msgspec.Struct, frozen=True):
    name: str
    before: float
    after: float
    factor: float | None
    """One standard error, as a factor up or down. None if the rows do not determine the key."""
    doubt: str | None
    """Why they do not."""


@dataclass(frozen=True)
class Calibrated:
    target: Target
    keys: list[FittedKey]
    scores: list[Score]
    warnings: list[str]
    cycles: list[float]
    """What the fitted target gives for each measurement."""

    def to_dict(self) -> dict[str, Any]:
        return {name: msgspec.to_builtins(getattr(self, name)) for name in ("keys", "scores", "warnings")}


class _Start(NamedTuple):
    value: float
    least: float
    most: float


def calibrate(
    measurements: str | Path | Sequence[Measurement],
    target: str | Path,
    keys: Sequence[str] = (),
    output: str | Path | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibrated:
    """Fits `keys` of a target to a CSV file of measurements, and writes the result to `output`.

    `set` replaces keys first, which also gives a fit its starting values. Without `keys` it only scores.
    """
    warnings: list[str] = []
    rows = (
        read_measurements(measurements, warnings.append)
        if isinstance(measurements, str | Path)
        else measurements
    )
    chip, names = load_target(target, set), list(dict.fromkeys(keys))
    starts = [_start(chip, name) for name in names]
    if output:
        check_target_output(target, Path(output))
    held, cases = np.array(hold_out(rows)), Cases(rows, chip)
    used = [row for row, out in zip(rows, held) if not out]
    require(used or not names, "every row is held out; clear held_out for some, or fit no key")

    measured = np.array([row.cycles(chip.clock_hz) for row in rows])
    before = cases.cycles(rows, chip, quick=bool(names))
    found = _fit(used, cases, names, starts, progress) if names else []
    values = {key.name: key.after for key in found if key.after != key.before or not key.doubt}
    after = cases.cycles(rows, fitted := load_target(chip, values))
    scores = _scores(rows, held, before / measured, after / measured)

    evidence = tuple(_evidence(score, cases) for score in scores if score.held_out_rows)
    unchecked = "uncalibrated: it was fitted to measurements, with too few shapes to hold any out"
    calibration = Calibration(statement=unchecked, evidence=evidence, fingerprint=fingerprint(fitted))
    if output:
        sources = {key.name: _source(key, len(used)) for key in found if key.name in values}
        stated = {name: flatten(fitted)[name] for name in (*flatten(set or {}), *values)}
        write_target(target, Path(output), stated, sources, calibration)
    fitted = load_target(output) if output else msgspec.structs.replace(fitted, calibration=calibration)
    warnings += (f"{key.name} is not determined: {key.doubt}" for key in found if key.doubt)
    unscored = (score.work for score in scores if not score.held_out_rows)
    warnings += (
        f"no {work} row is held out, so its error is unknown; measure more shapes" for work in unscored
    )
    return Calibrated(fitted, found, scores, warnings, after)


def _start(target: Target, name: str) -> _Start:
    check_key(name, "--fit")
    key = owner(unstacked(name))
    assert key is not None
    type = key.type.value_type if isinstance(key.type, inspect.DictType) else key.type
    type = type.types[0] if isinstance(type, inspect.UnionType) else type
    if not isinstance(type, inspect.FloatType) or unstacked(name).startswith(_NOT_FITTED):
        hint = (
            "fit matrix.efficiency" if name.startswith("matrix.rate") else f"state it with --set {name}=..."
        )
        raise NpusimError(f"--fit {name}: only costs and rates can be fitted; {hint}")
    value = flatten(target).get(name)
    if not value or not isfinite(value):
        raise NpusimError(
            f"--fit {name}: it needs a value above 0 to start from; add a guess, --set {name}=10"
        )
    return _Start(value, max(type.ge or 0, 1e-15), type.le or 1e18)


def _fit(
    rows: Sequence[Measurement],
    cases: Cases,
    names: Sequence[str],
    starts: Sequence[_Start],
    progress: Callable[[int, int], None],
) -> list[FittedKey]:
    first, least, most = np.array(starts).T
    measured = np.array([row.cycles(cases.target.clock_hz) for row in rows])
    # Each set counts alike, so that hundreds of transfers do not outvote three networks.
    sets = [row.set or row.work.kind for row in rows]
    sizes = Counter(sets)
    weights = np.array([1 / sizes[each] / len(sizes) for each in sets])

    def simulate(values: Array, reschedule: bool) -> Array:
        variant = load_target(cases.target, dict(zip(names, values)))
        ratios: Array = cases.cycles(rows, variant, reschedule, quick=True) / measured
        return ratios

    result = fitting.fit(simulate, weights, first, (least, most), lambda done: progress(done, fitting.ROUNDS))
    found = []
    for name, start, value, spread, partner in zip(names, starts, *result):
        doubt = None
        if not isfinite(spread):
            doubt = "near this value it changes no prediction; measure work that it limits"
        elif spread > _OPEN and partner is not None:
            doubt = f"these rows cannot tell it from {names[partner]}; state one of the two"
        elif spread > _OPEN:
            doubt = "it has too little effect on these rows; measure work that it limits"
        after = start.value if value == start.value else float(f"{value:.3g}")
        found.append(FittedKey(name, start.value, after, None if doubt else exp(spread), doubt))
    return found


def _scores(rows: Sequence[Measurement], held: Array, before: Array, after: Array) -> list[Score]:
    def error(ratios: Array) -> float | None:
        return float(abs(ratios - 1).mean()) if ratios.size else None

    kinds, scores = np.array([row.work.kind for row in rows]), []
    for kind in dict.fromkeys(kinds.tolist()):
        sides = (kinds == kind) & ~held, (kinds == kind) & held
        errors = (error(ratios[side]) for side in sides for ratios in (before, after))
        scores.append(Score(kind, int(sides[0].sum()), int(sides[1].sum()), *errors))
    return scores


def _evidence(score: Score, cases: Cases) -> Evidence:
    def span(values: Sequence[float]) -> tuple[float, float]:
        return float(f"{min(values):.3g}"), float(f"{max(values):.3g}")

    measured = [case.traits() for work, case in cases.items() if work.kind == score.work]
    _, stacks, cores, types, sizes, intensities = zip(*measured)
    return Evidence(
        work=score.work,
        error=round(score.held_out_after or 0, 3),
        rows=score.held_out_rows,
        stack=stacks[0],
        cores=tuple(sorted({*cores})),
        types=tuple(sorted({*types})),
        bytes=span(sizes),
        macs_per_byte=span(intensities),
    )


def _source(key: FittedKey, rows: int) -> str:
    if key.factor is None:
        return f"fitted: to {rows} measurements, which do not determine it"
    return f"fitted: to {rows} measurements, with a standard error of {key.factor - 1:.0%}"
