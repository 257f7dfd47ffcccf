"""`npusim calibrate`: fit keys of a target to measurements."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npusim.cli.console import console, fail, print_json, progress_bar
from npusim.cli.options import Json

if TYPE_CHECKING:
    from npusim.explore.calibration import Calibrated


def calibrate(
    measurements: Annotated[Path, typer.Argument(help="A CSV file with one measured op or model a row.")],
    target: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="The target to start from: a shipped name or a file.")
    ] = "generic",
    fit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY,...", help="Costs and rates to fit. Without any, the target is only scored."
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="State a key, or the value that its fit starts from."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="CHIP.toml", help="Write the fitted target.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit keys of a target to measurements of a chip, and show its error on shapes held out from the fit."""
    from npusim.explore import calibration
    from npusim.target import parse_settings

    keys = [key.strip() for entry in fit or () for key in entry.split(",") if key.strip()]
    with progress_bar("Fitting") as progress:
        result = calibration.calibrate(
            measurements, target, keys, output, set=parse_settings(settings or ()), progress=progress
        )
    if json:
        print_json(result.to_dict())
    else:
        _print(result)
    for warning in result.warnings:
        fail(warning, "warning")


def _print(result: "Calibrated") -> None:
    from npusim.report.tables import Cell, Table
    from npusim.report.terminal import print_table

    def number(value: float | None, style: str) -> Cell:
        return Cell("-" if value is None else format(value, style), value or 0)

    keys = [
        [
            Cell(key.name),
            *(number(value, ".6g") for value in (key.before, key.after)),
            Cell(f"{key.factor - 1:.1%}" if key.factor else "not determined", 0),
        ]
        for key in result.keys
    ]
    errors = [
        [Cell(score.work), Cell(side), number(rows, "d"), number(before, ".1%"), number(after, ".1%")]
        for score in result.scores
        for side, rows, before, after in (
            ("fitted", score.fitted_rows, score.fitted_before, score.fitted_after),
            ("held out", score.held_out_rows, score.held_out_before, score.held_out_after),
        )
    ]
    if keys:
        print_table(Table("Keys", "", ("key", "before", "after", "standard error"), keys), console())
    print_table(Table("Mean error", "", ("work", "rows", "count", "before", "after"), errors), console())
