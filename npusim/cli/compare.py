"""`npusim compare`: number formats against quality and speed."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from npusim.cli.checkpoints import FOR_GRAPHS, NewTokens, PromptTokens, given
from npusim.cli.console import console, print_json, progress_bar
from npusim.cli.options import Html, Json, Model, ModelOptions, Threads, with_model_options
from npusim.errors import NpusimError
from npusim.files import read_text, reserve, spell_name, write_text

Text = Annotated[
    Path | None, Option(metavar="FILE", help="For a checkpoint: the UTF-8 text on which quality is measured.")
]
Tokens = Annotated[
    int | None, Option(metavar="N", help="Read at most this many of its tokens. Default: 2048.")
]
Window = Annotated[int | None, Option(metavar="N", help="Read them this many at a time. Default: 512.")]
Budget = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="For a checkpoint: find the mix of the formats that loses least, as in 100MiB."
    ),
]
Samples = Annotated[
    Path | None,
    Option(
        "--input",
        metavar="FILE.npz",
        help="For a network: the samples to measure on. Default: --calibration.",
    ),
]


@with_model_options()
def compare(
    model: Model,
    options: ModelOptions,
    samples: Samples = None,
    text: Text = None,
    tokens: Tokens = None,
    window: Window = None,
    budget: Budget = None,
    prompt_tokens: PromptTokens = None,
    new_tokens: NewTokens = None,
    threads: Threads = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Compare number formats by size, quality and speed.

    Each --weights SCHEME is one format, and each --weights PATTERN=SCHEME applies to all of them.
    Without any, a checkpoint is compared in int8, int4:g32, int4:g128 and int4. A network takes int8, with each
    of the --activations in a list such as int8:static,int16:static.
    """
    from npusim.frontends import model_kind

    reserve(html)
    formats = [name for entry in options.weights or () if "=" not in entry for name in entry.split(",")]
    shared = replace(options, weights=[entry for entry in options.weights or () if "=" in entry])
    common = given(formats=formats or None, threads=threads)
    request = given(
        text=text,
        budget=budget,
        tokens=tokens,
        window=window,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
    )
    if model_kind(model) != "checkpoint":
        _refuse(request, f"{model} is no checkpoint")
        return _compare_network(model, shared, html, json, samples=samples, **common)
    for_graphs = {name: getattr(options, name) or None for name in FOR_GRAPHS}
    _refuse(given(input=samples, **for_graphs), f"{model} is a checkpoint")
    if text is None:
        raise NpusimError("a checkpoint's quality is measured on a text; give --text FILE")
    _compare_checkpoint(model, shared, html, json, **request | {"text": read_text(text)}, **common)


def _refuse(options: dict[str, Any], reason: str) -> None:
    if options:
        raise NpusimError(
            f"{reason}; leave out {', '.join('--' + name.replace('_', '-') for name in options)}"
        )


def _compare_network(model: str, options: ModelOptions, html: Path | None, json: bool, **more: Any) -> None:
    from npusim.explore import compare
    from npusim.report.networks import print_networks

    arguments = {**options.arguments(), "plugin": [options.plugins], **more}
    if listed := arguments.pop("activations"):
        arguments["activations"] = listed.split(",")
    elif not options.calibration:
        arguments["activations"] = [None]
    comparison, title = compare(options.load(model), **arguments), spell_name(Path(model).name)
    if html:
        from npusim.report.pages.networks import networks_page

        write_text(html, networks_page(comparison, title))
    if json:
        print_json(comparison.to_dict())
    else:
        print_networks(comparison, console(), title)


def _compare_checkpoint(
    model: str, options: ModelOptions, html: Path | None, json: bool, **more: Any
) -> None:
    from npusim import llm
    from npusim.report.llm import print_comparison

    with progress_bar("Reading the text") as progress:
        comparison = llm.compare(model, progress=progress, **more, **options.arguments())
    if html:
        from npusim.report.pages.compare import compare_page

        write_text(html, compare_page(comparison))
    if json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison, console())
