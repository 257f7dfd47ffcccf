"""`npusim targets`: list, show and check targets."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from npusim.cli.console import console, print_json
from npusim.cli.options import Json


def targets(
    target: Annotated[str | None, typer.Argument(help="A shipped name, or a file to check.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key of the target.")
    ] = None,
    keys: Annotated[bool, typer.Option("--keys", help="Describe every key that a file may have.")] = False,
    json: Json = False,
) -> None:
    """List the shipped targets, or check one and show its peaks and where its numbers come from."""
    from npusim.target import describe, flatten, load_target, parse_settings, shipped_targets
    from npusim.target.evidence import summary

    overrides = parse_settings(settings or ())
    if keys:
        _show(("key", "default", "meaning"), describe.key_reference(), json)
    elif target is None:
        chips = [load_target(name, overrides) for name in shipped_targets()]
        rows = [(chip.name, chip.description, summary(chip)) for chip in chips]
        _show(("name", "description", "calibration"), rows, json)
    elif json:
        chip = load_target(target, overrides)
        print_json({"keys": flatten(chip), "peaks": describe.peaks(chip)})
    else:
        chip = load_target(target, overrides)
        about = [("about", chip.description), ("accuracy", summary(chip))]
        _show(("target", chip.name), [*about, *describe.peaks(chip).items()], json)
        print()
        _show(("key", "value", "source"), describe.settings(chip), json)


def _show(header: Sequence[str], rows: Iterable[Sequence[str]], json: bool) -> None:
    if json:
        print_json([dict(zip(header, row)) for row in rows])
        return
    from rich.table import Column, Table

    from npusim.report.units import printable

    columns = (
        Column(printable(name), overflow="fold", max_width=90 if len(header) > 2 else None) for name in header
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)
