"""`npusim diff`: two reports, op by op."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from npusim.cli.console import console, fail, print_json
from npusim.cli.options import Html, Json
from npusim.files import reserve, write_text


def diff(
    before: Annotated[
        Path, Argument(metavar="BEFORE.json", help="A report from `run` or `estimate --json`.")
    ],
    after: Annotated[Path, Argument(metavar="AFTER.json", help="The report to compare with it.")],
    max_slowdown: Annotated[
        float | None,
        Option(min=0, metavar="PERCENT", help="Exit with 1 if AFTER takes more than this much longer."),
    ] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Compare two JSON reports, op by op."""
    from npusim.explore import diff_phases
    from npusim.report.diffs import print_diff
    from npusim.report.units import duration
    from npusim.timing import load_reports

    reserve(html)
    diffs = diff_phases(load_reports(before), load_reports(after))
    if json:
        data = {phase: each.to_dict() for phase, each in diffs.items()}
        print_json(data.get("report", data))
    else:
        for phase, each in diffs.items():
            title = f"{before} on {each.before.target} -> {after} on {each.after.target}"
            print_diff(each, console(), title if phase == "report" else f"{phase}: {title}")
    if html:
        from npusim.report.pages.diff import diff_page

        write_text(html, diff_page(diffs, str(before), str(after)))
    for phase, each in diffs.items():
        old, new = each.before.seconds, each.after.seconds
        if max_slowdown is not None and new > old * (1 + max_slowdown / 100):
            what = "the model" if phase == "report" else phase
            fail(f"{what} takes {duration(new)}, over {max_slowdown:g}% more than {duration(old)}", "failed")
            raise Exit(1)
