"""`npusim sweep`: models on many designs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from npusim.cli.console import console, fail, print_json, progress_bar
from npusim.cli.estimate import Request
from npusim.cli.options import Html, Json, ModelOptions, Texts, with_model_options
from npusim.cli.pairs import pairs
from npusim.errors import NpusimError, suggest
from npusim.files import check_unnamed, reserve, write_text


@with_model_options(without=["calibration"])
def sweep(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Files, checkpoints or short names.")],
    vary: Annotated[
        list[str],
        Option(
            metavar="KEY=VALUES",
            help="A key and its values: 1,2,4 or 1..8 or 1MiB..8MiB:x2 or 8GB..32GB:+8GB.",
        ),
    ],
    options: ModelOptions,
    request: Request,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.csv", help="The rows, to resume from. Default: sweep.csv."),
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Replace the file instead of resuming it.")] = False,
    goal: Annotated[
        Texts,
        Option(metavar="'[MODEL:]COLUMN<=N'", help="What the best design must reach, as in seconds<=2ms."),
    ] = None,
    minimise: Annotated[
        Texts, Option(metavar="COLUMN", help="An objective of the front. Default: time, area and energy.")
    ] = None,
    maximise: Annotated[Texts, Option(metavar="COLUMN", help="An objective of which more is better.")] = None,
    own: Annotated[
        Texts,
        Option(
            "--for", metavar="MODEL:KEY=VALUE", help="One model's own weights, activations, shape or request."
        ),
    ] = None,
    budget: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Search for the best design, and estimate at most this many."),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of that search.")] = 0,
    jobs: Annotated[
        int | None, Option(min=1, metavar="N", help="Local processes. Default: all available cores.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Also draw the front, as PNG or SVG.")
    ] = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Estimate models on every combination of some values, or search among them.

    A KEY is any key of a target (see `npusim targets --keys`), or target, weights, weights:LAYER,
    activations, amp or shape.NAME; for a checkpoint also prompt_tokens, new_tokens, batch, max_prompt,
    max_context or kv_cache. It exits with 1 if no design runs, or none meets the goal.
    """
    from npusim import explore
    from npusim.cli.arrays import read_constants
    from npusim.explore.store import is_sweep
    from npusim.report.pages.sweep import check_picture, save_plot, sweep_page
    from npusim.report.sweeps import print_sweep

    axes: dict[str, str] = {}
    for key, values in pairs(vary, "--vary", "cores=1,2,4"):
        axes[key] = f"{axes[key]},{values}" if key in axes else values
    if plot:
        check_picture(plot)
    if output is None:
        output = Path("sweep.csv")
        if restart or output.is_symlink():  # otherwise, reading it to resume tells what it is
            check_unnamed(output, is_sweep, "the rows of a sweep")
    reserve(output, html, plot)
    with progress_bar("Sweeping") as progress:
        result = explore.sweep(
            _with_own_values(models, own),
            axes,
            output,
            goals=goal or (),
            minimise=minimise or (),
            maximise=maximise or (),
            budget=budget,
            seed=seed,
            restart=restart,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
            shapes=options.shapes(),
            constants=read_constants(options.constant),
            fuse_functions=options.fuse_functions,
            states=options.states,
            inputs=options.cut_input,
            outputs=options.cut_output,
            **asdict(request),
            **options.arguments(),
        )
    if json:
        print_json(result.to_dict())
    else:
        print_sweep(result, console(), f"{' and '.join(models)}: every design is in {output}")
    if html:
        write_text(html, sweep_page(result, " and ".join(result.suite.setups), str(output)))
    if plot and any(row.runs for row in result.rows):
        save_plot(result, plot)
    if result.failure:
        if json:
            fail(result.failure, "failed")
        raise Exit(1)


def _with_own_values(models: list[str], texts: Texts) -> dict[str, dict[str, str]]:
    from npusim.explore.suite import label

    values: dict[str, dict[str, str]] = {model: {} for model in models}
    names = {name: model for model in models for name in (model, label(model))}
    for text in texts or ():
        name = max((name for name in names if text.startswith(f"{name}:")), key=len, default=None)
        if name is None:
            raise NpusimError(f"--for {text}: it names no model; {suggest(text.partition(':')[0], names)}")
        values[names[name]].update(pairs([text[len(name) + 1 :]], "--for", f"{name}:weights=int4"))
    return values
